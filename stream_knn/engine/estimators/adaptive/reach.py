"""Keeps a number's value within reach of its own neighbors' labels."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.forecast import KS, WIDER
from stream_knn.jit.basics import clamp
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.order_statistics import insert_sorted
from stream_knn.jit.simd import scratch

# Neighbors lie close together if the usual error is over this many times their mean deviation.
_CLOSE: Final = 2.0


@helper
def median_of(nearest: Array) -> float:
    """Of as many of the nearest labels as the WIDER vote takes."""
    count, ordered = 0, scratch(np.float64, KS[WIDER])
    for label in nearest:
        if label == label and count < len(ordered):
            insert_sorted(ordered, count, label)
            count += 1
    middle: float = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    return middle


@spliced
def reach_of(nearest: Array, median: float, mix: float, error: float) -> tuple[float, float]:
    """A value's bounds, from the whole window's nearest labels and the experts' mix.

    The stacker errs by about the usual `error` on every item, which would swamp the smallest. So
    the bounds close in on the labels' median where those lie much closer together than that.
    """
    lowest = highest = median
    deviation, count = 0.0, 0
    for label in nearest:
        if label == label:
            lowest, highest = min(lowest, label), max(highest, label)
            deviation += abs(label - median)
            count += 1
    room = min(_CLOSE * deviation / count / error, 1.0) if error else 1.0
    lowest = min(median - room * (median - lowest), mix)
    highest = max(median + room * (highest - median), mix)
    margin = room * (highest - lowest) / 2
    below = min(margin, room * lowest / 2) if lowest > 0 else margin
    return lowest - below, highest + margin


@inline
def draw_back(value: float, median: float, reach: tuple[float, float]) -> float:
    """The further a value lies past its reach, the nearer it comes to the median within it."""
    room = clamp(value, reach) - median
    return value if reach[0] <= value <= reach[1] else median + room * (room / (value - median))
