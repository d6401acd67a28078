"""Which index serves a window. The choice rests on the config and the data, never on timings.

`auto` compares rough costs, in microseconds for one sample and one query. They were fitted to
`benchmarks.scaling`, and only their ratio matters. Graphs do not compete: cells were faster in
every case measured.
"""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.features.distance import DistanceParams, typical_distance
from stream_knn.features.encoding import SHORT_VECTOR
from stream_knn.index.ann.embedding import SIGNS
from stream_knn.index.search_batch import Index

# Exact search is never wrong, so cells must promise to be this much faster.
CELLS_MARGIN = 2.5
# Once built, cells are kept until exact search is well under the point of change.
KEPT = 0.6
# Nothing is pruned once neighbors are this share of the typical distance away.
UNPRUNED = 0.5
# A scan of more values than this no longer fits the CPU's cache.
CACHED_VALUES = 4_000_000
MIN_SAMPLES = 1024


def choose_index(
    config: Config,
    geometry: DistanceParams,
    samples: int,
    current: Index,
    remoteness: Array,
) -> str:
    """`remoteness` has the mean distance of recent samples to their neighbors."""
    if geometry.power != 2:
        return "exact"
    if config.model.index != "auto":
        return config.model.index
    if samples < MIN_SAMPLES:
        return "exact"
    nearness = float(np.median(remoteness)) if len(remoteness) else np.inf
    if config.model.metric == "cosine":
        nearness = (2 * nearness) ** 0.5
    visited = min(1.0, nearness / max(UNPRUNED * typical_distance(geometry), 1e-300)) ** 2
    return (
        "cells"
        if _gain(config, samples, visited) > (KEPT if current.name == "cells" else 1)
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
    size = width + (SIGNS - 1) * sum(each.kind == "category" for each in features)
    cells = 8 + 0.04 * size + samples * visited * (size + 48) * 0.000004
    cells += 0.0012 * config.model.listed**2  # they keep a second list, of candidates
    if any(each.width > SHORT_VECTOR for each in features):  # most samples must be measured
        exact = samples * (0.004 + 0.00007 * width)
    else:
        exact = samples * visited * (width + 4) * 0.00005 * (1 + config.model.projection)
        exact *= 2 if samples * visited * width > CACHED_VALUES else 1
    return (3 + exact) / (CELLS_MARGIN * cells)
