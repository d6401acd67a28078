"""Where a number's newest labels lie and how widely, by measures that a few wild ones cannot sway.

Running means and spreads clip what they take in, so that one wild label does no harm. Clipping
alone would leave them stuck once they are far off, as after a run of zeros or a change of unit. So
they are checked against the newest labels now and then, and begin again from those if need be.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.index.search_batch import SearchRequest
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.order_statistics import insert_sorted
from stream_knn.jit.simd import scratch
from stream_knn.window import WindowColumns

LEVEL_LABELS: Final = 32  # the newest labels, which a level rests on
_ROWS_SEARCHED: Final = 2048  # since samples may be dead, or lack this target's label
_WILD_ONE_IN: Final = 5  # up to this share of them may be wild; more are a change of level

OUTLIER: Final = 10.0  # spreads; a running spread takes in no more than this
WILD: Final = 100.0  # spreads; a label this far off is taken for a mistake
ROUNDING: Final = 1e-12  # a spread below this share of the level is only rounding
TINY: Final = 1e-100  # dividing by less could overflow
# The newest labels may lie close by chance, so a running spread is too wide only at many times
# their whole reach. If they are all that it rests on, a few times their spread will do.
_TOO_WIDE: Final = 30.0
_TOO_WIDE_AT_FIRST: Final = 3.0


class Level(NamedTuple):
    center: float
    spread: float
    """The mean absolute deviation; 0 if most of the labels are equal, NaN if none was looked at."""
    reach: float
    """How far the farthest label lies from the median."""


NO_LEVEL: Final = Level(np.nan, np.nan, np.nan)


@helper
def recent_level(samples: WindowColumns, request: SearchRequest, target: int) -> Level:
    """The level of the newest labels, as the window stood at a request."""
    count, ordered = 0, scratch(np.float64, LEVEL_LABELS)
    for seq in range(request.newest, max(request.newest - _ROWS_SEARCHED, request.oldest - 1), -1):
        label = samples.labels[seq - samples.base, target]
        if label == label and samples.headers[seq - samples.base].died_at > request.version:
            insert_sorted(ordered, count, label)
            count += 1
            if count == LEVEL_LABELS:
                break
    if not count:
        return NO_LEVEL
    median, low, high = ordered[count // 2], 0, count - 1
    reach = max(median - ordered[low], ordered[high] - median)
    for _ in range(count // _WILD_ONE_IN):
        if median - ordered[low] > ordered[high] - median:
            low += 1
        else:
            high -= 1
    inner_spread = 0.0
    for at in range(low, high + 1):
        inner_spread += abs(ordered[at] - median) / (high + 1 - low)
    if inner_spread <= max(ROUNDING * abs(median), TINY):
        return Level(median, 0.0, reach)
    shift = spread = 0.0
    for at in range(count):
        ordered[at] = clip(ordered[at] - median, OUTLIER * inner_spread)
        shift += ordered[at] / count
    for at in range(count):
        spread += abs(ordered[at] - shift) / count
    return Level(median + shift, spread, reach)


@inline
def is_off(spread: float, seen: float, level: Level) -> bool:
    """Whether a running spread of `seen` labels, and its mean, must begin again from `level`."""
    if math.isnan(level.spread):
        return False
    if spread <= level.spread / OUTLIER:
        return True
    if seen <= LEVEL_LABELS:
        return spread > _TOO_WIDE_AT_FIRST * level.spread
    # A run of equal labels is nothing unusual.
    return level.spread > 0 and spread > _TOO_WIDE * level.reach
