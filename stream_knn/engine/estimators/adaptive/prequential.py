"""Takes each search through the adaptive model, for one target: predict, answer, then update."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators import conformal
from stream_knn.engine.estimators.adaptive import base_rate, nca
from stream_knn.engine.estimators.adaptive.checkpoints import NOW, checkpoint_as_of, save_before
from stream_knn.engine.estimators.adaptive.forecast import (
    KS,
    NEAR,
    Forecast,
    ForecastColumn,
    ForecastItem,
)
from stream_knn.engine.estimators.adaptive.nca import DistanceGradient, Neighborhood
from stream_knn.engine.estimators.adaptive.outliers import tame_labels
from stream_knn.engine.estimators.adaptive.parts import (
    PARTS,
    TargetModel,
    predict_all,
    restart_all,
    retract_all,
    update_all,
)
from stream_knn.engine.estimators.adaptive.reach import draw_back, median_of, reach_of
from stream_knn.engine.estimators.base import TargetState, write_no_answer
from stream_knn.engine.estimators.class_target import decide, score_class, write_shares
from stream_knn.engine.estimators.conformal import PointEstimate, shift_to_median, usual_error
from stream_knn.engine.estimators.label_level import LEVEL_LABELS, NO_LEVEL, recent_level
from stream_knn.engine.estimators.number_target import (
    check_level,
    is_level_due,
    label_scale,
    limits_of,
    retract_number,
    score_number,
    write_interval,
)
from stream_knn.engine.estimators.running_loss import TargetStats
from stream_knn.engine.output import TargetOutput
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE, clamp
from stream_knn.jit.compile import Plain, kernel, spliced
from stream_knn.jit.simd import scratch
from stream_knn.prediction import PROBABILITIES, VOTES, Answer
from stream_knn.structs import Structs
from stream_knn.window import WindowColumns

_BASE_RATE: Final = PARTS.index(base_rate)


class ForecastScratch(NamedTuple):
    """Room for one `Forecast`, which all models share."""

    item: Structs[ForecastItem]
    columns: Structs[ForecastColumn]
    labels: Array
    votes: Array
    collapses: Array
    """int64 [searches]: each one's `ForecastItem.collapsed_to`."""


def new_scratch(searches: SearchBatch, columns: int) -> ForecastScratch:
    capacity, horizons, k = searches.seqs.shape
    item = ForecastItem.new()
    item["horizons"][0, :horizons] = searches.horizons
    labels, votes = np.empty((horizons, k)), np.empty((horizons, len(KS), columns))
    return ForecastScratch(
        item, ForecastColumn.new(columns), labels, votes, np.empty(capacity, np.int64)
    )


@spliced
def _gather_labels(samples: WindowColumns, seqs: Array, target: int, forecast: Forecast) -> bool:
    """Write each neighbor's label, or NaN. Returns whether the whole window has any.

    A horizon that forgetting has nearly emptied has no labels, or its few would have its whole say.
    """
    for horizon in range(len(seqs)):
        half, found = min(forecast.item.horizons[horizon], seqs.shape[1]) // 2, 0
        is_hollow = seqs[horizon, half - 1] == NONE and seqs[-1, half - 1] != NONE
        for place in range(seqs.shape[1]):
            seq, label = seqs[horizon, place], np.nan
            if seq != NONE and not is_hollow:
                label = samples.labels[np.uint64(seq - samples.base), target]
            forecast.labels[horizon, place] = label
            found += label == label
    return found > 0


@spliced
def _deviation(labels: Array, horizon_shares: Array, center: float) -> float:
    """The neighbors' mean absolute deviation, over the horizons in use."""
    deviation = 0.0
    for horizon in range(len(labels)):
        total, count = 0.0, 0
        for label in labels[horizon]:
            if label == label:
                total += abs(label - center)
                count += 1
        deviation += horizon_shares[horizon] * total / max(count, 1)
    return deviation


@spliced
def _finish_number(
    forecast: Forecast, stats: TargetStats, is_pocket: bool, answer: Answer
) -> PointEstimate:
    """Keep a number's figure within reach of its neighbors, and put an interval around it."""
    item = forecast.item
    column = forecast.columns[0]
    band = forecast.then.band
    nearest = forecast.labels[-1]
    reach = reach_of(nearest, item.median, column.mix, band.error)
    limits = limits_of(stats, nearest)
    center = (
        forecast.votes[-1, NEAR, 0] if is_pocket else draw_back(column.combined, item.median, reach)
    )
    estimate = PointEstimate(center, _deviation(forecast.labels, item.horizon_shares, center))
    item.shift = shift_to_median(band, estimate)
    answer.value = clamp(draw_back(center + item.shift, item.median, reach), limits)
    answer.vote = clamp(column.vote, limits)
    write_interval(answer, band, estimate, limits)
    return estimate


@spliced
def _write_class(forecast: Forecast, target: TargetState, answer: Answer, shares: Array) -> None:
    combined = forecast.columns["combined"]
    votes = forecast.columns["vote"]
    version = forecast.item.version
    answer.value = decide(target.rule[0], target.class_rates, combined, forecast.labels[-1, :1])
    write_shares(combined, target.class_slots, version, shares[PROBABILITIES])
    write_shares(votes, target.class_slots, version, shares[VOTES])


