"""The samples of a range of sequence numbers, as the nodes of one graph or one set of cells.

Identical samples share a node, because many copies of one vector cut a graph apart. A node names
its newest sample, and each sample names the next older copy.
"""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.features.encoding import LongVector
from stream_knn.index.ann.backend import AnnBackend
from stream_knn.index.ann.embedding import Embedding
from stream_knn.index.ann.rerank import NodeSamples
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import ABSENT, Bucket, HashMap, lookup, mix_bits, new_map, put
from stream_knn.window import ALIVE, WindowColumns

_LEFT_OUT: Final = -2  # in `older`: the sample was dead before it could be inserted
_FNV_PRIME: Final = 0x100000001B3  # a cheaper hash, for the many components of a vector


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
        self._id_hashes = np.zeros(capacity, np.int64)
        self._masked_to = start
        self._holds_forgotten = False
        self._distinct: HashMap | None = None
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

    def open(self, backend: type[AnnBackend]) -> None:
        self._distinct = new_map(len(self.older))
        self.nodes = backend(self._size, len(self.older))

    def close(self) -> None:
        self._distinct = None

    def insert(self, samples: WindowColumns, stop: int, wanted: Array | None = None) -> None:
        """Take in the samples up to `stop`: the live ones, unless `wanted` picks them."""
        assert self._distinct is not None
        span = slice(self.stop - samples.base, stop - samples.base)
        if wanted is None:
            wanted = samples.headers["died_at"][span] == ALIVE
        self._id_hashes[self.stop - self.start : stop - self.start] = (
            samples.headers["id_hash"][span] * wanted
        )
        self.older[self.stop - self.start : stop - self.start] = _LEFT_OUT
        chosen = span.start + np.flatnonzero(wanted)
        bits = samples.scalars.view(np.int64), samples.vectors.view(np.int32)
        chains = NodeSamples(self.start - samples.base, self.newest, self.older)
        count = _link(bits, chosen, self._distinct, self.nodes.count, chains)
        if count:
            points = self.embed(samples.scalars, samples.vectors, chosen[:count])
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

    def note_forgotten(self, id_hashes: Array) -> None:
        self._holds_forgotten |= bool(np.isin(self._id_hashes, id_hashes).any())

    def state(self, lo: int) -> dict[str, Any]:
        """Nodes that hold a forgotten vector are left out, and so are any that could not go on."""
        grows = self.is_open and lo <= self.start
        state = {
            "start": self.start,
            "stop": self.stop,
            "capacity": len(self.older),
            "grows": grows,
            "metric": self.embedding.metric._asdict(),
            "center": self.embedding.center,
            "older": self.older[: self.stop - self.start].copy(),
        }
        if self._holds_forgotten or (grows and not self.nodes.resumes()):
            return state
        return state | {
            "nodes": self.nodes.state(),
            "newest": self.newest[: self.nodes.count].copy(),
            "id_hashes": self._id_hashes.copy(),
            "distinct": np.array(self._distinct) if grows else None,
            "masked_to": self._masked_to,
            "unmasked": self.unmasked,
            "has_gaps": self.has_gaps,
        }

    @classmethod
    def restore(
        cls, state: dict[str, Any], backend: type[AnnBackend], samples: WindowColumns, lo: int
    ) -> Generation:
        start, stop, older = state["start"], state["stop"], np.array(state["older"])
        vectors = LongVector.restore(state["metric"]["long_vectors"])
        metric = DistanceParams(**state["metric"] | {"long_vectors": vectors})
        embedding = Embedding(metric, np.array(state["center"]))
        if "nodes" in state:
            generation = cls(start, state["capacity"], embedding)
            generation.stop, generation._id_hashes = stop, np.array(state["id_hashes"])
            generation.older[: len(older)] = older
            generation.newest[: len(state["newest"])] = state["newest"]
            generation._distinct = Bucket.restore(state["distinct"]) if state["grows"] else None
            generation._masked_to, generation.unmasked = state["masked_to"], state["unmasked"]
            generation.has_gaps = state["has_gaps"]
            generation.nodes = backend.restore(state["nodes"])
            return generation
        generation = cls(min(max(start, lo), stop), state["capacity"], embedding)
        generation.open(backend)
        if lo < stop:
            rows = slice(generation.start - samples.base, stop - samples.base)
            unerased = samples.headers["id_hash"][rows] != 0
            generation.insert(
                samples, stop, unerased & (older[generation.start - start :] != _LEFT_OUT)
            )
        if not state["grows"]:
            generation.close()
        return generation


@kernel
def _link(
    bits: tuple[Array, Array], chosen: Array, nodes: HashMap, first: int, chains: NodeSamples
) -> int:
    """Chain the `chosen` rows to their copies. Move new ones to the front, and count them.

    `bits` are the window's scalars and vectors, viewed as integers. `chains.start` is a row.
    """
    count = 0
    for row in chosen:
        key = 1
        for value in bits[0][row]:
            key = mix_bits(key + value)
        for value in bits[1][row]:
            key = (key + value) * _FNV_PRIME
        key = mix_bits(key)
        node = lookup(nodes, key)
        chains.older[row - chains.start] = NONE if node == ABSENT else chains.newest[node]
        if node == ABSENT:
            node = first + count
            put(nodes, key, node)
            chosen[count] = row
            count += 1
        chains.newest[node] = row - chains.start
    return count
