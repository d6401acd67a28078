"""An hnswlib graph as the nodes of a generation."""

import math
from typing import Any, Protocol, Self

import hnswlib
import numpy as np

from stream_knn.batch import Array
from stream_knn.index.probes import NONE, threads

# With fewer links or a narrower build, a few searches in a hundred end in the wrong one of several
# well-separated clusters, and no breadth of search finds the way out.
LINKS = 32
BUILD_BREADTH = 128
# Threads pay for themselves from about this many searches.
PARALLEL_SEARCHES = 16


class Nodes(Protocol):
    """Embedded points, numbered in order. How they are batched changes nothing."""

    count: int

    def __init__(self, size: int, capacity: int) -> None: ...

    def add(self, points: Array) -> None: ...

    def mask(self, nodes: Array) -> None: ...

    def nearest(self, points: Array, k: int, breadth: int, unmasked: int) -> tuple[Array, Array]:
        """Candidates for each point's k nearest, and lower bounds on their squared distances.

        Both are [points, candidates], nearest first. A search that fell short gives NONE.
        """

    def state(self) -> dict[str, Any]: ...

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self: ...


class Graph:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        self._index = hnswlib.Index("l2", size)
        self._index.init_index(capacity, LINKS, BUILD_BREADTH, random_seed=1)
        self._index.set_ef(1)  # a search is then as broad as the number of results asked for

    def add(self, points: Array) -> None:
        self._index.add_items(points, self.count + np.arange(len(points)), num_threads=1)
        self.count += len(points)

    def mask(self, nodes: Array) -> None:
        for node in nodes.tolist():
            self._index.mark_deleted(node)

    def nearest(self, points: Array, k: int, breadth: int, unmasked: int) -> tuple[Array, Array]:
        # A search walks masked nodes too, so it is as broad with fewer results.
        return self._search(points, min(unmasked, k + math.ceil(breadth * unmasked / self.count)))

    def _search(self, points: Array, wanted: int) -> tuple[Array, Array]:
        workers = threads() if len(points) >= PARALLEL_SEARCHES else 1
        try:
            nodes, squares = self._index.knn_query(points, wanted, num_threads=workers)
        except RuntimeError:  # one search could not reach enough nodes, which fails them all
            if len(points) == 1:
                return np.full((1, wanted), NONE), np.zeros((1, wanted), np.float32)
            each = [self._search(point[None], wanted) for point in points]
            nodes, squares = (np.concatenate(part) for part in zip(*each, strict=True))
        return nodes.view(np.int64), squares

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._index.__getstate__()[0]
        return state

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        graph = cls.__new__(cls)
        graph._index = hnswlib.Index(state)
        graph.count = graph._index.element_count
        return graph