@spliced
def _effective_horizon(item: ForecastItem, horizons: int, size: int) -> int:
    """The geometric mean of the horizons, each by its share of the vote."""
    total = 0.0
    for at in range(horizons):
        total += item.horizon_shares[at] * math.log(max(1, min(item.horizons[at], size)))
    return round(math.exp(total))


_ANSWER: Final = Answer.dtype


@kernel
def predict_and_update(
    window: Plain[WindowColumns],
    batch: Plain[SearchBatch],
    count: int,
    state: Plain[TargetState],
    parts: Plain[TargetModel],
    learned_distance: tuple[Plain[DistanceGradient], Plain[DistanceParams]],
    shared: Plain[ForecastScratch],
    out: Plain[TargetOutput],
) -> int:
    """Handle the first `count` searches in order. Returns the count of `room.collapses`."""
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    target, output = TargetState(*state), TargetOutput(*out)
    model, room = TargetModel(*parts), ForecastScratch(*shared)
    rule, stats, item = target.rule[0], target.stats[0], room.item[0]
    position, base = rule.position, base_rate.State(*model.states[_BASE_RATE])
    gradient, metric = DistanceGradient(*learned_distance[0]), DistanceParams(*learned_distance[1])
    now, collapses = base.summaries[NOW], 0
    item.is_class, item.is_first_target = rule.is_class, position == 0
    unpublished = scratch(_ANSWER, 1)[0]
    for search in range(count):
        request = searches.requests[search]
        seqs = searches.seqs[search]
        room.collapses[search] = NONE
        row, has_label = request.answer, request.targets >> position & 1
        if row == NONE and not has_label:
            continue
        item.checkpoint = checkpoint_as_of(model.rings[0], request.stop)
        item.version, item.lag, item.baseline_loss = request.version, now.lag, stats.baseline_loss
        point, distances = searches.scalars[search], searches.distances[search]
        then = base.summaries[item.checkpoint]
        forecast = Forecast(
            item, room.columns, point, room.labels, distances, room.votes, then, now
        )

        retracts = request.retracts != NONE
        seq = request.correction if retracts else request.evaluates
        item.truth = np.nan if seq == NONE else samples.labels[seq - samples.base, position]
        old = samples.labels[request.retracts - samples.base, position] if retracts else np.nan
        if retracts and not item.is_class:
            level = recent_level(samples, request, position)
            if retract_number(stats, target.intervals[0], level, old):
                base_rate.begin_from(base, level)
                restart_all(model.states, forecast)
                now.band = target.intervals[0].band
            continue
        if retracts and math.isnan(item.truth):  # a forgotten class has no label to step toward
            continue

        # Predict.
        if not _gather_labels(samples, seqs, position, forecast):
            if row != NONE:
                write_no_answer(output, row)
                output.counts[row].horizon *= not item.is_first_target
            continue
        for at, column in enumerate(room.columns):
            column.is_known = target.class_slots[at].first_seen <= request.version
        is_pocket = False
        if not item.is_class:
            is_pocket = tame_labels(forecast, seqs, base.rates[NOW, 0], stats)
            item.median = median_of(room.labels[-1])
        predict_all(model.states, forecast)
        if retracts:
            item.retracted = int(old)
            retract_all(model.states, forecast)
            continue

        # Answer.
        answer = unpublished if row == NONE else output.answers[row]
        estimate = PointEstimate(0.0, 0.0)
        if not item.is_class:
            estimate = _finish_number(forecast, stats, is_pocket, answer)
        elif row != NONE:
            _write_class(forecast, target, answer, output.shares[row])
        if row != NONE and item.is_first_target:
            counts = output.counts[row]
            counts.horizon = _effective_horizon(item, len(seqs), counts.size)
        if not has_label:
            continue

        # Update.
        save_before(model.rings[0], model.tables, seq)
        if not item.is_class:
            item.error = usual_error(target.intervals[0].band, then.band)
        base_rate.update_lag(now, request.late_by)
        item.collapsed_to = NONE
        update_all(model.states, forecast)
        room.collapses[search] = item.collapsed_to
        collapses += item.collapsed_to != NONE
        if item.is_first_target and len(gradient.sums) > 1:
            around = Neighborhood(point, searches.vectors[search], seqs)
            nca.update(gradient, metric, samples, around, forecast)
        if item.is_class:
            score_class(stats, target.class_rates, room.columns["combined"], int(item.truth))
            base_rate.update_rates(base, item.truth)
            continue
        intervals, level = target.intervals[0], NO_LEVEL
        if is_level_due(stats, item.truth):
            level = recent_level(samples, request, position)
            check_level(stats, intervals.band, level, item.truth)
        conformal.update(intervals, then.band, estimate, item.truth, item.lag, label_scale(stats))
        score_number(stats, answer.value, item.truth)
        now.band = intervals.band
        if base_rate.update_mean(base, item.truth, level, stats.spike) and level.spread:
            stats.level_since = seq - LEVEL_LABELS
    return collapses
