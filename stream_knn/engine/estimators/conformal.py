"""A number's interval and track record.

The interval is adaptive and conformal: quantiles of recent errors, each in units of its own
prediction's spread, at a level that rises after a miss and falls after a hit. No figure strays
further from the labels seen than half their range.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.decision import (
    BASELINE_LOSS,
    BIAS,
    ERROR,
    ERRORS,
    HIGH,
    HIGHEST,
    LAST_SPIKE,
    LOSS,
    LOW,
    LOWEST,
    MEAN,
    MIDDLE,
    MISS_RATE,
    READY,
    SCORED,
    SPIKE,
    Record,
    Rule,
    count_loss,
)
from stream_knn.engine.estimators.level import (
    NEWEST,
    OUTLIER,
    ROUNDING,
    TINY,
    WILD,
    Level,
    clip,
    is_off,
    recent_level,
)
from stream_knn.index.search_batch import RETRACTS
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.order_statistics import insert, remember
from stream_knn.prediction import LOWER, UPPER, VALUE, VOTE
from stream_knn.window import WindowColumns

MIN_ERRORS: Final = 20
# An error counts for at most this many units. More says only that its unit was nearly zero.
MAX_ERROR: Final = 50.0
_ORDINARY_ERROR: Final = 3.0  # units
_LEVEL_SAMPLES: Final = 100
_ERROR_MEMORY: Final = 100
_CHECK_EVERY: Final = 8  # labels, between looks at their level
# A late label is judged by the errors of its query's time, unless today's are this much larger.
_OUTGROWN: Final = 3.0
# The labels' range is kept in steps of about this share of it, so that it gives no label away.
_RANGE_STEPS: Final = 8


@inline
def unit_of(error: float, center: float, deviation: float) -> float:
    """The size of error to expect, given the usual one and the neighbors' own mean deviation."""
    return max((deviation + error) / 2, ROUNDING * abs(center), TINY)


@inline
def usual_error(record: Record, band: Array) -> float:
    """The error by which to judge a prediction that was made with `band`."""
    now: float = record.band[ERROR]
    return max(band[ERROR], now / _OUTGROWN) if band[READY] else now


@inline
def shift_to_median(band: Array, center: float, deviation: float) -> float:
    """What to add to a center that aims at the mean.

    Only the errors' skew counts. A shared bias is old news by the time late labels show it.
    """
    middle, skew = band[MIDDLE], band[MIDDLE] - band[BIAS]
    shift = min(max(skew, min(middle, 0.0)), max(middle, 0.0))
    # A median lies within one mean deviation of any center.
    return clip(shift * unit_of(band[ERROR], center, deviation), deviation)


@helper
def limits_of(record: Record, neighbors: Array) -> tuple[float, float]:
    """The least and the most that may be predicted. `neighbors` has labels, or NaN.

    A quantity that has never been negative, such as a price, is not predicted so.
    """
    lowest, highest = record.figures[LOWEST], record.figures[HIGHEST]
    for label in neighbors:
        lowest = label if label < lowest else lowest
        highest = label if label > highest else highest
    margin = (highest - lowest) / 2
    return max(lowest - margin, 0.0) if lowest >= 0 else lowest - margin, highest + margin


@inline
def confine(figure: float, limits: tuple[float, float]) -> float:
    return min(max(figure, limits[0]), limits[1])


@helper
def write_number(
    band: Array, center: float, deviation: float, limits: tuple[float, float], out: Array
) -> None:
    """Add the interval around `center` to an answer, stretched if need be to hold its value."""
    out[VOTE], out[LOWER], out[UPPER] = confine(out[VOTE], limits), np.nan, np.nan
    if band[READY]:
        unit = unit_of(band[ERROR], center, deviation)
        out[LOWER] = min(confine(center + unit * band[LOW], limits), out[VALUE])
        out[UPPER] = max(confine(center + unit * band[HIGH], limits), out[VALUE])


@inline
def _power_of_two(size: float) -> float:
    """The largest that is at most `size`, which is positive."""
    return math.ldexp(0.5, math.frexp(size)[1])


@inline
def _widen_range(figures: Array, label: float) -> None:
    lowest, highest = min(figures[LOWEST], label), max(figures[HIGHEST], label)
    if (lowest < figures[LOWEST] or highest > figures[HIGHEST]) and highest - lowest > TINY:
        step = _power_of_two((highest - lowest) / _RANGE_STEPS)
        lowest, highest = np.floor(lowest / step) * step, np.ceil(highest / step) * step
    figures[LOWEST], figures[HIGHEST] = lowest, highest


@helper
def _begin_again(record: Record, level: Level) -> None:
    figures = record.figures
    figures[MEAN], figures[BASELINE_LOSS] = level.center, level.spread
    figures[LOSS] = min(figures[LOSS], level.spread)
    record.band[ERROR] = min(record.band[ERROR], level.spread)
    if level.spread:
        figures[SPIKE] = figures[LAST_SPIKE] = 0.0


