"""Which index serves a window. The choice rests on the config and the data, never on timings.

`auto` compares rough costs, in microseconds for one sample and one query. They were fitted to
`benchmarks.scaling`, and only their ratio matters.
"""

import numpy as np

from stream_knn.config import Config
from stream_knn.features.geometry import TYPICAL, Geometry
from stream_knn.index.audits import MIN_BREADTH
FULL_BREADTH=448
from stream_knn.index.probes import Index

# Exact search is never wrong, so cells must promise to be this much faster.
CELLS_MARGIN = 3.0
# Once built, an approximate index is kept until exact search is well under the point of change.
KEPT = 0.6
# Boxes stop pruning at about this many equally weighted columns, in a window of 100,000.
UNPRUNED_COLUMNS = 20
# A scan of more values than this no longer fits the CPU's cache.
CACHED_VALUES = 4_000_000


def choose_index(config: Config, geometry: Geometry, samples: int, current: Index) -> str:
    """`auto` goes from exact search to cells, then to HNSW if audits show that cells fail."""
    if geometry.power != 2:
        return "exact"
    if config.model.index != "auto":
        return config.model.index
    width = config.width
    graphs = _graph_cost(width, samples)
    cells = _cells_cost(width, samples, current.breadth if current.name == "cells" else MIN_BREADTH)
    worthwhile = min(graphs, CELLS_MARGIN * _cells_cost(width, samples, MIN_BREADTH))
    if _exact_cost(geometry, width, samples) < worthwhile * (
        1 if current.name == "exact" else KEPT
    ):
        return "exact"
    return "hnsw" if current.name == "hnsw" or graphs < cells else "cells"


def may_approximate(config: Config) -> bool:
    """Whether the window is ever likely to leave exact search."""
    if config.model.index != "auto":
        return config.model.index == "hnsw"
    is_wide = config.width > UNPRUNED_COLUMNS or config.model.projection
    return is_wide or config.window.size * config.width > CACHED_VALUES / 4


def _cells_cost(width: int, samples: int, breadth: int) -> float:
    return 12 + width * (0.05 + 0.00002 * samples * min(1.0, breadth / FULL_BREADTH))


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
