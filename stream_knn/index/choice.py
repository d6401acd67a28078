"""Which index serves a window. The choice rests on the config and the data, never on timings.

`auto` compares rough costs, in microseconds for one sample and one query. They were fitted to
`benchmarks.scaling`, and only their ratio matters.
"""

import numpy as np

from stream_knn.config import Config
from stream_knn.features.geometry import TYPICAL, Geometry

# Exact search is never wrong, so graphs must promise to be this much faster.
GRAPH_MARGIN = 1.15
# Once built, they are kept until exact search promises to be this much faster.
EXACT_MARGIN = 1.5
# Boxes stop pruning at about this many equally weighted columns, in a window of 100,000.
UNPRUNED_COLUMNS = 20
# A scan of more values than this no longer fits the CPU's cache.
CACHED_VALUES = 4_000_000


def choose_index(config: Config, geometry: Geometry, samples: int, current: str) -> str:
    if geometry.power != 2:
        return "exact"
    if config.model.index != "auto":
        return config.model.index
    ratio = _exact_cost(geometry, config.width, samples) / _graph_cost(config.width, samples)
    return "hnsw" if ratio > (1 / EXACT_MARGIN if current == "hnsw" else GRAPH_MARGIN) else "exact"


def _exact_cost(geometry: Geometry, width: int, samples: int) -> float:
    uncached = 3 if samples * width > CACHED_VALUES else 1
    if geometry.spans.shape[1] or len(geometry.projection):  # most samples must be measured
        return samples * (0.008 + 0.00008 * width) * uncached
    squares = geometry.columns[TYPICAL] ** 2
    columns = float(squares.sum() ** 2 / max(np.square(squares).sum(), 1e-300))
    visited: float = min(1.0, (columns / UNPRUNED_COLUMNS) ** 2 * (1e5 / max(samples, 1)) ** 0.3)
    return samples * visited * 0.00007 * width * (uncached if visited > 0.5 else 1)


def _graph_cost(width: int, samples: int) -> float:
    growth: float = (max(samples, 1000) / 20_000) ** 0.4
    return (75 + 0.45 * width) * growth
