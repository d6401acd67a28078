"""The textbook estimator: the k nearest samples vote, equally or by 1/d."""

from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators import conformal
from stream_knn.engine.estimators.base import Estimator, TargetState, write_no_answer
from stream_knn.engine.estimators.class_target import decide, score_class, write_shares
from stream_knn.engine.estimators.conformal import PointEstimate
from stream_knn.engine.estimators.label_level import recent_level
from stream_knn.engine.estimators.number_target import (
    check_level,
    is_level_due,
    label_scale,
    limits_of,
    retract_number,
    score_number,
    write_interval,
)
from stream_knn.engine.output import OutputBuffers, TargetOutput
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE, clamp, fill
from stream_knn.jit.compile import Plain, helper, kernel
from stream_knn.jit.simd import scratch
from stream_knn.prediction import PROBABILITIES
from stream_knn.window import WindowColumns


class KNNEstimator(Estimator):
    def predict_and_update(self, samples: WindowColumns, count: int, output: OutputBuffers) -> int:
        searches, by_distance = (
            self.context.searches,
            self.context.config.model.weights == "distance",
        )
        for at, target in enumerate(self.targets):
            vote = _classify if len(target.class_rates) else _regress
            vote(samples[:], searches[:], count, target[:], by_distance, output.targets[at][:])
        return 0


class _Ballot(NamedTuple):
    """float64 [k]: each neighbor's label or NaN, and its weight."""

    labels: Array
    weights: Array


@helper
def _weigh(
    samples: WindowColumns,
    searches: SearchBatch,
    search: int,
    target: int,
    by_distance: bool,
    ballot: _Ballot,
) -> float:
    """Weigh the neighbors that have a label, and return the total.

    By distance, any neighbors at distance 0 share the vote equally.
    """
    total, nearest = 0.0, np.inf
    for place in range(searches.k):
        seq, length = searches.seqs[search, 0, place], searches.distances[search, 0, place]
        label, weight = np.nan if seq == NONE else samples.labels[seq - samples.base, target], 0.0
        if label == label:
            nearest = min(nearest, length)
            weight = nearest / length if by_distance and length > 0 else 1.0
        ballot.labels[place], ballot.weights[place] = label, weight
        total += weight
    return total


@kernel
def _classify(
    window: Plain[WindowColumns],
    batch: Plain[SearchBatch],
    count: int,
    state: Plain[TargetState],
    by_distance: bool,
    out: Plain[TargetOutput],
) -> None:
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    target, output = TargetState(*state), TargetOutput(*out)
    rule, shares = target.rule[0], scratch(np.float64, len(target.class_rates))
    labels, weights = ballot = _Ballot(
        scratch(np.float64, searches.k), scratch(np.float64, searches.k)
    )
    for search in range(count):
        request = searches.requests[search]
        if request.retracts != NONE:
            continue
        total, row = (
            _weigh(samples, searches, search, rule.position, by_distance, ballot),
            request.answer,
        )
        if total == 0:
            if row != NONE:
                write_no_answer(output, row)
            continue
        fill(shares, 0.0)
        for place in range(searches.k):
            if weights[place]:
                shares[int(labels[place])] += weights[place]
        for slot in range(len(shares)):
            shares[slot] /= total
        if row != NONE:
            output.answers[row].value = decide(rule, target.class_rates, shares, labels)
            write_shares(
                shares, target.class_slots, request.version, output.shares[row, PROBABILITIES]
            )
        if request.targets >> rule.position & 1:
            truth = samples.labels[request.evaluates - samples.base, rule.position]
            score_class(target.stats[0], target.class_rates, shares, int(truth))


@kernel
def _regress(
    window: Plain[WindowColumns],
    batch: Plain[SearchBatch],
    count: int,
    state: Plain[TargetState],
    by_distance: bool,
    out: Plain[TargetOutput],
) -> None:
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    target, output = TargetState(*state), TargetOutput(*out)
    position, stats, intervals = target.rule[0].position, target.stats[0], target.intervals[0]
    labels, weights = ballot = _Ballot(
        scratch(np.float64, searches.k), scratch(np.float64, searches.k)
    )
    for search in range(count):
        request = searches.requests[search]
        row, is_named = request.answer, request.targets >> position & 1
        if request.retracts != NONE:
            if is_named:
                old = samples.labels[request.retracts - samples.base, position]
                retract_number(stats, intervals, recent_level(samples, request, position), old)
            continue
        total = _weigh(samples, searches, search, position, by_distance, ballot)
        if total == 0:
            if row != NONE:
                write_no_answer(output, row)
            continue
        mean, deviation, limits = 0.0, 0.0, limits_of(stats, labels)
        for place in range(searches.k):
            mean += weights[place] * labels[place] if weights[place] else 0.0
        mean = clamp(mean / total, limits)  # rounding can carry it past equal labels
        for place in range(searches.k):
            deviation += weights[place] * abs(labels[place] - mean) if weights[place] else 0.0
        estimate = PointEstimate(mean, deviation / total)
        if row != NONE:
            output.answers[row].value = output.answers[row].vote = mean
            write_interval(output.answers[row], intervals.band, estimate, limits)
        if is_named:
            truth = samples.labels[request.evaluates - samples.base, position]
            if is_level_due(stats, truth):
                check_level(stats, intervals.band, recent_level(samples, request, position), truth)
            conformal.update(intervals, intervals.band, estimate, truth, 0.0, label_scale(stats))
            score_number(stats, mean, truth)
