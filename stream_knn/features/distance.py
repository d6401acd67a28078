"""The distance between two points: the one definition that every index is held to."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.scaling import Scales
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.simd import (
    Vec,
    add_up,
    bits,
    load,
    load_some,
    lowest,
    magnitude,
    raised,
    repeat,
    roots,
    where,
    widen,
)

EARTH_RADIUS_KM = 6371.0088
# Makes any difference at all reach a discrete column's cap.
_ANY_DIFFERENCE = 1e250
_FARTHEST: Final = 1e300
WIDE: Final = 8  # float64 lanes
_ALL_PRESENT: Final = 2**WIDE - 1
_WIDER: Final = 32  # float32 lanes
_LEADING: Final = 4  # one part in this many of a long vector

# Rows of `DistanceParams.columns` and `DistanceParams.spans`.
WEIGHT: Final = 0  # multiplies a difference
TYPICAL: Final = 1  # stands in for the weighted difference where a value is missing
OWNER: Final = 2  # the feature
CAP: Final = 3  # columns: the weighted difference of a discrete column; otherwise infinite
PERIOD: Final = 4  # columns: infinite unless cyclic
CENTER: Final = 5  # columns: NaN unless a plain number
START: Final = 3  # spans
STOP: Final = 4  # spans


class DistanceParams(NamedTuple):
    columns: Array
    """[6, scalars]. A location's three columns each carry the figures of the whole."""
    spans: Array
    """[6, long vectors]"""
    projection: Array
    """[directions, numbers]: differences along these directions add to the distance."""
    flat: int
    power: float


class Units(NamedTuple):
    """For each feature, before any weight is applied."""

    multiplier: Array
    typical: Array
    discrete: Array
    center: Array
    """For each scalar column."""


def find_units(layout: FeatureEncoding, scales: Scales) -> Units:
    """What makes the features' differences comparable.

    A constant number has no unit to scale by. It becomes discrete: any other value lies as many
    standard deviations away as it would once counted in, the root of the number of samples.
    """
    cyclic = layout.periods < np.inf
    # Values spread evenly round a cycle differ by period / sqrt(12), as they would at this spread.
    spread = np.where(cyclic, layout.periods / math.sqrt(24), scales.spread)
    radius = np.where(layout.is_location, EARTH_RADIUS_KM, 1.0)
    varies = spread > 0
    discrete = layout.is_category
    if layout.scaled:
        multiplier = np.where(varies, 1 / np.where(varies, spread, 1), radius)
        constant = ~(varies | discrete | layout.is_location | layout.is_long)
        multiplier[constant] = np.sqrt(np.maximum(scales.present[constant], 1))
        discrete = discrete | constant
    else:
        multiplier = radius
    multiplier[layout.is_category] = 1.0
    typical = np.where(varies & ~discrete, math.sqrt(2) * spread * multiplier, 1.0)
    return Units(multiplier, typical, discrete, scales.center[: len(layout.owners)])


def build_distance(
    layout: FeatureEncoding, units: Units, gains: Array, projection: Array
) -> DistanceParams:
    """Combine units with what was learned: `gains` for features, and a `projection`."""
    multiplier, typical, discrete, center = units
    gains = gains if layout.cosine else gains * layout.weights
    weight = multiplier * gains
    whole = layout.is_location | layout.is_long
    share = np.where(whole, 1.0, layout.widths ** (-1 / layout.power))
    table = np.array(
        [
            np.where(discrete, _ANY_DIFFERENCE, weight),
            typical * gains * share,
            np.arange(len(weight)),
            np.where(discrete, weight, np.inf),
            layout.periods,
            np.where(discrete | (layout.periods < np.inf), np.nan, 0.0),
        ]
    )
    spans = np.ascontiguousarray(table[:, layout.is_long])
    spans[START] = layout.starts[layout.is_long]
    spans[STOP] = spans[START] + layout.widths[layout.is_long]
    columns = table.take(layout.owners, axis=1)
    columns[CENTER] += center
    return DistanceParams(columns, spans, projection, layout.flat, layout.power)


def projected_reach(projection: Array, geometry: DistanceParams) -> Array:
    """A projection in units of each number's typical difference."""
    numbers = geometry.columns[:, : projection.shape[1]]
    reach: Array = projection * numbers[TYPICAL] / numbers[WEIGHT]
    return reach


def typical_distance(geometry: DistanceParams) -> float:
    """About the Euclidean distance between two samples picked at random."""
    flat, places = np.split(geometry.columns[TYPICAL], [geometry.flat])
    projected = projected_reach(geometry.projection, geometry).ravel()
    return math.hypot(*flat, *places[::3], *geometry.spans[TYPICAL], *projected)


@inline
def arc_difference(columns: Array, column: int, first: Array, second: Array) -> float:
    """The weighted great-circle distance between the locations that start at `column`."""
    chord = 0.0
    for axis in range(column, column + 3):
        chord += (first[axis] - second[axis]) * (first[axis] - second[axis])
    typical: float = columns[TYPICAL, column]
    if chord != chord:
        return typical
    arc: float = 2 * math.asin(min(1.0, math.sqrt(chord) / 2)) * columns[WEIGHT, column]
    return arc


