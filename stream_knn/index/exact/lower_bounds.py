"""Fast lower bounds on distance, for a block of samples or of boxes at a time.

The sieve works in float32, on distances raised to its power. It only decides which samples are
worth measuring, with enough slack for its own rounding, so neither the origin nor the arrangement
of blocks can change a result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import (
    CAP,
    CENTER,
    PERIOD,
    TYPICAL,
    WEIGHT,
    DistanceParams,
    projected_reach,
)
from stream_knn.index.exact.blocks import (
    BLOCK,
    CYCLE,
    DIRECTIONS,
    DISCRETE,
    FILL,
    GAIN,
    HAS_GAPS,
    ORIGIN,
)
from stream_knn.jit.compile import inline
from stream_knn.jit.simd import (
    Vec,
    add_product,
    as_float32,
    as_int32,
    bits,
    greater,
    lesser,
    load,
    magnitude,
    prefetch,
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
    """A probe as the sieve sees it. The arrays go by the columns in `order`."""

    order: Array
    """uint32 [scalars]"""
    values: Array
    gains: Array
    fills: Array
    cycles: Array
    rules: Array
    power: float
    plain: int
    """So many come first that are Euclidean numbers with no value missing."""
    slack: float
    """What rounding may add to a distance."""


def sieve_rules(geometry: DistanceParams, origin: Array, has_gaps: Array) -> Array:
    columns, projection = geometry.columns, geometry.projection
    discrete = columns[CAP] < np.inf
    rules = np.zeros((DIRECTIONS + len(projection), len(origin)))
    rules[GAIN], rules[FILL] = np.where(discrete, columns[CAP], columns[WEIGHT]), columns[TYPICAL]
    # A location's three columns must add up to no more than its arc.
    rules[GAIN, geometry.flat :] /= 3 ** max(0, 1 / geometry.power - 0.5)
    rules[FILL, geometry.flat :] /= 3 ** (1 / geometry.power)
    if len(projection) and (np.abs(projection) < _LARGEST).all():
        # Turned so that the first directions carry the most, which changes no length.
        turn = np.linalg.svd(np.nan_to_num(projected_reach(projection, geometry)))[0].T
        rules[DIRECTIONS:, : projection.shape[1]] = _CANCELING * turn @ projection
    rules = np.minimum(rules, _LARGEST)
    period = np.where(columns[PERIOD] < _LARGEST, columns[PERIOD], np.inf)
    rules[CYCLE], rules[ORIGIN], rules[HAS_GAPS] = (
        np.where(discrete, DISCRETE, period),
        origin,
        has_gaps,
    )
    return rules


@inline
def prepare(
    rules: Array, geometry: DistanceParams, scalars: Array, order: Array, room: Array
) -> Point:
    """A probe's point, kept in `order` and in `room`, which is float32 [4 * scalars]."""
    count, power = len(scalars), geometry.power if geometry.power <= _MAX_POWER else np.inf
    values, gains = room[:count], room[count : 2 * count]
    fills, cycles = room[2 * count : 3 * count], room[3 * count :]
    reach, plain = 0.0, 0
    for column in range(count):
        value = scalars[column] - rules[ORIGIN, column]
        gain, fill, cycle = rules[GAIN, column], rules[FILL, column], rules[CYCLE, column]
        remote = abs(scalars[column] - geometry.columns[CENTER, column]) * gain
        if column < geometry.flat and remote > fill:
            fill = min(remote, _LARGEST)
        is_plain = power == 2 and cycle == np.inf and value == value and not rules[HAS_GAPS, column]
        at = np.uint64(plain if is_plain else count - 1 - (column - plain))
        order[at], values[at], gains[at], fills[at], cycles[at] = column, value, gain, fill, cycle
        plain += is_plain
        for direction in range(DIRECTIONS, len(rules)):
            gain += abs(rules[direction, column])
        if cycle != DISCRETE and value == value:
            reach += gain * (cycle if cycle < np.inf else abs(value))
    slack = _ROUNDING * reach + 1e-12
    return Point(order, values, gains, fills, cycles, rules, power, plain, slack)


@inline
def limit_for(length: float, slack: float, power: float) -> np.float32:
    """The largest bound that a sample at this distance could get."""
    widened = length * _SUMMING + slack
    if power == 2:
        return np.float32(widened * widened)
    return np.float32(widened if power == 1 or power == np.inf else math.pow(widened, power))


