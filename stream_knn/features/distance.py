"""The distance between two points: the one definition that every index is held to."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding, LongVector
from stream_knn.features.geometries import DISCRETE, LINEAR, SPHERICAL
from stream_knn.features.scaling import Scales
from stream_knn.jit.compile import inline, spliced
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
from stream_knn.structs import Structs

# Makes any difference at all reach a discrete column's cap.
_ANY_DIFFERENCE = 1e250
_FARTHEST: Final = 1e300
FLOAT64_LANES: Final = 8
_ALL_PRESENT: Final = 2**FLOAT64_LANES - 1
_FLOAT32_LANES: Final = 32
_LEADING: Final = 4  # one part in this many of a long vector

# Rows of `DistanceParams.columns`. They are rows, not fields, so that SIMD can load them. Where one
# does not apply to a column it holds a value with no effect, so that the loop needs no branch.
WEIGHT: Final = 0  # multiplies a difference
TYPICAL: Final = 1  # stands in for the weighted difference where a value is missing
FEATURE: Final = 2
CAP: Final = 3  # the weighted difference of two unequal DISCRETE values; otherwise infinite
PERIOD: Final = 4  # of a CYCLIC column; otherwise infinite
CENTER: Final = 5  # of a LINEAR column; otherwise NaN
COMPARISON: Final = 6  # see `geometries`; a number that is constant so far is DISCRETE


class DistanceParams(NamedTuple):
    columns: Array
    """float64 [7, scalars]. A location's three columns each carry the figures of the whole."""
    long_vectors: Structs[LongVector]
    projection: Array
    """[directions, numbers]: differences along these directions add to the distance."""
    flat: int
    """The count of scalars before the locations."""
    power: float


class Units(NamedTuple):
    """For each feature, before any weight is applied."""

    multiplier: Array
    typical: Array
    comparison: Array
    center: Array
    """For each scalar column."""


def find_units(encoding: FeatureEncoding, scales: Scales) -> Units:
    """What makes the features' differences comparable.

    A constant number has no unit to scale by. It becomes discrete: any other value lies as many
    standard deviations away as it would once counted in, the root of the number of samples.
    """
    spread = np.where(np.isnan(encoding.fixed_spreads), scales.spread, encoding.fixed_spreads)
    varies, comparison, multiplier = spread > 0, encoding.comparisons, encoding.unit_lengths
    if encoding.scaled:
        multiplier = np.where(varies, 1 / np.where(varies, spread, 1), multiplier)
        constant = (comparison == LINEAR) & ~(varies | encoding.is_long)
        multiplier[constant] = np.sqrt(np.maximum(scales.present[constant], 1))
        comparison = np.where(constant, DISCRETE, comparison)
    typical = np.where(varies & (comparison != DISCRETE), math.sqrt(2) * spread * multiplier, 1.0)
    return Units(multiplier, typical, comparison, scales.center[: len(encoding.scalar_features)])


def build_distance(
    encoding: FeatureEncoding, units: Units, gains: Array, projection: Array
) -> DistanceParams:
    """Combine units with what was learned: `gains` for features, and a `projection`."""
    gains = gains if encoding.cosine else gains * encoding.weights
    weight, discrete = units.multiplier * gains, units.comparison == DISCRETE
    is_whole = (units.comparison == SPHERICAL) | encoding.is_long
    share = np.where(is_whole, 1.0, encoding.widths ** (-1 / encoding.power))
    table = np.empty((COMPARISON + 1, len(weight)))
    table[WEIGHT] = np.where(discrete, _ANY_DIFFERENCE, weight)
    table[TYPICAL] = units.typical * gains * share
    table[CAP], table[PERIOD] = np.where(discrete, weight, np.inf), encoding.periods
    table[CENTER] = np.where(units.comparison == LINEAR, 0.0, np.nan)
    table[FEATURE], table[COMPARISON] = np.arange(len(weight)), units.comparison
    columns = table.take(encoding.scalar_features, axis=1)
    columns[CENTER] += units.center
    vectors = encoding.long_vectors.copy()
    if len(vectors):
        vectors["weight"], vectors["typical"] = (
            weight[encoding.is_long],
            table[TYPICAL, encoding.is_long],
        )
    return DistanceParams(columns, vectors, projection, encoding.flat, encoding.power)


def projected_reach(projection: Array, metric: DistanceParams) -> Array:
    """A projection in units of each number's typical difference."""
    numbers = metric.columns[:, : projection.shape[1]]
    reach: Array = projection * numbers[TYPICAL] / numbers[WEIGHT]
    return reach