@inline
def vector_difference(spans: Array, span: int, power: float, first: Array, second: Array) -> float:
    start, stop = int(spans[START, span]), int(spans[STOP, span])
    typical: float = spans[TYPICAL, span]
    weight: float = spans[WEIGHT, span]
    if math.isnan(first[np.uint64(start)] + second[np.uint64(start)]):
        return typical
    if power == 2:
        squares = repeat(np.float32(0), _WIDER)
        rest = stop - (stop - start) % _WIDER
        for at in range(start, rest, _WIDER):
            gaps = load(first, at, _WIDER) - load(second, at, _WIDER)
            squares = squares + gaps * gaps
        if rest < stop:
            gaps = load_some(first, rest, stop, _WIDER) - load_some(second, rest, stop, _WIDER)
            squares = squares + gaps * gaps
        return weight * math.sqrt(np.float64(add_up(squares)))
    sums = repeat(0.0, WIDE)
    for at in range(start, stop, WIDE):
        differences = load_some(first, at, stop, WIDE) - load_some(second, at, stop, WIDE)
        sums = _add_lanes(sums, widen(magnitude(differences)), power)
    return weight * _root(_total(sums, power), power)


@inline
def leading_square(geometry: DistanceParams, first: Array, second: Array) -> float:
    """A quick lower bound on a squared Euclidean distance, from the start of a long vector."""
    squares = repeat(np.float32(0), _WIDER)
    for at in range(0, int(geometry.spans[STOP, 0]) // _LEADING, _WIDER):
        gaps = load(first, at, _WIDER) - load(second, at, _WIDER)
        squares = squares + gaps * gaps
    weight: float = geometry.spans[WEIGHT, 0]
    square: float = add_up(squares) * weight * weight
    return square


@inline
def _add(total: float, difference: float | np.float64, power: float) -> float:
    if power == 2:
        return total + difference * difference
    if power == 1:
        return total + difference
    return max(total, difference) if power == np.inf else total + math.pow(difference, power)


@inline
def _add_lanes(sums: Vec, differences: Vec, power: float) -> Vec:
    if power == 2:
        return sums + differences * differences
    if power == np.inf:
        return where(differences > sums, differences, sums)
    return sums + (differences if power == 1 else _raise(differences, power))


@helper
def _raise(bases: Vec, power: float) -> Vec:
    """Whole and half powers take a few multiplications; any other takes a call for each lane."""
    if power % 0.5:
        return raised(bases, power)
    result = roots(bases) if power % 1 else repeat(1.0, WIDE)
    for _ in range(int(power)):
        result = result * bases
    return result


@inline
def _total(sums: Vec, power: float) -> float:
    total: float = -lowest(sums * -1.0) if power == np.inf else add_up(sums)
    return total


@inline
def _root(total: float, power: float) -> float:
    if power == 2:
        return math.sqrt(total)
    return total if power == 1 or power == np.inf else math.pow(total, 1 / power)


@inline
def projected_difference(direction: Array, first: Array, second: Array) -> float:
    sums, count = repeat(0.0, WIDE), len(direction)
    for at in range(0, count, WIDE):
        gaps = load_some(first, at, count, WIDE) - load_some(second, at, count, WIDE)
        sums = sums + where(gaps == gaps, gaps, 0.0) * load_some(direction, at, count, WIDE)
    along: float = add_up(sums)
    return along


@inline
def flat_differences(columns: Array, at: int, flat: int, first: Array, second: Array) -> Vec:
    """The weighted differences in the WIDE columns from `at`; 0 for those from `flat` on.

    A value that `second` lacks is no nearer to `first` than the center is, or samples with gaps
    would be every outlying query's nearest neighbors.
    """
    values, weights = load_some(first, at, flat, WIDE), load_some(columns[WEIGHT], at, flat, WIDE)
    gaps = magnitude(values - load_some(second, at, flat, WIDE))
    around = load_some(columns[PERIOD], at, flat, WIDE) - gaps
    weighted = where(around < gaps, around, gaps) * weights
    caps = load_some(columns[CAP], at, flat, WIDE)
    capped = where(caps < weighted, caps, weighted)
    if bits(gaps == gaps) == _ALL_PRESENT:
        return capped
    typical = load_some(columns[TYPICAL], at, flat, WIDE)
    remote = magnitude(values - load_some(columns[CENTER], at, flat, WIDE)) * weights
    return where(gaps == gaps, capped, where(remote > typical, remote, typical))


@inline
def distance(
    geometry: DistanceParams,
    scalars: Array,
    vector: Array,
    other_scalars: Array,
    other_vector: Array,
) -> float:
    """The distance between two points, always finite. Under cosine it is the chord's length."""
    columns, power = geometry.columns, geometry.power
    sums = repeat(0.0, WIDE)
    for at in range(0, geometry.flat, WIDE):
        differences = flat_differences(columns, at, geometry.flat, scalars, other_scalars)
        sums = _add_lanes(sums, differences, power)
    total = _total(sums, power)
    for column in range(geometry.flat, len(scalars), 3):
        total = _add(total, arc_difference(columns, column, scalars, other_scalars), power)
    for span in range(geometry.spans.shape[1]):
        difference = vector_difference(geometry.spans, span, power, vector, other_vector)
        total = _add(total, difference, power)
    for row in range(len(geometry.projection)):
        along = projected_difference(geometry.projection[row], scalars, other_scalars)
        total += along * along
    return min(_root(total, power), _FARTHEST)
