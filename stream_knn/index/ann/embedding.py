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
    PERIOD,
    START,
    STOP,
    TYPICAL,
    WEIGHT,
    DistanceParams,
    projected_reach,
)
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import mix

# A discrete value becomes this many signs, drawn from its hash: any two differ in about half.
SIGNS: Final = 16
_LIMIT: Final = 1e17  # keeps squared distances finite in float32


class Embedding(NamedTuple):
    geometry: DistanceParams
    center: Array

    @property
    def size(self) -> int:
        columns = self.geometry.columns
        extra = np.where(columns[CAP] < np.inf, SIGNS - 1, columns[PERIOD] < np.inf).sum()
        return len(self.center) + int(extra) + len(self.geometry.projection) + 1

    def apply(self, scalars: Array, vectors: Array, rows: Array, size: int) -> Array:
        """float32 [rows, size]. The last component is 0 unless the point has a missing value."""
        out = np.zeros((len(rows), size), np.float32)
        _embed(self.geometry, self.center, scalars, scalars.view(np.int64), vectors, rows, out)
        return out

    def distortion(self, now: DistanceParams) -> float:
        """How far the features' shares of the distance have moved, from 0 to about 1."""
        then = self.geometry
        if not np.array_equal(then.columns[CAP] < np.inf, now.columns[CAP] < np.inf):
            return 1.0
        typical = np.concatenate([now.columns[TYPICAL], now.spans[TYPICAL]])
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
        if len(now.projection) or (self.geometry.columns[CAP] < np.inf).any():
            return 0.0
        if (now.columns[CAP] < np.inf).any():
            return 0.0
        return float((_weights(now) / _weights(self.geometry)).min())


def _weights(geometry: DistanceParams) -> Array:
    scalars = np.minimum(geometry.columns[WEIGHT], geometry.columns[CAP])
    return np.concatenate([scalars, geometry.spans[WEIGHT]])


@kernel
def _embed(
    geometry: DistanceParams,
    center: Array,
    scalars: Array,
    bits: Array,
    vectors: Array,
    rows: Array,
    out: Array,
) -> None:
    columns, spans = geometry.columns, geometry.spans
    for at in range(len(rows)):
        row, point, place, absent = rows[at], out[at], 0, 0.0
        for column in range(scalars.shape[1]):
            value, weight = scalars[row, column], columns[WEIGHT, column]
            discrete, period = columns[CAP, column] < np.inf, columns[PERIOD, column]
            if value != value:
                absent += columns[TYPICAL, column] ** 2 / (1 if column < geometry.flat else 3)
            elif discrete:
                signs, size = (
                    mix(bits[row, column]) >> 1,
                    columns[CAP, column] / math.sqrt(2 * SIGNS),
                )
                for sign in range(SIGNS):
                    point[place + sign] = size if signs >> sign & 1 else -size
            elif period < np.inf:
                radius = period / (2 * math.pi)
                point[place] = weight * radius * math.cos(value / radius)
                point[place + 1] = weight * radius * math.sin(value / radius)
            else:
                point[place] = weight * (value - center[column])
            place += SIGNS if discrete else 2 if period < np.inf else 1
        for span in range(spans.shape[1]):
            start, stop = int(spans[START, span]), int(spans[STOP, span])
            source, middle = vectors[row, start:stop], center[scalars.shape[1] + start :]
            if source[0] != source[0]:
                absent += spans[TYPICAL, span] ** 2
            else:
                target, weight = point[place:], spans[WEIGHT, span]
                for component in range(len(source)):
                    target[component] = weight * (source[component] - middle[component])
            place += stop - start
        for direction in range(len(geometry.projection)):
            for column in range(geometry.projection.shape[1]):
                gap = scalars[row, column] - center[column]
                if gap == gap:
                    point[place + direction] += geometry.projection[direction, column] * gap
        # A missing value sits at the center, at half the typical squared distance from others.
        point[-1] = max(math.sqrt(absent / 2), 1e-30) if absent else 0.0
        for component in range(len(point)):
            point[component] = min(max(point[component], -_LIMIT), _LIMIT)