@helper
def _cut_band(rule: Rule, record: Record, scored: int) -> None:
    figures, now = record.figures, record.band
    count, ordered = min(scored, ERRORS), record.errors[1]
    if count >= MIN_ERRORS:
        tail = max(int(figures[MISS_RATE] / 2 * (count + 1)) - 1, 0)
        now[LOW], now[MIDDLE], now[HIGH] = (
            ordered[tail],
            ordered[count // 2],
            ordered[count - 1 - tail],
        )
        # Below a level of zero even the extremes are too narrow, and the band is stretched.
        stretch = max(0.0, -figures[MISS_RATE] / rule.miss_rate)
        now[LOW] += stretch * (now[LOW] - now[MIDDLE])
        now[HIGH] += stretch * (now[HIGH] - now[MIDDLE])
        now[READY] = True


@helper
def _keep_ordinary_errors(record: Record) -> None:
    """Put a copy of some ordinary error in the place of each large one."""
    ring, count = record.errors[0], min(int(record.figures[SCORED]), ERRORS)
    donor = 0
    for at in range(count):
        for _ in range(count):
            if abs(ring[at]) <= _ORDINARY_ERROR:
                break
            ring[at], donor = ring[donor], (donor + 1) % count
        insert(record.errors[1], at, ring[at])


@helper
def check_retraction(
    rows: WindowColumns, plan: Array, rule: Rule, record: Record, scratch: Array
) -> Level:
    """Begin again if a label that is taken back had carried the record far off, with its like.

    Returns the level that it begins from, or NaN.
    """
    level = recent_level(rows, plan, rule.target, scratch)
    old = rows.labels[plan[RETRACTS] - rows.base, rule.target]
    if not min(abs(old - level.center), record.figures[BASELINE_LOSS]) > level.reach > 0:
        return Level(np.nan, np.nan, np.nan)
    _begin_again(record, level)
    record.figures[MISS_RATE] = rule.miss_rate
    _keep_ordinary_errors(record)
    _cut_band(rule, record, int(record.figures[SCORED]))
    return level


@helper
def check_level(
    rows: WindowColumns, plan: Array, target: int, record: Record, label: float, scratch: Array
) -> Level:
    """Bring the record in line with the newest labels, if it is time to. Returns their level."""
    figures = record.figures
    is_due = figures[SCORED] <= NEWEST or figures[SCORED] % _CHECK_EVERY == 0
    if not is_due and abs(label - figures[MEAN]) <= OUTLIER * figures[BASELINE_LOSS]:
        return Level(np.nan, np.nan, np.nan)
    level = recent_level(rows, plan, target, scratch)
    if is_off(figures[BASELINE_LOSS], figures[SCORED], level):
        _begin_again(record, level)
    # Where most labels are equal there is no spread to judge the others by. Two that differ show
    # that such labels occur, and how large they are.
    if level.spread == 0 and abs(label - level.center) > max(ROUNDING * abs(label), TINY):
        spike = _power_of_two(abs(label - level.center))
        figures[SPIKE], figures[LAST_SPIKE] = min(spike, figures[LAST_SPIKE]), spike
    return level


@helper
def score_number(
    rule: Rule,
    record: Record,
    band: Array,
    lag: float,
    center: float,
    deviation: float,
    value: float,
    label: float,
) -> None:
    """Learn from a label, given the `band` that its prediction had. The mean delay is `lag`."""
    figures, now, miss = record.figures, record.band, label - center
    scored, scale = int(figures[SCORED]), max(figures[BASELINE_LOSS], figures[SPIKE])
    if band[READY]:
        missed = not band[LOW] <= miss / unit_of(band[ERROR], center, deviation) <= band[HIGH]
        # Feedback that is slow must be gentle, or the level would swing.
        level = figures[MISS_RATE] + (rule.miss_rate - missed) / (_LEVEL_SAMPLES + 2 * lag)
        figures[MISS_RATE] = min(max(level, -4 * rule.miss_rate), min(3 * rule.miss_rate, 0.99))
    if scored:
        error = miss / unit_of(usual_error(record, band), center, deviation)
    else:
        error = miss / unit_of(abs(miss), center, deviation)
    loss, surprise = clip(label - value, WILD * scale), clip(label - figures[MEAN], WILD * scale)
    step = count_loss(figures, abs(loss), abs(surprise if scored else loss))
    figures[MEAN] += step * surprise
    size = min(abs(miss), max(OUTLIER * now[ERROR], scale))
    now[ERROR] += max(step, 1 / _ERROR_MEMORY) * (size - now[ERROR])
    _widen_range(figures, label)
    now[BIAS] += step * (clip(error, OUTLIER) - now[BIAS])
    remember(record.errors[0], record.errors[1], scored, clip(error, MAX_ERROR))
    _cut_band(rule, record, scored + 1)
