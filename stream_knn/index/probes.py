"""A probe is one search: a point, the samples that it may see, and its lists of neighbors."""

from collections.abc import Callable
from os import cpu_count
from threading import Thread
from typing import Any, Final, NamedTuple, Protocol

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry, distance
from stream_knn.features.layout import Layout
from stream_knn.features.scales import Scales
from stream_knn.index.window import DIED, KEY, Rows
from stream_knn.kernel import inline

# Columns of `Probes.plan`. A probe sees the samples in [FROM, UNTIL) that were alive at TICK, bar
# those whose key is OWN. The rest tell the engine what the neighbors are for.
FROM: Final = 0
UNTIL: Final = 1
TICK: Final = 2
OWN: Final = 3
SLOT: Final = 4  # the row of the answer, or NONE
TEACHES: Final = 5  # the sample whose labels tune the model, or NONE
TARGETS: Final = 6  # a bit for each target that it tunes
LEARNED_SO_FAR: Final = 7
NONE: Final = -1

WHOLE_WINDOW: Final = 2**60  # a horizon
THREADS = min(cpu_count() or 1, 4)


class Probes(NamedTuple):
    plan: Array
    """int64 [capacity, 8]"""
    scalars: Array
    vectors: Array
    horizons: Array
    """int64 [horizons], ascending: each list looks only at this many of the newest samples."""
    seqs: Array
    """int64 [capacity, horizons, k]: nearest first, newer first on a tie, padded with NONE."""
    distances: Array
    """float64 [capacity, horizons, k], padded with infinity."""

    @classmethod
    def allocate(cls, layout: Layout, capacity: int, horizons: tuple[int, ...], k: int) -> "Probes":
        return cls(
            np.empty((capacity, 8), np.int64),
            np.empty((capacity, len(layout.owners))),
            np.empty((capacity, len(layout.vector_owners)), np.float32),
            np.array(horizons, np.int64),
            np.empty((capacity, len(horizons), k), np.int64),
            np.empty((capacity, len(horizons), k)),
        )


class Index(Protocol):
    """Searches a window. Only `settle` and `audit` may change what a search returns."""

    name: str

    @property
    def recall(self) -> float | None: ...

    def measure_by(self, geometry: Geometry, scales: Scales) -> None:
        """Use this distance from now on."""

    def settle(self) -> None:
        """Take in the samples so far. Called at fixed sample counts."""

    def search(self, probes: Probes, count: int) -> None:
        """Fill in the neighbors of the first `count` probes."""

    def audit(self, probes: Probes, probe: int) -> None:
        """Check a probe that was just searched. Called at fixed query counts."""

    def note_forgotten(self, keys: Array) -> None:
        """Keep these samples' values out of every later `state`."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def share_out(work: Callable[[int, int], None], count: int) -> None:
    """Call `work(start, stop)` on parts of `range(count)`, one for each thread."""
    edges = [count * part // THREADS for part in range(THREADS + 1)]
    others = [Thread(target=work, args=edges[part : part + 2]) for part in range(1, THREADS)]
    for thread in others:
        thread.start()
    work(edges[0], edges[1])
    for thread in others:
        thread.join()


@inline
def is_visible(rows: Rows, plan: Array, seq: int) -> bool:
    """Whether a sample within the probe's range counts for it."""
    row = seq - rows.base
    visible: bool = rows.stamps[row, DIED] > plan[TICK] and rows.stamps[row, KEY] != plan[OWN]
    return visible


@inline
def distance_to(rows: Rows, geometry: Geometry, probes: Probes, probe: int, seq: int) -> float:
    row = np.uint64(seq - rows.base)
    point, vector = probes.scalars[probe], probes.vectors[probe]
    return distance(geometry, point, vector, rows.scalars[row], rows.vectors[row])


@inline
def is_nearer(length: float, seq: int, other_length: float, other_seq: int) -> bool:
    return length < other_length or (length == other_length and seq > other_seq)


@inline
def insert(seqs: Array, distances: Array, seq: int, length: float) -> None:
    """Put a neighbor that is nearer than the last into its place in a list."""
    one = np.uint64(1)
    place = np.uint64(len(seqs) - 1)
    while place and is_nearer(length, seq, distances[place - one], seqs[place - one]):
        seqs[place], distances[place] = seqs[place - one], distances[place - one]
        place -= one
    seqs[place], distances[place] = seq, length
