"""Fast lower bounds on distance, for a block of samples or of boxes at a time.

The bounds are in float32, on distances raised to their power. They only decide which samples are
worth measuring, with enough slack for their own rounding, so neither the origin nor the arrangement
of blocks can change a result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import (
    CAP,
    CENTER,
    COMPARISON,
    PERIOD,
    TYPICAL,
    WEIGHT,
    DistanceParams,
    projected_reach,
)
from stream_knn.features.geometries import CYCLIC, DISCRETE, LINEAR
from stream_knn.index.exact.blocks import BLOCK, BlockColumn, Blocks
from stream_knn.jit.compile import inline, spliced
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
from stream_knn.structs import Struct, Structs

_ROUNDING: Final = 4e-7  # of one float32 value, with margin
_SUMMING: Final = 1.0005  # of a float32 sum over thousands of columns
_CANCELING = 0.99  # of a sum along a direction, whose terms may be far larger than it
_LARGEST: Final = 1e30
# Higher powers would leave float32's range. The largest difference is a lower bound for them.
_MAX_POWER: Final = 4.0
# Read as an integer, a float32 is its own base-2 logarithm to within 0.087, scaled and shifted.
_BITS_OF_ONE: Final = 127.0 * 2**23
_BITS_ERROR: Final = 0.087 * 2**23


class PointColumn(Struct):
    """One of a point's scalars, with all that a bound needs to know about its column."""

    column: np.uint32
    comparison: np.int32
    has_gaps: np.int32
    value: np.float32
    gain: np.float32
    fill: np.float32
    period: np.float32


class Point(NamedTuple):
    """The point of a search, made ready for lower bounds."""

    columns: Structs[PointColumn]
    plain: int
    """So many columns come first that are Euclidean numbers with no value missing."""
    directions: Array
    power: float
    slack: float
    """What rounding may add to a distance."""


def bound_by(metric: DistanceParams, columns: Structs[BlockColumn]) -> Array:
    """Make the blocks' columns bound this distance. Returns the blocks' directions."""
    given, comparison = metric.columns, metric.columns[COMPARISON]
    gain, fill = np.minimum(given[WEIGHT], given[CAP]), given[TYPICAL].copy()
    if metric.flat < len(columns):  # a location's three columns must add up to at most its arc
        gain[metric.flat :] /= 3 ** max(0, 1 / metric.power - 0.5)
        fill[metric.flat :] /= 3 ** (1 / metric.power)
    columns["gain"], columns["fill"] = np.minimum(gain, _LARGEST), np.minimum(fill, _LARGEST)
    wraps = given[PERIOD] < _LARGEST  # a longer cycle would leave float32's range
    columns["period"] = np.where(wraps, given[PERIOD], np.inf)
    columns["comparison"] = np.where(wraps | (comparison == DISCRETE), comparison, LINEAR)
    projection = metric.projection
    directions = np.zeros((len(projection), len(columns)))
    if len(projection) and (np.abs(projection) < _LARGEST).all():
        # Turned so that the first directions carry the most, which changes no length.
        turn = np.linalg.svd(np.nan_to_num(projected_reach(projection, metric)))[0].T
        directions[:, : projection.shape[1]] = np.minimum(_CANCELING * turn @ projection, _LARGEST)
    return directions


@spliced
def prepare_point(
    blocks: Blocks, metric: DistanceParams, scalars: Array, out: Structs[PointColumn]
) -> Point:
    power = metric.power if metric.power <= _MAX_POWER else np.inf
    reach, plain = 0.0, 0
    for column, rule in enumerate(blocks.columns):
        value, gain, fill = scalars[column] - rule.origin, rule.gain, rule.fill
        remote = abs(scalars[column] - metric.columns[CENTER, column]) * gain
        if remote > fill:
            fill = min(remote, _LARGEST)
        is_plain = power == 2 and rule.comparison == LINEAR and value == value and not rule.has_gaps
        own = out[np.uint64(plain if is_plain else len(out) - 1 - (column - plain))]
        own.column, own.comparison = np.uint32(column), np.int32(rule.comparison)
        own.value, own.period = np.float32(value), np.float32(rule.period)
        own.gain, own.fill, own.has_gaps = (
            np.float32(gain),
            np.float32(fill),
            np.int32(rule.has_gaps),
        )
        plain += is_plain
        for direction in range(len(blocks.directions)):
            gain += abs(blocks.directions[direction, column])
        if rule.comparison != DISCRETE and value == value:
            reach += gain * (rule.period if rule.comparison == CYCLIC else abs(value))
    return Point(out, plain, blocks.directions, power, _ROUNDING * reach + 1e-12)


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


