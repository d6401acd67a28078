"""A number's interval, by adaptive conformal inference (Gibbs and Candes, 2021).

Its ends are quantiles of recent errors, each in units of its own prediction's spread. The level at
which they are taken widens after a miss, and narrows after a hit.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.label_level import OUTLIER, ROUNDING, TINY
from stream_knn.jit.basics import clamp, clip
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.order_statistics import insert_sorted, remember
from stream_knn.structs import Struct

_ERRORS: Final = 1000  # the quantiles are those of this many, the newest
_MIN_ERRORS: Final = 20
# An error counts for at most this many units. More says only that its unit was nearly zero.
_MAX_ERROR: Final = 50.0
_ORDINARY_ERROR: Final = 3.0  # units
# The level moves by a whole miss over this many labels, and within these multiples of its aim.
_LEVEL_MEMORY: Final = 100
_LOWEST_LEVEL: Final = -4.0
_HIGHEST_LEVEL: Final = 3.0
_ERROR_MEMORY: Final = 100
# A late label is judged by the errors of its query's time, unless today's are this much larger.
_OUTGROWN: Final = 3.0


class Band(Struct):
    """All that a prediction needs. It is kept for a label that comes late."""

    is_ready: bool
    """Whether there are enough errors for an interval."""
    error: float
    """The mean absolute error, with outliers clipped. The other fields are in units."""
    low: float
    middle: float
    high: float
    bias: float


class Intervals(Struct):
    band: Band
    miss_rate: float
    """The share of labels that are meant to fall outside."""
    level: float
    """The share of recent errors that the band leaves out, so as to get that."""
    seen: int
    ring: Array = np.zeros(_ERRORS)
    ordered: Array = np.zeros(_ERRORS)


class PointEstimate(NamedTuple):
    """What an interval is built around."""

    center: float
    deviation: float
    """The neighbors' mean absolute deviation from it."""


@inline
def _unit(error: float, estimate: PointEstimate) -> float:
    """The size of error to expect, given the usual one."""
    return max((estimate.deviation + error) / 2, ROUNDING * abs(estimate.center), TINY)


@inline
def usual_error(now: Band, then: Band) -> float:
    """The error by which to judge a prediction that was made with the band `then`."""
    return max(then.error, now.error / _OUTGROWN) if then.is_ready else now.error


@spliced
def shift_to_median(band: Band, estimate: PointEstimate) -> float:
    """What to add to a center that aims at the mean.

    Only the errors' skew counts. A shared bias is old news by the time late labels show it.
    """
    shift = clamp(band.middle - band.bias, (min(band.middle, 0.0), max(band.middle, 0.0)))
    # A median lies within one mean deviation of any center.
    return clip(shift * _unit(band.error, estimate), estimate.deviation)


@inline
def predict(band: Band, estimate: PointEstimate) -> tuple[float, float]:
    """The ends of the interval, for a band that is ready."""
    unit = _unit(band.error, estimate)
    return estimate.center + unit * band.low, estimate.center + unit * band.high


@helper
def update(
    intervals: Intervals,
    then: Band,
    estimate: PointEstimate,
    label: float,
    lag: float,
    scale: float,
) -> None:
    """Learn from a label, given the band that its prediction had.

    Labels come about `lag` samples late, and an error of up to `scale` is no outlier.
    """
    now, miss, aim = intervals.band, label - estimate.center, intervals.miss_rate
    if then.is_ready:
        missed = not then.low <= miss / _unit(then.error, estimate) <= then.high
        # Feedback that is slow must be gentle, or the level would swing.
        level = intervals.level + (aim - missed) / (_LEVEL_MEMORY + 2 * lag)
        intervals.level = clamp(level, (_LOWEST_LEVEL * aim, min(_HIGHEST_LEVEL * aim, 0.99)))
    error = miss / _unit(usual_error(now, then) if intervals.seen else abs(miss), estimate)
    step, size = (
        1 / min(intervals.seen + 1, _ERRORS),
        min(abs(miss), max(OUTLIER * now.error, scale)),
    )
    now.error += max(step, 1 / _ERROR_MEMORY) * (size - now.error)
    now.bias += step * (clip(error, OUTLIER) - now.bias)
    remember(intervals.ring[:], intervals.ordered[:], intervals.seen, clip(error, _MAX_ERROR))
    intervals.seen += 1
    _take_quantiles(intervals)


@inline
def _take_quantiles(intervals: Intervals) -> None:
    band, count, ordered = intervals.band, min(intervals.seen, _ERRORS), intervals.ordered
    if count >= _MIN_ERRORS:
        tail = max(int(intervals.level / 2 * (count + 1)) - 1, 0)
        band.low, band.middle, band.high = (
            ordered[tail],
            ordered[count // 2],
            ordered[count - 1 - tail],
        )
        # Below a level of zero even the extremes are too narrow, and the band is stretched.
        stretch = max(0.0, -intervals.level / intervals.miss_rate)
        band.low += stretch * (band.low - band.middle)
        band.high += stretch * (band.high - band.middle)
        band.is_ready = True


@helper
def restart(intervals: Intervals) -> None:
    """Put a copy of some ordinary error in the place of each large one, and reset the level."""
    ring, count, donor = intervals.ring, min(intervals.seen, _ERRORS), 0
    for at in range(count):
        for _ in range(count):
            if abs(ring[at]) <= _ORDINARY_ERROR:
                break
            ring[at], donor = ring[donor], (donor + 1) % count
        insert_sorted(intervals.ordered[:], at, ring[at])
    intervals.level = intervals.miss_rate
    _take_quantiles(intervals)
