"""Where each feature's values are stored.

A stored point is a row of float64 *scalars* and a row of float32 *vectors*. Only long vectors are
stored as vectors. The scalars are the numbers, then the other columns that are compared one at a
time, then the locations.
"""

import math

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.features.geometries import CYCLIC, GEOMETRIES, MAX_SHORT_VECTOR, SPHERICAL
from stream_knn.jit.compile import kernel
from stream_knn.structs import Struct, Structs

# Directions are worked out for this many values at a time, which stay in the CPU's cache.
_CACHED_VALUES = 16_384

_POWERS = {"euclidean": 2.0, "cosine": 2.0, "manhattan": 1.0, "chebyshev": np.inf}


class Placement(Struct):
    """How one feature gets from `Batch.values` into a stored point."""

    source: int
    """Its first column in `Batch.values`."""
    start: int
    """Its first column among the scalars or, if it is long, among the vectors."""
    width: int
    is_long: bool
    comparison: int
    period: float


class LongVector(Struct):
    feature: int
    start: int
    stop: int
    weight: float
    typical: float
    """These two are those of a distance; see the rows of `DistanceParams.columns`."""


class FeatureEncoding:
    """The map from a config's features to stored columns. Arrays are per feature unless noted."""

    def __init__(self, config: Config) -> None:
        self.features = features = list(config.features.values())
        self.geometries = geometries = [GEOMETRIES[feature.geometry] for feature in features]
        self.names, self.width = list(config.features), config.width
        self.cosine = config.model.metric == "cosine"
        self.scaled = config.model.scale == "standard" and not self.cosine
        self.power = config.model.p or _POWERS[config.model.metric]
        pairs = list(zip(geometries, features, strict=True))
        self.weights = np.array([feature.weight for feature in features])
        self.periods = np.array([feature.cycle or np.inf for feature in features])
        self.comparisons = np.array([each.comparison for each in geometries])
        self.unit_lengths = np.array([each.unit_length for each in geometries])
        self.fixed_spreads = np.array([each.fixed_spread(feature) for each, feature in pairs])
        self.widths = np.array([each.width(feature) for each, feature in pairs])
        self.is_long = self.widths > MAX_SHORT_VECTOR

        ranks = [each.storage_order for each in geometries]
        order = np.argsort(ranks, kind="stable")
        short, long = order[~self.is_long[order]], order[self.is_long[order]]
        self.scalar_features = np.repeat(short, self.widths[short])
        """The feature of each scalar column."""
        self.vector_features = np.repeat(long, self.widths[long])
        self.stored_widths = len(self.scalar_features), len(self.vector_features)
        self.numbers = ranks.count(0)
        """The count of plain numbers, which are the first scalars."""
        self.flat = int(np.count_nonzero(self.comparisons[self.scalar_features] != SPHERICAL))
        """The count of scalars before the locations."""
        self.starts = np.zeros(len(features), np.int64)
        for group in (short, long):
            self.starts[group] = np.cumsum(self.widths[group]) - self.widths[group]

        self.placements = Placement.new(
            len(features),
            source=np.cumsum([0, *(feature.width for feature in features[:-1])]),
            start=self.starts,
            width=self.widths,
            is_long=self.is_long,
            comparison=self.comparisons,
            period=self.periods,
        )
        starts = self.starts[long]
        self.long_vectors = LongVector.new(
            len(long), feature=long, start=starts, stop=starts + self.widths[long]
        )
        is_copied = ~(self.is_long | np.isin(self.comparisons, (CYCLIC, SPHERICAL)))
        self._is_stored_as_given = all(is_copied & (self.placements["source"] == self.starts))

    def encode(self, values: Array, scalars: Array, vectors: Array) -> None:
        """Write `Batch.values` as scalars and vectors."""
        if self.cosine:
            step = 1 + _CACHED_VALUES // values.shape[1]
            for start in range(0, len(values), step):
                rows = slice(start, start + step)
                _place(
                    self.placements, self._directions(values[rows]), scalars[rows], vectors[rows]
                )
        elif self._is_stored_as_given:
            scalars[...] = values
        else:
            _place(self.placements, values, scalars, vectors)

    def _directions(self, values: Array) -> Array:
        """Rows of length 1. A row of zeros points nowhere, so it counts as missing."""
        if len(self.weights) > 1:
            values = values * self.weights
        squares = values * values
        lengths = np.sqrt(np.add.reduce(np.fmax(squares, 0.0, out=squares), 1, keepdims=True))
        lengths[lengths == 0] = np.nan
        directions: Array = np.divide(values, lengths, out=squares)
        return directions

    def adopt(self, old: FeatureEncoding, scalars: Array, vectors: Array) -> tuple[Array, Array]:
        """Rearrange points that were stored under an encoding with all of our features."""
        shifts = old.starts[[old.names.index(name) for name in self.names]] - self.starts

        def rearrange(stored: Array, features: Array) -> Array:
            return stored.take(np.arange(len(features)) + shifts[features], axis=1)

        return rearrange(scalars, self.scalar_features), rearrange(vectors, self.vector_features)


@kernel
def _place(placements: Structs[Placement], values: Array, scalars: Array, vectors: Array) -> None:
    for row in range(len(values)):
        for each in placements:
            given, stored = values[row, each.source :], scalars[row, each.start :]
            if each.is_long:
                vector = vectors[row, each.start :]
                for at in range(each.width):
                    vector[at] = given[at]
            elif each.comparison == SPHERICAL:
                latitude, longitude = math.radians(given[0]), math.radians(given[1])
                stored[0] = math.cos(latitude) * math.cos(longitude)
                stored[1] = math.cos(latitude) * math.sin(longitude)
                stored[2] = math.sin(latitude)
            else:
                for at in range(each.width):
                    stored[at] = given[at] % each.period if each.comparison == CYCLIC else given[at]
