"""How the features of each geometry are stored and compared.

Each kind of feature in `config/` names one of these geometries. A `duration` is stored as a number,
for example, and an `hour` as a cyclic value. The rest of the engine asks a feature's geometry what
it needs, and kernels branch only on a column's comparison.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Feature

# The ways in which two values of a stored column are compared.
LINEAR: Final = 0  # by their difference
CYCLIC: Final = 1  # by the shorter way around their period
DISCRETE: Final = 2  # as equal or unequal
SPHERICAL: Final = 3  # together with two more columns, by the arc between points on a sphere

# A vector with more components than this is *long*: bounding boxes cannot prune so many.
MAX_SHORT_VECTOR: Final = 32


class Geometry:
    """The defaults are those of a vector."""

    comparison: int = LINEAR
    storage_order = 1
    """Kernels rely on numbers being stored first, and on spherical columns being last."""
    unit_length = 1.0
    """What a difference of 1 in the stored columns counts for, where features are not scaled."""

    def width(self, feature: Feature) -> int:
        """The number of stored columns."""
        return feature.width

    def fixed_spread(self, feature: Feature) -> float:
        """The spread to scale by, or NaN if it is to be measured from the samples."""
        return math.nan

    def coordinates(self, feature: Feature, values: Array) -> Array:
        """Stored values [n, width] as points whose mean moves when their distribution does."""
        return values


class NumberGeometry(Geometry):
    storage_order = 0


class CyclicGeometry(Geometry):
    comparison = CYCLIC

    def fixed_spread(self, feature: Feature) -> float:
        """Values spread evenly over a cycle differ by period / sqrt(12), as they would at this."""
        assert feature.cycle is not None
        return feature.cycle / math.sqrt(24)

    def coordinates(self, feature: Feature, values: Array) -> Array:
        assert feature.cycle is not None
        angles = values * (2 * np.pi / feature.cycle)
        return np.hstack([np.cos(angles), np.sin(angles)])


class CategoryGeometry(Geometry):
    """Stored as its `category_code`."""

    comparison = DISCRETE
    commonest = 16  # values that get a coordinate each

    def fixed_spread(self, feature: Feature) -> float:
        return 1.0

    def coordinates(self, feature: Feature, values: Array) -> Array:
        codes, counts = np.unique(values, return_counts=True)
        return np.asarray(
            values == codes[np.argsort(-counts, kind="stable")[: self.commonest]], "d"
        )


class LocationGeometry(Geometry):
    """Stored as three coordinates on the unit sphere."""

    comparison = SPHERICAL
    storage_order = 2
    unit_length = 6371.0088  # the earth's mean radius, in kilometers

    def width(self, feature: Feature) -> int:
        return 3


GEOMETRIES: Final = {
    "number": NumberGeometry(),
    "vector": Geometry(),
    "cyclic": CyclicGeometry(),
    "category": CategoryGeometry(),
    "location": LocationGeometry(),
}
