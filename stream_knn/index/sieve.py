"""Fast lower bounds on distance, over blocks of samples and over their bounding boxes.

The sieve works in float32 on values less an origin, a whole block at a time. It only decides
which samples are worth measuring, with enough slack for its own rounding, so neither the origin
nor the arrangement of blocks can change a result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import CAP, PERIOD, TYPICAL, WEIGHT, Geometry
from stream_knn.index.window import BLOCK
from stream_knn.kernel import inline
from stream_knn.lanes import Lanes, load, magnitude, repeat, where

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


@inline
def _fold(bounds: Lanes, parts: Lanes, power: float) -> Lanes:
    """Add one column. The largest part is a lower bound for any power."""
    if power == 2:
        return bounds + parts * parts
    return bounds + parts if power == 1 else where(parts > bounds, parts, bounds)


@inline
def sift_block(blocks: Blocks, block: int, point: Array, power: float) -> Lanes:
    """A lower bound for each sample of a block."""
    bounds = repeat(np.float32(0), BLOCK)
    for column in range(len(point)):
        gaps = magnitude(load(blocks.values[np.uint64(block), column], 0, BLOCK) - point[column])
        gain, cycle = blocks.rules[GAIN, column], blocks.rules[CYCLE, column]
        if cycle == np.inf:
            parts = gaps * gain
        elif cycle == DISCRETE:
            parts = where(gaps > 0, gain, gaps)
        else:
            around = magnitude(gaps - cycle)
            parts = where(around < gaps, around, gaps) * gain
        bounds = _fold(bounds, where(parts == parts, parts, blocks.rules[FILL, column]), power)
    return bounds


@inline
def sift_boxes(blocks: Blocks, level: int, first: int, point: Array, power: float) -> Lanes:
    """A lower bound for each of the RUN boxes from `first`."""
    bounds = repeat(np.float32(0), RUN)
    for column in range(len(point)):
        at, gain, cycle = point[column], blocks.rules[GAIN, column], blocks.rules[CYCLE, column]
        below = load(blocks.boxes[level, column, 0], first, RUN) - at
        above = repeat(at, RUN) - load(blocks.boxes[level, column, 1], first, RUN)
        gaps = where(below > above, below, above)
        if at != at:
            parts = repeat(blocks.rules[FILL, column], RUN)
        elif cycle == DISCRETE:
            parts = where(gaps > 0, repeat(gain, RUN), 0)
        else:
            if cycle < np.inf:
                around = where(below > above, above, below) + cycle
                gaps = where(around < gaps, around, gaps)
            parts = where(gaps > 0, gaps * gain, 0)
        bounds = _fold(bounds, parts, power)
    return bounds
