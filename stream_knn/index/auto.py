"""Which index serves a window. The choice rests on the config and the data, never on timings.

`auto` compares rough costs, in microseconds for one sample and one query. They were fitted to
`benchmarks.scaling`, and only their ratio matters. Graphs do not compete: cells were faster in
every case measured.
"""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.features.distance import DistanceParams, typical_distance
from stream_knn.features.geometries import DISCRETE, GEOMETRIES, MAX_SHORT_VECTOR
from stream_knn.index.ann.embedding import SIGNS
from stream_knn.index.ann.index import ApproximateIndex
from stream_knn.index.base import Index
from stream_knn.index.exact.index import ExactIndex
from stream_knn.window import Window

# Exact search is never wrong, so cells must promise to be this much faster.
CELLS_MARGIN = 2.5
# Once built, cells are kept until exact search is well under the point of change.
_KEPT = 0.6
# Nothing is pruned once neighbors are this share of the typical distance away.
_UNPRUNED = 0.5
# A scan of more values than this no longer fits the CPU's cache.
_CACHED_VALUES = 4_000_000
# Any window this small is searched exactly.
_MIN_SAMPLES = 1024


def new_index(name: str, window: Window, size: int, recall: float) -> Index:
    if name == ExactIndex.name:
        return ExactIndex(window)
    return ApproximateIndex(name, window, size, recall)


def choose_index(
    config: Config,
    metric: DistanceParams,
    samples: int,
    current: Index,
    remoteness: Array,
) -> str:
    """`remoteness` has the mean distance of recent samples to their neighbors."""
    if metric.power != 2:
        return "exact"
    if config.model.index != "auto":
        return config.model.index
    if samples < _MIN_SAMPLES:
        return "exact"
    nearness = float(np.median(remoteness)) if len(remoteness) else np.inf
    if config.model.metric == "cosine":
        nearness = (2 * nearness) ** 0.5
    visited = min(1.0, nearness / max(_UNPRUNED * typical_distance(metric), 1e-300)) ** 2
    return (
        "cells"
        if _gain(config, samples, visited) > (_KEPT if current.name == "cells" else 1)
        else "exact"
    )


def may_approximate(config: Config) -> bool:
    """Whether the window is ever likely to leave exact search."""
    if config.model.index != "auto":
        return config.model.index == "hnsw"
    return _gain(config, config.window.size, 1.0) > 1


def _gain(config: Config, samples: int, visited: float) -> float:
    """Above 1 where cells are worth their risk. A search reads the `visited` share of samples."""
    width, features = config.width, config.features.values()
    size = width + (SIGNS - 1) * sum(
        GEOMETRIES[each.geometry].comparison == DISCRETE for each in features
    )
    cells = 8 + 0.04 * size + samples * visited * (size + 48) * 0.000004
    cells += 0.0012 * config.model.listed**2  # they keep a second list, of candidates
    if any(each.width > MAX_SHORT_VECTOR for each in features):  # most samples must be measured
        exact = samples * (0.004 + 0.00007 * width)
    else:
        exact = samples * visited * (width + 4) * 0.00005 * (1 + config.model.projection)
        exact *= 2 if samples * visited * width > _CACHED_VALUES else 1
    return (3 + exact) / (CELLS_MARGIN * cells)
