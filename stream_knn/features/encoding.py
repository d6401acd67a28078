"""Where each feature's values are stored.

A stored point is a row of float64 *scalars* and a row of float32 *vectors*. Scalars come in the
order numbers, other flat columns, then locations as three coordinates on the unit sphere. Only
long vectors, whose components are too many for boxes to prune, are stored as vectors.
"""

import math

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config, Feature
from stream_knn.jit.compile import kernel

SHORT_VECTOR = 32
# Directions are worked out for this many values at a time, which stay in the CPU's cache.
_CACHED_VALUES = 16_384

_POWERS = {"euclidean": 2.0, "cosine": 2.0, "manhattan": 1.0, "chebyshev": np.inf}
_ORDER = {"number": 0, "duration": 0, "location": 2}


def _is_long(feature: Feature) -> bool:
    return feature.width > SHORT_VECTOR


class FeatureEncoding:
    """The map from a config's features to stored columns. Arrays are per feature unless noted."""

    def __init__(self, config: Config) -> None:
        features = list(config.features.values())
        self.names, self.width = list(config.features), config.width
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
        spans = np.array([given[long], self.starts[long], self.widths[long]]).T.copy()
        sources, periods = self._sources(self.owners, given), self.periods[self.owners]
        self._moves = sources, periods, self.flat, spans
        self._as_given = bool(np.isinf(periods).all()) and np.array_equal(
            sources[: self.flat], np.arange(config.width)
        )

    def _sources(self, owners: Array, starts: Array) -> Array:
        """For each of our columns, its place in a row where features begin at `starts`."""
        sources: Array = starts[owners] + np.arange(len(owners)) - self.starts[owners]
        return sources

    def encode(self, values: Array, scalars: Array, vectors: Array) -> None:
        """Write `Batch.values` as scalars and vectors."""
        if self.cosine:
            step = 1 + _CACHED_VALUES // values.shape[1]
            for start in range(0, len(values), step):
                rows = slice(start, start + step)
                _move(self._directions(values[rows]), scalars[rows], vectors[rows], *self._moves)
        elif self._as_given:
            scalars[...] = values
        else:
            _move(values, scalars, vectors, *self._moves)

    def _directions(self, values: Array) -> Array:
        """Rows of length 1. A row of zeros points nowhere, so it counts as missing."""
        if len(self.weights) > 1:
            values = values * self.weights
        squares = values * values
        lengths = np.sqrt(np.add.reduce(np.fmax(squares, 0.0, out=squares), 1, keepdims=True))
        lengths[lengths == 0] = np.nan
        directions: Array = np.divide(values, lengths, out=squares)
        return directions

    def adopt(
        self, other: "FeatureEncoding", scalars: Array, vectors: Array
    ) -> tuple[Array, Array]:
        """Rearrange points stored under a layout that has all of our features."""
        starts = other.starts[[other.names.index(name) for name in self.names]]
        return (
            scalars.take(self._sources(self.owners, starts), axis=1),
            vectors.take(self._sources(self.vector_owners, starts), axis=1),
        )


@kernel
def _move(
    values: Array,
    scalars: Array,
    vectors: Array,
    sources: Array,
    periods: Array,
    flat: int,
    spans: Array,
) -> None:
    """`sources` and `periods` are for each scalar; `spans` has source, start and width in rows."""
    for row in range(len(values)):
        for column in range(flat):
            value, period = values[row, sources[column]], periods[column]
            scalars[row, column] = value if period == np.inf else value % period
        for column in range(flat, len(sources), 3):
            latitude = math.radians(values[row, sources[column]])
            longitude = math.radians(values[row, sources[column] + 1])
            scalars[row, column] = math.cos(latitude) * math.cos(longitude)
            scalars[row, column + 1] = math.cos(latitude) * math.sin(longitude)
            scalars[row, column + 2] = math.sin(latitude)
        for span in range(len(spans)):
            source, start = np.uint64(spans[span, 0]), np.uint64(spans[span, 1])
            for at in range(np.uint64(spans[span, 2])):  # unsigned, or it would not vectorize
                vectors[row, start + at] = values[row, source + at]
