"""The textbook estimator: the k nearest samples vote, equally or by 1/d."""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.base import Estimator
from stream_knn.engine.estimators.conformal import (
    check_level,
    check_retraction,
    confine,
    limits_of,
    score_number,
    write_number,
)
from stream_knn.engine.estimators.decision import Record, Rule, decide, score_class, write_shares
from stream_knn.engine.output import OutputBuffers
from stream_knn.index.search_batch import NONE, RETRACTS, SLOT, TARGETS, TEACHES, TICK, SearchBatch
from stream_knn.jit.compile import inline, kernel
from stream_knn.prediction import TOO_FEW, VALUE, VOTE
from stream_knn.window import WindowColumns


class KNNEstimator(Estimator):
    def estimate(self, rows: WindowColumns, count: int, answers: OutputBuffers) -> int:
        plan = self.plan
        by_distance = plan.config.model.weights == "distance"
        for at, rule in enumerate(self.rules):
            _vote(
                rows,
                plan.probes,
                count,
                rule,
                self.records[at],
                self.classes.debuts,
                by_distance,
                answers.columns[at].figures,
                answers.sheet.flags,
                plan.scratch,
            )
        return 0


@inline
def _weigh(distances: Array, labels: Array, by_distance: bool, weights: Array) -> float:
    """Weigh the neighbors that have a label, and return the total.

    By distance, any neighbors at distance 0 share the vote equally.
    """
    total, nearest = 0.0, np.inf
    for place in range(len(labels)):
        weights[place] = 0.0
        if labels[place] == labels[place]:
            length = distances[place]
            nearest = min(nearest, length)
            weights[place] = nearest / length if by_distance and length > 0 else 1.0
            total += weights[place]
    return total


@kernel
def _vote(
    rows: WindowColumns,
    probes: SearchBatch,
    count: int,
    rule: Rule,
    record: Record,
    debuts: Array,
    by_distance: bool,
    figures: Array,
    flags: Array,
    scratch: Array,
) -> None:
    k, classes = probes.k, len(record.rates)
    labels, weights, shares = scratch[0, :k], scratch[1, :k], scratch[2, :classes]
    for probe in range(count):
        plan, seqs = probes.plan[probe], probes.seqs[probe, 0]
        slot, teaches = plan[SLOT], plan[TARGETS] >> rule.target & 1
        if plan[RETRACTS] != NONE:
            if teaches and not rule.is_class:
                check_retraction(rows, plan, rule, record, scratch[2])
            continue
        for place in range(k):
            seq = seqs[place]
            labels[place] = np.nan if seq == NONE else rows.labels[seq - rows.base, rule.target]
        total = _weigh(probes.distances[probe, 0], labels, by_distance, weights)
        if total == 0:
            if slot != NONE:
                figures[slot], flags[slot, TOO_FEW] = np.nan, True
            continue
        truth = rows.labels[plan[TEACHES] - rows.base, rule.target] if teaches else np.nan
        if rule.is_class:
            shares[:] = 0.0
            for place in range(k):
                if weights[place]:
                    shares[int(labels[place])] += weights[place]
            for label in range(classes):
                shares[label] /= total
            if slot != NONE:
                figures[slot, VALUE] = decide(rule, record.rates, shares, labels)
                write_shares(shares, debuts[rule.target], plan[TICK], figures[slot, 1:])
                write_shares(shares, debuts[rule.target], plan[TICK], figures[slot, 2:])
            if teaches:
                score_class(record, shares, int(truth))
            continue
        mean, deviation = 0.0, 0.0
        for place in range(k):
            mean += weights[place] * labels[place] if weights[place] else 0.0
        limits = limits_of(record, labels)
        mean = confine(mean / total, limits)  # rounding can carry it past equal labels
        for place in range(k):
            deviation += weights[place] * abs(labels[place] - mean) if weights[place] else 0.0
        deviation /= total
        if slot != NONE:
            figures[slot, VALUE] = figures[slot, VOTE] = mean
            write_number(record.band, mean, deviation, limits, figures[slot])
        if teaches:
            check_level(rows, plan, rule.target, record, truth, scratch[2])
            score_number(rule, record, record.band, 0, mean, deviation, mean, truth)
