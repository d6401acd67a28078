"""One HNSW graph over a range of sequence numbers.

Identical samples share a node, because many copies of one vector cut a graph apart. A node names
its newest sample, and each sample names the next older copy.
"""

from typing import Any, Final

import hnswlib
import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry
from stream_knn.index.embedding import Embedding
from stream_knn.index.probes import NONE, threads
from stream_knn.index.table import ABSENT, lookup, mix, new_table, store
from stream_knn.index.window import ALIVE, DIED, KEY, Rows
from stream_knn.kernel import kernel

# With fewer links or a narrower build, a few searches in a hundred end in the wrong one of several
# well-separated clusters, and no breadth of search finds the way out.
LINKS = 32
BUILD_BREADTH = 128
LEFT_OUT: Final = -2  # in `older`: the sample was dead before it could be inserted
# Threads pay for themselves from about this many searches.
_PARALLEL_SEARCHES = 16


class Generation:
    """Samples are inserted seeded and on one thread, so the same samples make the same graph."""

    def __init__(self, start: int, capacity: int, embedding: Embedding) -> None:
        self.start = self.stop = start
        self.embedding = embedding
        self.newest = np.empty(capacity, np.int32)
        """For each node, its newest sample, counted from `start`."""
        self.older = np.empty(capacity, np.int32)
        self.has_gaps = False
        self.unmasked = 0
        self._keys = np.zeros(capacity, np.int64)
        self._masked_to = start
        self._holds_forgotten = False
        self._nodes: Array | None = None
        self._graph: Any = None

    @property
    def is_open(self) -> bool:
        return self._nodes is not None

    @property
    def unmasked_share(self) -> float:
        return self.unmasked / max(int(self._graph.element_count), 1)

    def open(self) -> None:
        self._nodes = new_table(len(self.older))
        self._graph = hnswlib.Index("l2", self.embedding.size)
        self._graph.init_index(len(self.older), LINKS, BUILD_BREADTH, random_seed=1)
        self._graph.set_ef(1)  # a search is then as broad as the number of results asked for

    def close(self) -> None:
        self._nodes = None

    def insert(self, rows: Rows, stop: int, wanted: Array | None = None) -> None:
        """Take in the samples up to `stop`: the live ones, unless `wanted` picks them."""
        assert self._nodes is not None
        span = slice(self.stop - rows.base, stop - rows.base)
        if wanted is None:
            wanted = rows.stamps[span, DIED] == ALIVE
        self._keys[self.stop - self.start : stop - self.start] = rows.stamps[span, KEY] * wanted
        self.older[self.stop - self.start : stop - self.start] = LEFT_OUT
        chosen = span.start + np.flatnonzero(wanted)
        first = self._graph.element_count
        words = rows.scalars.view(np.int64), rows.vectors.view(np.int32)
        shift = rows.base - self.start
        count = _link(*words, chosen, shift, self._nodes, first, self.newest, self.older)
        if count:
            points = self.embedding.apply(
                rows.scalars, rows.vectors, chosen[:count], self._graph.dim
            )
            self.has_gaps |= bool(points[:, -1].any())
            self._graph.add_items(points, np.arange(first, first + count), num_threads=1)
        self.unmasked += count
        self.stop = stop

    def mask(self, lo: int) -> None:
        """Hide the nodes whose samples have all expired. Only for a closed graph."""
        newest = self.newest[: self._graph.element_count]
        expired = (newest >= self._masked_to - self.start) & (newest < lo - self.start)
        for node in np.flatnonzero(expired).tolist():
            self._graph.mark_deleted(node)
        self.unmasked -= int(np.count_nonzero(expired))
        self._masked_to = lo

    def embed(self, scalars: Array, vectors: Array, rows: Array) -> Array:
        return self.embedding.apply(scalars, vectors, rows, self._graph.dim)

    def nearest(self, points: Array, count: int) -> tuple[Array, Array]:
        """Nodes and squared distances, [points, count]. A search that fell short gives NONE."""
        workers = threads() if len(points) >= _PARALLEL_SEARCHES else 1
        try:
            nodes, squares = self._graph.knn_query(points, count, num_threads=workers)
        except RuntimeError:  # one search could not reach enough nodes, which fails them all
            if len(points) == 1:
                return np.full((1, count), NONE), np.zeros((1, count), np.float32)
            each = [self.nearest(point[None], count) for point in points]
            nodes, squares = (np.concatenate(part) for part in zip(*each, strict=True))
        return nodes.view(np.int64), squares

    def note_forgotten(self, keys: Array) -> None:
        self._holds_forgotten |= bool(np.isin(self._keys, keys).any())

    def state(self, lo: int) -> dict[str, Any]:
        """The graph is left out if it holds a forgotten vector, or has more inserts to come.

        hnswlib does not save its random generator, so only a rebuilt graph grows as this one will.
        """
        grows = self.is_open and lo <= self.start
        state = {
            "start": self.start,
            "stop": self.stop,
            "capacity": len(self.older),
            "grows": grows,
            "geometry": list(self.embedding.geometry),
            "center": self.embedding.center,
            "older": self.older[: self.stop - self.start].copy(),
        }
        if grows or self._holds_forgotten:
            return state
        return state | {
            "graph": self._graph.__getstate__()[0],
            "newest": self.newest[: self._graph.element_count].copy(),
            "keys": self._keys.copy(),
            "marks": [self._masked_to, self.unmasked, self.has_gaps],
        }

    @classmethod
    def restore(cls, state: dict[str, Any], rows: Rows, lo: int) -> "Generation":
        start, stop, older = state["start"], state["stop"], np.array(state["older"])
        parts = (np.array(part) if np.ndim(part) else part for part in state["geometry"])
        embedding = Embedding(Geometry._make(parts), np.array(state["center"]))
        if "graph" in state:
            generation = cls(start, state["capacity"], embedding)
            generation.stop, generation.older = stop, older
            generation.newest, generation._keys = np.array(state["newest"]), np.array(state["keys"])
            generation._masked_to, generation.unmasked, generation.has_gaps = state["marks"]
            generation._graph = hnswlib.Index(state["graph"])
            return generation
        generation = cls(min(max(start, lo), stop), state["capacity"], embedding)
        generation.open()
        if lo < stop:
            unerased = rows.stamps[generation.start - rows.base : stop - rows.base, KEY] != 0
            generation.insert(
                rows, stop, unerased & (older[generation.start - start :] != LEFT_OUT)
            )
        if not state["grows"]:
            generation.close()
        return generation


@kernel
def _link(
    scalar_bits: Array,
    vector_bits: Array,
    chosen: Array,
    shift: int,
    nodes: Array,
    first: int,
    newest: Array,
    older: Array,
) -> int:
    """Chain the `chosen` rows to their copies. Move new ones to the front, and count them."""
    count = 0
    for row in chosen:
        key = 1
        for column in range(scalar_bits.shape[1]):
            key = mix(key + scalar_bits[row, column])
        for column in range(vector_bits.shape[1]):
            key = (key + vector_bits[row, column]) * 0x100000001B3
        key = mix(key)
        node = lookup(nodes, key)
        older[row + shift] = NONE if node == ABSENT else newest[node]
        if node == ABSENT:
            node = first + count
            store(nodes, key, node)
            chosen[count] = row
            count += 1
        newest[node] = row + shift
    return count