def typical_distance(metric: DistanceParams) -> float:
    """About the Euclidean distance between two samples picked at random."""
    flat, places = np.split(metric.columns[TYPICAL], [metric.flat])
    projected = projected_reach(metric.projection, metric).ravel()
    return math.hypot(*flat, *places[::3], *metric.long_vectors["typical"], *projected)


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
def vector_difference(vector: LongVector, power: float, first: Array, second: Array) -> float:
    start, stop, weight = vector.start, vector.stop, vector.weight
    if math.isnan(first[np.uint64(start)] + second[np.uint64(start)]):
        return vector.typical
    if power == 2:
        squares = repeat(np.float32(0), _FLOAT32_LANES)
        rest = stop - (stop - start) % _FLOAT32_LANES
        for at in range(start, rest, _FLOAT32_LANES):
            gaps = load(first, at, _FLOAT32_LANES) - load(second, at, _FLOAT32_LANES)
            squares = squares + gaps * gaps
        if rest < stop:
            gaps = load_some(first, rest, stop, _FLOAT32_LANES) - load_some(
                second, rest, stop, _FLOAT32_LANES
            )
            squares = squares + gaps * gaps
        return weight * math.sqrt(np.float64(add_up(squares)))
    sums = repeat(0.0, FLOAT64_LANES)
    for at in range(start, stop, FLOAT64_LANES):
        differences = load_some(first, at, stop, FLOAT64_LANES) - load_some(
            second, at, stop, FLOAT64_LANES
        )
        sums = _add_lanes(sums, widen(magnitude(differences)), power)
    return weight * _root(_total(sums, power), power)


@spliced
def leading_square(vector: LongVector, first: Array, second: Array) -> float:
    """A quick lower bound on a squared Euclidean distance, from the start of a long vector."""
    squares = repeat(np.float32(0), _FLOAT32_LANES)
    for at in range(0, vector.stop // _LEADING, _FLOAT32_LANES):
        gaps = load(first, at, _FLOAT32_LANES) - load(second, at, _FLOAT32_LANES)
        squares = squares + gaps * gaps
    square: float = add_up(squares) * vector.weight * vector.weight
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


@spliced
def _raise(bases: Vec, power: float) -> Vec:
    """Whole and half powers take a few multiplications; any other takes a call for each lane."""
    if power % 0.5:
        return raised(bases, power)
    result = roots(bases) if power % 1 else repeat(1.0, FLOAT64_LANES)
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
    sums, count = repeat(0.0, FLOAT64_LANES), len(direction)
    for at in range(0, count, FLOAT64_LANES):
        gaps = load_some(first, at, count, FLOAT64_LANES) - load_some(
            second, at, count, FLOAT64_LANES
        )
        sums = sums + where(gaps == gaps, gaps, 0.0) * load_some(
            direction, at, count, FLOAT64_LANES
        )
    along: float = add_up(sums)
    return along


@inline
def flat_differences(columns: Array, at: int, flat: int, first: Array, second: Array) -> Vec:
    """The weighted differences in a SIMD width of columns from `at`; 0 for those from `flat` on.

    A value that `second` lacks is no nearer to `first` than the center is, or samples with gaps
    would be every outlying query's nearest neighbors.
    """
    values, weights = (
        load_some(first, at, flat, FLOAT64_LANES),
        load_some(columns[WEIGHT], at, flat, FLOAT64_LANES),
    )
    gaps = magnitude(values - load_some(second, at, flat, FLOAT64_LANES))
    around = load_some(columns[PERIOD], at, flat, FLOAT64_LANES) - gaps
    weighted = where(around < gaps, around, gaps) * weights
    caps = load_some(columns[CAP], at, flat, FLOAT64_LANES)
    capped = where(caps < weighted, caps, weighted)
    if bits(gaps == gaps) == _ALL_PRESENT:
        return capped
    typical = load_some(columns[TYPICAL], at, flat, FLOAT64_LANES)
    remote = magnitude(values - load_some(columns[CENTER], at, flat, FLOAT64_LANES)) * weights
    return where(gaps == gaps, capped, where(remote > typical, remote, typical))


@spliced
def distance(
    metric: DistanceParams,
    scalars: Array,
    vector: Array,
    other_scalars: Array,
    other_vector: Array,
) -> float:
    """The distance between two points, always finite. Under cosine it is the chord's length."""
    columns, power = metric.columns, metric.power
    sums = repeat(0.0, FLOAT64_LANES)
    for at in range(0, metric.flat, FLOAT64_LANES):
        differences = flat_differences(columns, at, metric.flat, scalars, other_scalars)
        sums = _add_lanes(sums, differences, power)
    total = _total(sums, power)
    for column in range(metric.flat, len(scalars), 3):
        total = _add(total, arc_difference(columns, column, scalars, other_scalars), power)
    for long_vector in metric.long_vectors:
        total = _add(total, vector_difference(long_vector, power, vector, other_vector), power)
    for row in range(len(metric.projection)):
        along = projected_difference(metric.projection[row], scalars, other_scalars)
        total += along * along
    return min(_root(total, power), _FARTHEST)