@spliced
def block_lower_bounds(values: Array, point: Point, upcoming: Array, limit: np.float32) -> Vec:
    """A lower bound for each sample of a block. The `upcoming` block is fetched meanwhile.

    It may stop short once all bounds are beyond `limit`.
    """
    bounds = repeat(np.float32(0), BLOCK)
    for at in range(point.plain):
        own = point.columns[at]
        _fetch(upcoming[own.column], 0)
        parts = (load(values[own.column], 0, BLOCK) - own.value) * own.gain
        bounds = add_product(bounds, parts, parts)
    for at in range(np.uint64(point.plain), np.uint64(len(point.columns))):
        own = point.columns[at]
        _fetch(upcoming[own.column], 0)
        gaps = magnitude(load(values[own.column], 0, BLOCK) - own.value)
        if own.comparison == LINEAR:
            parts = gaps * own.gain
        elif own.comparison == DISCRETE:
            parts = where(gaps > 0, own.gain, gaps)
        else:
            parts = lesser(magnitude(gaps - own.period), gaps) * own.gain
        bounds = _fold(bounds, where(parts == parts, parts, own.fill), point.power)
    for direction in range(len(point.directions)):
        if not bits(bounds <= limit):
            break
        along = repeat(np.float32(0), BLOCK)
        for own in point.columns:
            gaps = load(values[own.column], 0, BLOCK) - own.value
            factor = point.directions[direction, own.column]
            along = add_product(along, where(gaps == gaps, gaps, 0), factor)
        along = where(along == along, along, 0)
        bounds = add_product(bounds, along, along)
    return bounds


@inline
def _reaches(boxes: Array, own: PointColumn, upcoming: Array) -> tuple[Vec, Vec]:
    """How far the boxes' low sides are above the point, and their high sides below it."""
    _fetch(upcoming[own.column], 0)
    _fetch(upcoming[own.column], BLOCK)
    low, high = load(boxes[own.column], 0, BLOCK), load(boxes[own.column], BLOCK, BLOCK)
    return low - own.value, repeat(own.value, BLOCK) - high


@inline
def box_lower_bounds(boxes: Array, point: Point, upcoming: Array) -> Vec:
    """A lower bound for the samples in each of BLOCK boxes; see `block_lower_bounds`."""
    bounds = repeat(np.float32(0), BLOCK)
    for at in range(point.plain):
        above, below = _reaches(boxes, point.columns[at], upcoming)
        parts = greater(greater(above, below), 0) * point.columns[at].gain
        bounds = add_product(bounds, parts, parts)
    for at in range(np.uint64(point.plain), np.uint64(len(point.columns))):
        own = point.columns[at]
        above, below = _reaches(boxes, own, upcoming)
        gaps = greater(greater(above, below), 0)
        if own.comparison == LINEAR:
            parts = gaps * own.gain
        elif own.comparison == DISCRETE:
            parts = where(gaps > 0, own.gain, gaps)
        else:
            parts = lesser(magnitude(lesser(above, below) + own.period), gaps) * own.gain
        if math.isnan(own.value):
            parts = repeat(own.fill, BLOCK)
        elif own.has_gaps:
            parts = lesser(parts, own.fill)
        bounds = _fold(bounds, parts, point.power)
    for direction in range(len(point.directions)):
        ahead = behind = repeat(np.float32(0), BLOCK)
        for own in point.columns:
            factor = point.directions[direction, own.column]
            if factor and not math.isnan(own.value):
                above, below = _reaches(boxes, own, boxes)
                if own.has_gaps:
                    above, below = lesser(above, 0), lesser(below, 0)
                ahead = add_product(ahead, above if factor > 0 else below, abs(factor))
                behind = add_product(behind, below if factor > 0 else above, abs(factor))
        along = greater(greater(ahead, behind), 0)
        bounds = add_product(bounds, along, along)
    return bounds
