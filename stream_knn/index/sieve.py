"""Fast lower bounds on distance, over blocks of samples and over their bounding boxes.

The sieve works in float32 on values less an origin, a whole block at a time. It only decides
which samples are worth measuring, with enough slack for its own rounding, so neither the origin
nor the arrangement of blocks can change a result.
"""

import math
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from stream_knn.batch import Array
from stream_knn.features.geometry import CAP, PERIOD, TYPICAL, WEIGHT, Geometry
from stream_knn.index.window import BLOCK
from stream_knn.kernel import inline, vectorized

RUN: Final = 32  # the blocks under one upper box, and the boxes tested at once

# Rows of `Blocks.rules`.
GAIN: Final = 0
FILL: Final = 1  # for a missing value
CYCLE: Final = 2  # the period; infinite for a plain number; DISCRETE
DISCRETE: Final = -1.0

_ROUNDING: Final = 4e-7  # of one float32 value, with margin
_SUMMING: Final = 1.0005  # of a float32 sum over thousands of columns
_LARGEST = 1e30


class Blocks(NamedTuple):
    """Block `b` stands for the sequence numbers from `(first + b) * BLOCK`."""

    values: Array
    """float32 [blocks, scalars, BLOCK]"""
    members: Array
    """int32 [blocks, BLOCK]: each sample's sequence number less the start of its segment."""
    boxes: Array
    """float32 [2, scalars, 2, blocks + RUN]: level, column, low or high. A segment's upper boxes
    stand side by side from the place of its first block."""
    origin: Array
    rules: Array
    """float32 [3, scalars]"""
    first: int


def sieve_rules(geometry: Geometry) -> Array:
    columns = geometry.columns
    discrete = columns[CAP] < np.inf
    gain = np.minimum(np.where(discrete, columns[CAP], columns[WEIGHT]), _LARGEST)
    fill = np.minimum(columns[TYPICAL], _LARGEST)
    # A location's three columns must add up to no more than its arc.
    gain[geometry.flat :] /= math.sqrt(3) if geometry.power == 1 else 1
    fill[geometry.flat :] /= 3 if geometry.power == 1 else math.sqrt(3)
    period = np.where(columns[PERIOD] < _LARGEST, columns[PERIOD], np.inf)
    return np.array([gain, fill, np.where(discrete, DISCRETE, period)], np.float32)


def _type_lanes(_: object) -> Any:
    lanes = numba.float32[::1]

    def allocate(context: Any, builder: Any, *_: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_data_type(lanes.dtype), size=BLOCK)
        array = context.make_array(lanes)(context, builder)
        size, width = (context.get_constant(numba.intp, each) for each in (BLOCK, 4))
        context.populate_array(
            array, data=data, shape=[size], strides=[width], itemsize=width, meminfo=None
        )
        return array._getvalue()

    return lanes(), allocate


new_lanes: Callable[[], Array] = intrinsic(_type_lanes)
"""float32 [BLOCK] on the calling kernel's stack, where LLVM can keep it in registers."""


@inline
def prepare(blocks: Blocks, scalars: Array, point: Array) -> float:
    """Write a probe's scalars into `point` as the sieve sees them, and return the slack needed."""
    reach = 0.0
    for column in range(len(scalars)):
        point[column] = scalars[column] - blocks.origin[column]
        cycle = blocks.rules[CYCLE, column]
        if cycle != DISCRETE and not math.isnan(point[column]):
            reach += blocks.rules[GAIN, column] * (cycle if cycle < np.inf else abs(point[column]))
    return _ROUNDING * reach + 1e-12


@inline
def limit_for(length: float, slack: float, power: float) -> np.float32:
    """The largest bound that a sample at this distance could get."""
    widened = length * _SUMMING + slack
    return np.float32(widened * widened if power == 2 else widened)


@vectorized
def _fold(bounds: Array, parts: Array, lanes: int, power: float) -> None:
    """Add one column. The largest part is a lower bound for any power."""
    if power == 2:
        for lane in range(lanes):
            bounds[lane] += parts[lane] * parts[lane]
    elif power == 1:
        for lane in range(lanes):
            bounds[lane] += parts[lane]
    else:
        for lane in range(lanes):
            bounds[lane] = parts[lane] if parts[lane] > bounds[lane] else bounds[lane]


@vectorized
def sift_block(blocks: Blocks, block: int, point: Array, power: float, bounds: Array) -> None:
    """Write a lower bound for each sample of a block into `bounds`."""
    parts, zero = new_lanes(), np.float32(0)
    for lane in range(BLOCK):
        bounds[lane] = zero
    for column in range(len(point)):
        values, at = blocks.values[np.uint64(block), column], point[column]
        gain, fill = blocks.rules[GAIN, column], blocks.rules[FILL, column]
        cycle = blocks.rules[CYCLE, column]
        if cycle == np.inf:
            for lane in range(BLOCK):
                gap = abs(values[lane] - at) * gain
                parts[lane] = gap if gap == gap else fill
        elif cycle == DISCRETE:
            for lane in range(BLOCK):
                gap = values[lane] - at
                parts[lane] = (zero if gap == zero else gain) if gap == gap else fill
        else:
            for lane in range(BLOCK):
                gap = abs(values[lane] - at)
                parts[lane] = (
                    (gap if gap < cycle - gap else cycle - gap) * gain if gap == gap else fill
                )
        _fold(bounds, parts, BLOCK, power)


@vectorized
def sift_boxes(
    blocks: Blocks, level: int, first: int, point: Array, power: float, bounds: Array
) -> None:
    """Write a lower bound for each of the RUN boxes from `first` into `bounds`."""
    parts, zero = new_lanes(), np.float32(0)
    for lane in range(RUN):
        bounds[lane] = zero
    for column in range(len(point)):
        lows = blocks.boxes[level, column, 0, first:]
        highs = blocks.boxes[level, column, 1, first:]
        at, gain, cycle = point[column], blocks.rules[GAIN, column], blocks.rules[CYCLE, column]
        if at != at:
            for lane in range(RUN):
                parts[lane] = blocks.rules[FILL, column]
        elif cycle == DISCRETE:
            for lane in range(RUN):
                parts[lane] = gain if (lows[lane] > at) | (highs[lane] < at) else zero
        else:
            for lane in range(RUN):
                below, above = lows[lane] - at, at - highs[lane]
                direct = below if below > above else above
                around = cycle + (above if below > above else below)
                gap = around if around < direct else direct
                parts[lane] = gap * gain if gap > zero else zero
        _fold(bounds, parts, RUN, power)


@vectorized
def passing(bounds: Array, lanes: int, limit: np.float32) -> np.uint64:
    """A bit for each lane whose bound is within the limit."""
    bits = np.uint64(0)
    for lane in range(lanes):
        bits |= np.uint64(bounds[lane] <= limit) << np.uint64(lane)
    return bits
