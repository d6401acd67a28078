"""What both estimators do for a number: bound its answer, and score it.

No figure strays further from the labels seen than half their range.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators import conformal
from stream_knn.engine.estimators.conformal import Band, Intervals, PointEstimate
from stream_knn.engine.estimators.label_level import (
    LEVEL_LABELS,
    OUTLIER,
    ROUNDING,
    TINY,
    WILD,
    Level,
    is_off,
)
from stream_knn.engine.estimators.running_loss import TargetStats, count_loss
from stream_knn.jit.basics import clamp, clip
from stream_knn.jit.compile import helper, inline
from stream_knn.prediction import Answer

_CHECK_EVERY: Final = 8  # labels, between looks at their level
# The labels' range is kept in steps of about this share of it, so that it gives no label away.
_RANGE_STEPS: Final = 8


@helper
def limits_of(stats: TargetStats, neighbors: Array) -> tuple[float, float]:
    """The least and the most that may be predicted. `neighbors` has labels, or NaN.

    A quantity that has never been negative, such as a price, is not predicted so.
    """
    lowest, highest = stats.lowest, stats.highest
    for label in neighbors:
        lowest = label if label < lowest else lowest
        highest = label if label > highest else highest
    margin = (highest - lowest) / 2
    return max(lowest - margin, 0.0) if lowest >= 0 else lowest - margin, highest + margin


@inline
def write_interval(
    answer: Answer, band: Band, estimate: PointEstimate, limits: tuple[float, float]
) -> None:
    """Add the interval to an answer, stretched if need be to hold its value."""
    lower, upper = conformal.predict(band, estimate)
    answer.lower = min(clamp(lower, limits), answer.value) if band.is_ready else np.nan
    answer.upper = max(clamp(upper, limits), answer.value) if band.is_ready else np.nan


@inline
def _power_of_two(size: float) -> float:
    """The largest that is at most `size`, which is positive."""
    return math.ldexp(0.5, math.frexp(size)[1])


@inline
def _begin_again(stats: TargetStats, band: Band, level: Level) -> None:
    stats.mean, stats.baseline_loss = level.center, level.spread
    stats.loss, band.error = min(stats.loss, level.spread), min(band.error, level.spread)
    if level.spread:
        stats.spike = stats.last_spike = 0.0


@helper
def retract_number(stats: TargetStats, intervals: Intervals, level: Level, label: float) -> bool:
    """Begin again if a label that is taken back had carried the stats far off, with its like."""
    if not min(abs(label - level.center), stats.baseline_loss) > level.reach > 0:
        return False
    _begin_again(stats, intervals.band, level)
    conformal.restart(intervals)
    return True


@inline
def is_level_due(stats: TargetStats, label: float) -> bool:
    """Whether it is time to look at the newest labels, and to `check_level`."""
    is_ordinary = abs(label - stats.mean) <= OUTLIER * stats.baseline_loss
    return stats.scored <= LEVEL_LABELS or stats.scored % _CHECK_EVERY == 0 or not is_ordinary


@helper
def check_level(stats: TargetStats, band: Band, level: Level, label: float) -> None:
    """Bring the stats in line with the level of the newest labels."""
    if is_off(stats.baseline_loss, float(stats.scored), level):
        _begin_again(stats, band, level)
    # Where most labels are equal there is no spread to judge the others by. Two that differ show
    # that such labels occur, and how large they are.
    if level.spread == 0 and abs(label - level.center) > max(ROUNDING * abs(label), TINY):
        spike = _power_of_two(abs(label - level.center))
        stats.spike, stats.last_spike = min(spike, stats.last_spike), spike


@inline
def label_scale(stats: TargetStats) -> float:
    """How far an ordinary label lies from the mean."""
    return max(stats.baseline_loss, stats.spike)


@helper
def score_number(stats: TargetStats, value: float, label: float) -> None:
    """Score a predicted `value` against the running mean, and move that and the range."""
    wild = WILD * label_scale(stats)
    loss, surprise = clip(label - value, wild), clip(label - stats.mean, wild)
    stats.mean += count_loss(stats, abs(loss), abs(surprise if stats.scored else loss)) * surprise
    lowest, highest = min(stats.lowest, label), max(stats.highest, label)
    if (lowest < stats.lowest or highest > stats.highest) and highest - lowest > TINY:
        step = _power_of_two((highest - lowest) / _RANGE_STEPS)
        lowest, highest = np.floor(lowest / step) * step, np.ceil(highest / step) * step
    stats.lowest, stats.highest = lowest, highest
