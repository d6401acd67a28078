"""The samples of a range of sequence numbers, as the nodes of one graph or one set of cells.

Identical samples share a node, because many copies of one vector cut a graph apart. A node names
its newest sample, and each sample names the next older copy.
"""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.index.ann.backend import AnnBackend
from stream_knn.index.ann.embedding import Embedding
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import ABSENT, lookup, mix, new_table, store
from stream_knn.window import ALIVE, DIED, KEY, WindowColumns

LEFT_OUT: Final = -2  # in `older`: the sample was dead before it could be inserted


class Generation:
    nodes: AnnBackend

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
        self._distinct: Array | None = None
        self._size = embedding.size

    @property
    def end(self) -> int:
        """Where `stop` will be once it is full."""
        return self.start + len(self.older)

    @property
    def is_open(self) -> bool:
        return self._distinct is not None

    @property
    def unmasked_share(self) -> float:
        return self.unmasked / max(self.nodes.count, 1)

    def open(self, kind: type[AnnBackend]) -> None:
        self._distinct = new_table(len(self.older))
        self.nodes = kind(self._size, len(self.older))

    def close(self) -> None:
        self._distinct = None

    def insert(self, rows: WindowColumns, stop: int, wanted: Array | None = None) -> None:
        """Take in the samples up to `stop`: the live ones, unless `wanted` picks them."""
        assert self._distinct is not None
        span = slice(self.stop - rows.base, stop - rows.base)
        if wanted is None:
            wanted = rows.stamps[span, DIED] == ALIVE
        self._keys[self.stop - self.start : stop - self.start] = rows.stamps[span, KEY] * wanted
        self.older[self.stop - self.start : stop - self.start] = LEFT_OUT
        chosen = span.start + np.flatnonzero(wanted)
        first = self.nodes.count
        words = rows.scalars.view(np.int64), rows.vectors.view(np.int32)
        shift = rows.base - self.start
        count = _link(*words, chosen, shift, self._distinct, first, self.newest, self.older)
        if count:
            points = self.embedding.apply(rows.scalars, rows.vectors, chosen[:count], self._size)
            self.has_gaps |= bool(points[:, -1].any())
            self.nodes.add(points)
        self.unmasked += count
        self.stop = stop

    def mask(self, lo: int) -> None:
        """Hide the nodes whose samples have all expired. Only once closed."""
        newest = self.newest[: self.nodes.count]
        expired = (newest >= self._masked_to - self.start) & (newest < lo - self.start)
        self.nodes.mask(np.flatnonzero(expired))
        self.unmasked -= int(np.count_nonzero(expired))
        self._masked_to = lo

    def embed(self, scalars: Array, vectors: Array, rows: Array) -> Array:
        return self.embedding.apply(scalars, vectors, rows, self._size)

    def note_forgotten(self, keys: Array) -> None:
        self._holds_forgotten |= bool(np.isin(self._keys, keys).any())

    def state(self, lo: int) -> dict[str, Any]:
        """Nodes that hold a forgotten vector are left out, and so are any that could not go on."""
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
        if self._holds_forgotten or (grows and not self.nodes.resumes()):
            return state
        return state | {
            "nodes": self.nodes.state(),
            "newest": self.newest[: self.nodes.count].copy(),
            "keys": self._keys.copy(),
            "distinct": np.array(self._distinct) if grows else None,
            "marks": [self._masked_to, self.unmasked, self.has_gaps],
        }

    @classmethod
    def restore(
        cls, state: dict[str, Any], kind: type[AnnBackend], rows: WindowColumns, lo: int
    ) -> "Generation":
        start, stop, older = state["start"], state["stop"], np.array(state["older"])
        parts = (np.array(part) if np.ndim(part) else part for part in state["geometry"])
        embedding = Embedding(DistanceParams._make(parts), np.array(state["center"]))
        if "nodes" in state:
            generation = cls(start, state["capacity"], embedding)
            generation.stop, generation._keys = stop, np.array(state["keys"])
            generation.older[: len(older)] = older
            generation.newest[: len(state["newest"])] = state["newest"]
            generation._distinct = np.array(state["distinct"]) if state["grows"] else None
            generation._masked_to, generation.unmasked, generation.has_gaps = state["marks"]
            generation.nodes = kind.restore(state["nodes"])
            return generation
        generation = cls(min(max(start, lo), stop), state["capacity"], embedding)
        generation.open(kind)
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
