"""An hnswlib graph as the nodes of a generation."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Self

import hnswlib
import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.ann.backend import FAILED, Candidates
from stream_knn.jit import threads
from stream_knn.jit.basics import NONE

# With fewer links or a narrower build, a few searches in a hundred end in the wrong one of several
# well-separated clusters, and no breadth of search finds the way out.
LINKS = 32
BUILD_BREADTH = 128
# Threads pay for themselves from about this many searches.
PARALLEL_SEARCHES = 16

# hnswlib does not save the generator that gives nodes their levels. In GCC's C++ library it is
# multiplicative, and steps twice a node, so a seed can take it up where it left off.
LEVEL_MULTIPLIER, _MODULUS = 16807, 2**31 - 1

# Points are grouped around this many of themselves, by their first few components.
_PIVOTS = 48
_SKETCH = 32


def _by_locality(points: Array) -> Array:
    """An order in which similar points follow each other, and find their nodes in cache."""
    if len(points) < 2 * _PIVOTS:
        return np.arange(len(points))
    with np.errstate(all="ignore"):
        sketches = points[:, :_SKETCH] - points[0, :_SKETCH]
        pivots = sketches[:: len(points) // _PIVOTS]
        nearness = np.einsum("ij,kj->ik", sketches, pivots) - (pivots * pivots).sum(axis=1) / 2
    first = nearness.argmax(axis=1)
    # Pivots that are near each other are then brought together too.
    return np.lexsort((first, pivots[first].sum(axis=1)))


class HnswBackend:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        self._index = hnswlib.Index("l2", size)
        self._index.init_index(capacity, LINKS, BUILD_BREADTH, random_seed=1)
        self._index.set_ef(1)  # a search is then as broad as the number of results asked for

    @staticmethod
    @functools.cache
    def resumes() -> bool:
        whole, points = HnswBackend(1, 256), np.arange(256, dtype=np.float32)[:, None]
        whole.add(points[:99])
        resumed = HnswBackend.restore(whole.state())
        for graph in (whole, resumed):
            graph.add(points[99:])
        return np.array_equal(whole.state()["element_levels"], resumed.state()["element_levels"])

    def add(self, points: Array) -> None:
        self._index.add_items(points, self.count + np.arange(len(points)), num_threads=1)
        self.count += len(points)

    def mask(self, nodes: Array) -> None:
        for node in nodes.tolist():
            self._index.mark_deleted(node)

    def nearest(
        self, points: Array, within: Array, k: int, breadth: int, unmasked: int
    ) -> Iterator[Candidates]:
        # A search walks masked nodes too, so it is as broad with fewer results.
        wanted, order = k + math.ceil(breadth * unmasked / self.count), _by_locality(points)
        nodes = np.full((len(points), wanted), NONE)
        squares, found = np.zeros(nodes.shape, np.float32), min(wanted, unmasked)
        nodes[order, :found], squares[order, :found] = self._search(points[order], found)
        yield Candidates(slice(None), nodes, np.sqrt(squares))

    def _search(self, points: Array, wanted: int) -> tuple[Array, Array]:
        workers = threads.THREADS if len(points) >= PARALLEL_SEARCHES else 1
        try:
            nodes, squares = self._index.knn_query(points, wanted, num_threads=workers)
        except RuntimeError:  # one search could not reach enough nodes, which fails them all
            if len(points) == 1:
                return np.full((1, wanted), FAILED), np.zeros((1, wanted), np.float32)
            each = [self._search(point[None], wanted) for point in points]
            nodes, squares = (np.concatenate(part) for part in zip(*each, strict=True))
        return nodes.view(np.int64), squares

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._index.__getstate__()[0]
        return state

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        graph = cls.__new__(cls)
        seed = pow(LEVEL_MULTIPLIER, 2 * state["cur_element_count"], _MODULUS)
        graph._index = hnswlib.Index(state | {"seed": seed})
        graph.count = graph._index.element_count
        return graph
