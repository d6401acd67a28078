"""Points as the plain Euclidean vectors that a graph needs.

An embedding is frozen when its graph is begun. It is exact for numbers and vectors and close for
the other kinds; candidates are measured again by the true distance in any case.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import (
    CAP,
    COMPARISON,
    PERIOD,
    TYPICAL,
    WEIGHT,
    DistanceParams,
    projected_reach,
)
from stream_knn.features.geometries import CYCLIC, DISCRETE, SPHERICAL
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import mix_bits

# A discrete value becomes this many signs, drawn from its hash: any two differ in about half.
SIGNS: Final = 16
_LIMIT: Final = 1e17  # keeps squared distances finite in float32


class Embedding(NamedTuple):
    metric: DistanceParams
    center: Array

    @property
    def size(self) -> int:
        comparisons = self.metric.columns[COMPARISON]
        extra = np.where(comparisons == DISCRETE, SIGNS - 1, comparisons == CYCLIC).sum()
        return len(self.center) + int(extra) + len(self.metric.projection) + 1

    def apply(self, scalars: Array, vectors: Array, rows: Array, size: int) -> Array:
        """float32 [rows, size]. The last component is 0 unless the point has a missing value."""
        out = np.zeros((len(rows), size), np.float32)
        _embed(self, scalars, vectors, rows, out)
        return out

    def distortion(self, now: DistanceParams) -> float:
        """How far the features' shares of the distance have moved, from 0 to about 1."""
        then = self.metric
        if not np.array_equal(then.columns[COMPARISON], now.columns[COMPARISON]):
            return 1.0
        typical = np.concatenate([now.columns[TYPICAL], now.long_vectors["typical"]])
        shares = [
            np.concatenate(
                [
                    typical * _weights(each) / _weights(now),
                    projected_reach(each.projection, now).ravel(),
                ]
            )
            for each in (then, now)
        ]
        old, new = (each / np.linalg.norm(each) for each in shares)
        return float(np.linalg.norm(old - new))

    def tightness(self, now: DistanceParams) -> float:
        """A factor that makes an embedded distance a lower bound of today's; 0 if there is none."""
        comparisons = np.concatenate([self.metric.columns[COMPARISON], now.columns[COMPARISON]])
        if len(now.projection) or DISCRETE in comparisons:
            return 0.0
        return float((_weights(now) / _weights(self.metric)).min())


def _weights(metric: DistanceParams) -> Array:
    scalars = np.minimum(metric.columns[WEIGHT], metric.columns[CAP])
    return np.concatenate([scalars, metric.long_vectors["weight"]])


@kernel
def _embed(embedding: Embedding, scalars: Array, vectors: Array, rows: Array, out: Array) -> None:
    metric, center = embedding
    columns = metric.columns
    for at in range(len(rows)):
        row, point, place, absent = rows[at], out[at], 0, 0.0
        for column in range(scalars.shape[1]):
            value, weight = scalars[row, column], columns[WEIGHT, column]
            comparison = columns[COMPARISON, column]
            if value != value:
                absent += columns[TYPICAL, column] ** 2 / (3 if comparison == SPHERICAL else 1)
            elif comparison == DISCRETE:
                signs = mix_bits(int(np.float64(value).view(np.int64))) >> 1
                size = columns[CAP, column] / math.sqrt(2 * SIGNS)
                for sign in range(SIGNS):
                    point[place + sign] = size if signs >> sign & 1 else -size
            elif comparison == CYCLIC:
                radius = columns[PERIOD, column] / (2 * math.pi)
                point[place] = weight * radius * math.cos(value / radius)
                point[place + 1] = weight * radius * math.sin(value / radius)
            else:
                point[place] = weight * (value - center[column])
            place += SIGNS if comparison == DISCRETE else 2 if comparison == CYCLIC else 1
        for vector in metric.long_vectors:
            start, stop = vector.start, vector.stop
            source, middle = vectors[row, start:stop], center[scalars.shape[1] + start :]
            if source[0] != source[0]:
                absent += vector.typical**2
            else:
                target, weight = point[place:], vector.weight
                for component in range(len(source)):
                    target[component] = weight * (source[component] - middle[component])
            place += stop - start
        for direction in range(len(metric.projection)):
            for column in range(metric.projection.shape[1]):
                gap = scalars[row, column] - center[column]
                if gap == gap:
                    point[place + direction] += metric.projection[direction, column] * gap
        # A missing value sits at the center, at half the typical squared distance from others.
        point[-1] = max(math.sqrt(absent / 2), 1e-30) if absent else 0.0
        for component in range(len(point)):
            point[component] = clip(point[component], _LIMIT)
