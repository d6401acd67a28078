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
# MINSTD, which is multiplicative, so a seed can take it up where it left off. A level takes two of
# its steps. From GCC 16 on, about one pair of steps in 512 is over a limit and is drawn again.
_MULTIPLIER, _MODULUS = 16807, 2**31 - 1
_PAIR_LIMITS = (math.inf, 511 * 2**53)
# Enough nodes for several pairs to be drawn again, and enough levels after them to compare.
_TRIAL_NODES, _COMPARED_LEVELS = 4096, 64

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


def _seed_after(nodes: int, limit: float) -> int:
    """The state of the generator of levels, once it has served this many nodes."""
    state = 1
    while nodes:
        first = state * _MULTIPLIER % _MODULUS
        state = first * _MULTIPLIER % _MODULUS
        nodes -= first - 1 + (state - 1) * (_MODULUS - 1) < limit
    return state


@functools.cache
def pair_limit() -> float | None:
    """Find by trial how this build of hnswlib draws levels. None if it is in neither known way."""

    def last_levels(seed: int, nodes: int) -> list[int]:
        index = hnswlib.Index("l2", 1)
        index.init_index(nodes, 2, 2, random_seed=seed)  # two links make the levels vary most
        index.add_items(np.arange(nodes, dtype=np.float32)[:, None], num_threads=1)
        return list(index.__getstate__()[0]["element_levels"][-_COMPARED_LEVELS:])

    true = last_levels(1, _TRIAL_NODES + _COMPARED_LEVELS)
    for limit in _PAIR_LIMITS:
        if last_levels(_seed_after(_TRIAL_NODES, limit), _COMPARED_LEVELS) == true:
            return limit
    return None


class HnswBackend:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        self._index = hnswlib.Index("l2", size)
        self._index.init_index(capacity, LINKS, BUILD_BREADTH, random_seed=1)
        self._index.set_ef(1)  # a search is then as broad as the number of results asked for

    @staticmethod
    def resumes() -> bool:
        return pair_limit() is not None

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
        seed = _seed_after(state["cur_element_count"], pair_limit() or math.inf)
        graph._index = hnswlib.Index(state | {"seed": seed})
        graph.count = graph._index.element_count
        return graph