@inline
def _fold(bounds: Vec, parts: Vec, power: float) -> Vec:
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
def _fetch(values: Array, start: int) -> None:
    """Ask for BLOCK values, which fill two cache lines."""
    prefetch(values, start)
    prefetch(values, start + BLOCK // 2)


@inline
def block_lower_bounds(values: Array, point: Point, upcoming: Array, limit: np.float32) -> Vec:
    """A lower bound for each sample of a block. The `upcoming` block is fetched meanwhile.

    It may stop short once all bounds are beyond `limit`.
    """
    bounds = repeat(np.float32(0), BLOCK)
    for at in range(point.plain):
        column = point.order[at]
        _fetch(upcoming[column], 0)
        parts = (load(values[column], 0, BLOCK) - point.values[at]) * point.gains[at]
        bounds = add_product(bounds, parts, parts)
    for at in range(np.uint64(point.plain), np.uint64(len(point.order))):
        column = point.order[at]
        _fetch(upcoming[column], 0)
        gaps = magnitude(load(values[column], 0, BLOCK) - point.values[at])
        gain, cycle = point.gains[at], point.cycles[at]
        if cycle == np.float32(np.inf):
            parts = gaps * gain
        elif cycle == np.float32(DISCRETE):
            parts = where(gaps > 0, gain, gaps)
        else:
            parts = lesser(magnitude(gaps - cycle), gaps) * gain
        bounds = _fold(bounds, where(parts == parts, parts, point.fills[at]), point.power)
    for direction in range(DIRECTIONS, len(point.rules)):
        if not bits(bounds <= limit):
            break
        along, factors = repeat(np.float32(0), BLOCK), point.rules[direction]
        for at in range(len(point.order)):
            gaps = load(values[point.order[at]], 0, BLOCK) - point.values[at]
            along = add_product(along, where(gaps == gaps, gaps, 0), factors[point.order[at]])
        along = where(along == along, along, 0)
        bounds = add_product(bounds, along, along)
    return bounds


@inline
def _reaches(boxes: Array, point: Point, at: int) -> tuple[Vec, Vec]:
    """How far the boxes' low sides are above the point, and their high sides below it."""
    sides, value = boxes[point.order[at]], point.values[at]
    return load(sides, 0, BLOCK) - value, repeat(value, BLOCK) - load(sides, BLOCK, BLOCK)


@inline
def box_lower_bounds(boxes: Array, point: Point, upcoming: Array) -> Vec:
    """A lower bound for the samples in each of BLOCK boxes; see `block_lower_bounds`."""
    bounds = repeat(np.float32(0), BLOCK)
    for at in range(point.plain):
        _fetch(upcoming[point.order[at]], 0)
        _fetch(upcoming[point.order[at]], BLOCK)
        above, below = _reaches(boxes, point, at)
        parts = greater(greater(above, below), 0) * point.gains[at]
        bounds = add_product(bounds, parts, parts)
    for at in range(np.uint64(point.plain), np.uint64(len(point.order))):
        _fetch(upcoming[point.order[at]], 0)
        _fetch(upcoming[point.order[at]], BLOCK)
        above, below = _reaches(boxes, point, at)
        gaps, gain = greater(greater(above, below), 0), point.gains[at]
        column, cycle = point.order[at], point.cycles[at]
        if cycle == np.float32(np.inf):
            parts = gaps * gain
        elif cycle == np.float32(DISCRETE):
            parts = where(gaps > 0, gain, gaps)
        else:
            parts = lesser(magnitude(lesser(above, below) + cycle), gaps) * gain
        if math.isnan(point.values[at]):
            parts = repeat(point.fills[at], BLOCK)
        elif point.rules[HAS_GAPS, column]:
            parts = lesser(parts, point.fills[at])
        bounds = _fold(bounds, parts, point.power)
    for direction in range(DIRECTIONS, len(point.rules)):
        ahead = behind = repeat(np.float32(0), BLOCK)
        for at in range(len(point.order)):
            column = point.order[at]
            factor = point.rules[direction, column]
            if factor and not math.isnan(point.values[at]):
                above, below = _reaches(boxes, point, at)
                if point.rules[HAS_GAPS, column]:
                    above, below = lesser(above, 0), lesser(below, 0)
                ahead = add_product(ahead, above if factor > 0 else below, abs(factor))
                behind = add_product(behind, below if factor > 0 else above, abs(factor))
        along = greater(greater(ahead, behind), 0)
        bounds = add_product(bounds, along, along)
    return bounds
