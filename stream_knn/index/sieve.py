"""Fast lower bounds on distance, for a block of samples or of boxes at a time.

The sieve works in float32, on distances raised to its power. It only decides which samples are
worth measuring, with enough slack for its own rounding, so neither the origin nor the arrangement
of blocks can change a result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import CAP, CENTER, PERIOD, TYPICAL, WEIGHT, Geometry
from stream_knn.index.blocks import (
    BLOCK,
    CYCLE,
    DIRECTIONS,
    DISCRETE,
    FILL,
    GAIN,
    HAS_GAPS,
    HIGH,
    LOW,
    ORIGIN,
)
from stream_knn.kernel import inline
from stream_knn.lanes import (
    Lanes,
    add_product,
    as_float32,
    as_int32,
    greater,
    lesser,
    load,
    magnitude,
    repeat,
    to_float32,
    to_int32,
    where,
)

_ROUNDING: Final = 4e-7  # of one float32 value, with margin
_SUMMING: Final = 1.0005  # of a float32 sum over thousands of columns
_CANCELING = 0.99  # of a sum along a direction, whose terms may be far larger than it
_LARGEST: Final = 1e30
# Higher powers would leave float32's range. The largest difference is a lower bound for them.
_MAX_POWER: Final = 4.0
# Read as an integer, a float32 is its own base-2 logarithm to within 0.087, scaled and shifted.
_BITS_OF_ONE: Final = 127.0 * 2**23
_BITS_ERROR: Final = 0.087 * 2**23


class Point(NamedTuple):
    """A probe as the sieve sees it. The first four are float32 [scalars]."""

    values: Array
    gains: Array
    fills: Array
    cycles: Array
    """As in the rules, but 0 for a plain Euclidean column with no gaps."""
    rules: Array
    power: float


def sieve_rules(geometry: Geometry, origin: Array, has_gaps: Array) -> Array:
    columns, projection = geometry.columns, geometry.projection
    discrete = columns[CAP] < np.inf
    rules = np.zeros((DIRECTIONS + len(projection), len(origin)))
    rules[GAIN], rules[FILL] = np.where(discrete, columns[CAP], columns[WEIGHT]), columns[TYPICAL]
    # A location's three columns must add up to no more than its arc.
    rules[GAIN, geometry.flat :] /= 3 ** max(0, 1 / geometry.power - 0.5)
    rules[FILL, geometry.flat :] /= 3 ** (1 / geometry.power)
    if (np.abs(projection) < _LARGEST).all():
        rules[DIRECTIONS:, : projection.shape[1]] = _CANCELING * projection
    rules = np.minimum(rules, _LARGEST)
    period = np.where(columns[PERIOD] < _LARGEST, columns[PERIOD], np.inf)
    rules[CYCLE], rules[ORIGIN], rules[HAS_GAPS] = (
        np.where(discrete, DISCRETE, period),
        origin,
        has_gaps,
    )
    return rules


@inline
def sieve_power(geometry: Geometry) -> float:
    return geometry.power if geometry.power <= _MAX_POWER else np.inf


@inline
def prepare(geometry: Geometry, scalars: Array, point: Point) -> float:
    """Fill in `point` for a probe, and return the slack that its distances need."""
    reach, columns, rules = 0.0, geometry.columns, point.rules
    for column in range(len(scalars)):
        value, gain, cycle = (
            scalars[column] - rules[ORIGIN, column],
            rules[GAIN, column],
            rules[CYCLE, column],
        )
        fill = rules[FILL, column]
        remote = abs(scalars[column] - columns[CENTER, column]) * gain
        if column < geometry.flat and remote > fill:
            fill = min(remote, _LARGEST)
        point.values[column], point.gains[column], point.fills[column] = value, gain, fill
        is_plain = cycle == np.inf and value == value and not rules[HAS_GAPS, column]
        point.cycles[column] = 0 if is_plain and point.power == 2 else cycle
        for direction in range(DIRECTIONS, len(rules)):
            gain += abs(rules[direction, column])
        if cycle != DISCRETE and value == value:
            reach += gain * (cycle if cycle < np.inf else abs(value))
    return _ROUNDING * reach + 1e-12


@inline
def limit_for(length: float, slack: float, power: float) -> np.float32:
    """The largest bound that a sample at this distance could get."""
    widened = length * _SUMMING + slack
    if power == 2:
        return np.float32(widened * widened)
    return np.float32(widened if power == 1 or power == np.inf else math.pow(widened, power))


@inline
def _fold(bounds: Lanes, parts: Lanes, power: float) -> Lanes:
    """Add one column."""
    if power == 2:
        return add_product(bounds, parts, parts)
    if power == np.inf:
        return greater(parts, bounds)
    if power != 1:
        logs = to_float32(as_int32(parts)) * power + ((1 - power) * _BITS_OF_ONE - _BITS_ERROR)
        parts = as_float32(to_int32(lesser(greater(logs, 0), 2 * _BITS_OF_ONE)))
    return bounds + parts


@inline
def sift_block(values: Array, point: Point) -> Lanes:
    """A lower bound for each sample of a block."""
    bounds, columns = repeat(np.float32(0), BLOCK), len(point.values)
    for column in range(columns):
        gaps = load(values[column], 0, BLOCK) - point.values[column]
        gain, cycle = point.gains[column], point.cycles[column]
        if cycle == 0:
            bounds = add_product(bounds, gaps * gain, gaps * gain)
            continue
        gaps = magnitude(gaps)
        if cycle == DISCRETE:
            parts = where(gaps > 0, gain, gaps)
        else:
            parts = lesser(magnitude(gaps - cycle), gaps) * gain
        bounds = _fold(bounds, where(parts == parts, parts, point.fills[column]), point.power)
    for direction in range(DIRECTIONS, len(point.rules)):
        along, factors = repeat(np.float32(0), BLOCK), point.rules[direction]
        for column in range(columns):
            gaps = load(values[column], 0, BLOCK) - point.values[column]
            along = add_product(along, where(gaps == gaps, gaps, 0), factors[column])
        along = where(along == along, along, 0)
        bounds = add_product(bounds, along, along)
    return bounds


@inline
def sift_boxes(boxes: Array, point: Point) -> Lanes:
    """A lower bound for the samples in each of BLOCK boxes."""
    bounds, columns = repeat(np.float32(0), BLOCK), len(point.values)
    for column in range(columns):
        at, gain, cycle = point.values[column], point.gains[column], point.cycles[column]
        below = load(boxes[column, LOW], 0, BLOCK) - at
        above = repeat(at, BLOCK) - load(boxes[column, HIGH], 0, BLOCK)
        gaps = greater(greater(below, above), 0)
        if cycle == 0:
            bounds = add_product(bounds, gaps * gain, gaps * gain)
            continue
        if cycle == DISCRETE:
            parts = where(gaps > 0, gain, gaps)
        else:
            parts = lesser(magnitude(lesser(below, above) + cycle), gaps) * gain
        if at != at:
            parts = repeat(point.fills[column], BLOCK)
        elif point.rules[HAS_GAPS, column]:
            parts = lesser(parts, point.fills[column])
        bounds = _fold(bounds, parts, point.power)
    for direction in range(DIRECTIONS, len(point.rules)):
        least = most = repeat(np.float32(0), BLOCK)
        for column in range(columns):
            at, factor = point.values[column], point.rules[direction, column]
            if factor and at == at:
                low, high = (
                    load(boxes[column, LOW], 0, BLOCK) - at,
                    load(boxes[column, HIGH], 0, BLOCK) - at,
                )
                if point.rules[HAS_GAPS, column]:
                    low, high = lesser(low, 0), greater(high, 0)
                least = add_product(least, low if factor > 0 else high, factor)
                most = add_product(most, high if factor > 0 else low, factor)
        along = greater(greater(least, most * -1), 0)
        bounds = add_product(bounds, along, along)
    return bounds
