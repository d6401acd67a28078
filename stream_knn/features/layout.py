"""Where each feature's values are stored.

A stored point is a row of float64 *scalars* and a row of float32 *vectors*. Scalars come in the
order numbers, other flat columns, then locations as three coordinates on the unit sphere. Only
long vectors, whose components are too many for boxes to prune, are stored as vectors.
"""

import numpy as np

from stream_knn.batch import Array
from stream_knn.config import Config, Feature

SHORT_VECTOR = 32

_POWERS = {"euclidean": 2.0, "cosine": 2.0, "manhattan": 1.0, "chebyshev": np.inf}
_ORDER = {"number": 0, "duration": 0, "location": 2}


def _is_long(feature: Feature) -> bool:
    return feature.width > SHORT_VECTOR


class Layout:
    """The map from a config's features to stored columns. Arrays are per feature unless noted."""

    def __init__(self, config: Config) -> None:
        features = list(config.features.values())
        self.names = list(config.features)
        self.cosine = config.model.metric == "cosine"
        self.scaled = config.model.scale == "standard" and not self.cosine
        self.power = config.model.p or _POWERS[config.model.metric]
        self.weights = np.array([feature.weight for feature in features])
        self.periods = np.array([feature.cycle or np.inf for feature in features])
        self.is_category = np.array([feature.kind == "category" for feature in features])
        self.is_location = np.array([feature.kind == "location" for feature in features])
        self.is_long = np.array([_is_long(feature) for feature in features])
        self.widths = np.where(self.is_location, 3, [feature.width for feature in features])
        self.numbers = sum(_ORDER.get(feature.kind) == 0 for feature in features)

        ranked = sorted(range(len(features)), key=lambda at: _ORDER.get(features[at].kind, 1))
        order = np.array(ranked)
        short, long = order[~self.is_long[order]], order[self.is_long[order]]
        self.owners = np.repeat(short, self.widths[short])
        """The feature of each scalar column."""
        self.vector_owners = np.repeat(long, self.widths[long])
        self.starts = np.zeros(len(features), np.int64)
        for group in (short, long):
            self.starts[group] = np.cumsum(self.widths[group]) - self.widths[group]
        self.flat = int(np.count_nonzero(~self.is_location[self.owners]))
        """The number of scalar columns before the locations."""

        given = np.cumsum([0, *(feature.width for feature in features)])
        self._scalar_sources = self._sources(self.owners, given)[: self.flat]
        self._vector_sources = self._sources(self.vector_owners, given)
        self._locations = [(given[at], self.starts[at]) for at in np.flatnonzero(self.is_location)]
        self._cycles = [
            (self.starts[at], self.periods[at]) for at in np.flatnonzero(self.periods < np.inf)
        ]
        self._as_given = not self._cycles and np.array_equal(
            self._scalar_sources, np.arange(config.width)
        )

    def _sources(self, owners: Array, starts: Array) -> Array:
        """For each of our columns, its place in a row where features begin at `starts`."""
        sources: Array = starts[owners] + np.arange(len(owners)) - self.starts[owners]
        return sources

    def encode(self, values: Array) -> tuple[Array, Array]:
        """Turn `Batch.values` into scalars and vectors."""
        if self.cosine:
            values = self._directions(values)
        if self._as_given:
            return np.ascontiguousarray(values), np.empty((len(values), 0), np.float32)
        scalars = np.empty((len(values), len(self.owners)))
        scalars[:, : self.flat] = values[:, self._scalar_sources]
        for column, period in self._cycles:
            scalars[:, column] %= period
        for source, column in self._locations:
            latitude, longitude = np.radians(values[:, source : source + 2].T)
            scalars[:, column] = np.cos(latitude) * np.cos(longitude)
            scalars[:, column + 1] = np.cos(latitude) * np.sin(longitude)
            scalars[:, column + 2] = np.sin(latitude)
        return scalars, values.astype(np.float32).take(self._vector_sources, axis=1)

    def _directions(self, values: Array) -> Array:
        """Rows of length 1. A row of zeros points nowhere, so it counts as missing."""
        if len(self.weights) > 1:
            values = values * self.weights
        lengths = np.sqrt(np.nansum(values * values, axis=1, keepdims=True))
        directions: Array = values / np.where(lengths > 0, lengths, np.nan)
        return directions

    def adopt(self, other: "Layout", scalars: Array, vectors: Array) -> tuple[Array, Array]:
        """Rearrange points stored under a layout that has all of our features."""
        starts = other.starts[[other.names.index(name) for name in self.names]]
        return (
            scalars.take(self._sources(self.owners, starts), axis=1),
            vectors.take(self._sources(self.vector_owners, starts), axis=1),
        )
