"""A probe is one search: a point, the samples that it may see, and its lists of neighbors."""

from collections.abc import Callable
from os import cpu_count
from threading import Thread
from typing import Any, Final, NamedTuple, Protocol

import numpy as np

from stream_knn.arrays import Array, aligned_empty
from stream_knn.features.distance import DistanceParams, distance
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.scaling import Scales
from stream_knn.jit.compile import inline
from stream_knn.jit.simd import (
    Vec,
    bits,
    count_bits,
    load,
    lowest,
    repeat,
    shift_in,
    store,
    unless_cleared,
    where,
)
from stream_knn.window import DIED, WindowColumns

# Columns of `SearchBatch.plan`. It sees the samples in [FROM, UNTIL) that were alive at TICK, bar
# sample OWN. The rest tell the engine what the neighbors are for.
FROM: Final = 0
UNTIL: Final = 1
TICK: Final = 2
OWN: Final = 3
SLOT: Final = 4  # the row of the answer, or NONE
TEACHES: Final = 5  # the sample whose labels tune the model, or NONE
TARGETS: Final = 6  # a bit for each target that it tunes
LEARNED_SO_FAR: Final = 7
DEAD: Final = 8  # how many of the window were dead at TICK
OLDEST: Final = 9  # where the window began at TICK; no later probe reaches further back
LATE_BY: Final = 10  # the samples learned between the taught sample's query and its label
RETRACTS: Final = 11  # a sample that has just been corrected or forgotten, or NONE
LAST: Final = 12  # the newest sample, counting one that it teaches; the correction, if any
NONE: Final = -1

CHUNK: Final = 8  # lists are handled this many entries at a time

WHOLE_WINDOW: Final = 2**60  # a horizon
THREADS = min(cpu_count() or 1, 4)


class SearchBatch(NamedTuple):
    plan: Array
    """int64 [capacity, 13]"""
    scalars: Array
    vectors: Array
    horizons: Array
    """int64 [horizons], ascending: each list looks only at this many of the newest samples."""
    seqs: Array
    """int64 [capacity, horizons, k]: nearest first, newer first on a tie, padded with NONE."""
    distances: Array
    """float64 [capacity, horizons, k], padded with infinity."""
    k: int
    """The lists are longer, up to a multiple of CHUNK, but only this much of each is right."""

    @classmethod
    def allocate(
        cls, layout: FeatureEncoding, capacity: int, horizons: tuple[int, ...], k: int
    ) -> "SearchBatch":
        lists = capacity, len(horizons), -(-k // CHUNK) * CHUNK
        return cls(
            np.empty((capacity, LAST + 1), np.int64),
            np.empty((capacity, len(layout.owners))),
            aligned_empty((capacity, len(layout.vector_owners)), np.float32),
            np.array(horizons, np.int64),
            aligned_empty(lists, np.int64),
            aligned_empty(lists, np.float64),
            k,
        )


class Index(Protocol):
    """Searches a window. Only `settle` and `audit` may change what a search returns."""

    name: str

    @property
    def breadth(self) -> int:
        """How hard an approximate index has to search."""

    @property
    def recall(self) -> float | None: ...

    @property
    def audit_gap(self) -> int:
        """The queries between audits; 0 for none."""

    def measure_by(self, geometry: DistanceParams, scales: Scales) -> None:
        """Use this distance from now on."""

    def settle(self) -> None:
        """Take in the samples so far. Called at fixed sample counts."""

    def search(self, probes: SearchBatch, count: int) -> None:
        """Fill in the neighbors of the first `count` probes."""

    def audit(self, probes: SearchBatch, probe: int) -> None:
        """Check a probe that was just searched. Called at fixed query counts."""

    def note_forgotten(self, keys: Array) -> None:
        """Keep these samples' values out of every later `state`."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def threads() -> int:
    return THREADS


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
def is_visible(rows: WindowColumns, plan: Array, seq: int) -> bool:
    """Whether a sample within the probe's range counts for it."""
    visible: bool = seq != plan[OWN] and (
        not plan[DEAD] or rows.stamps[np.uint64(seq - rows.base), DIED] > plan[TICK]
    )
    return visible


@inline
def distance_to(
    rows: WindowColumns, geometry: DistanceParams, probes: SearchBatch, probe: int, seq: int
) -> float:
    row, at = np.uint64(seq - rows.base), np.uint64(probe)
    point, vector = probes.scalars[at], probes.vectors[at]
    return distance(geometry, point, vector, rows.scalars[row], rows.vectors[row])


@inline
def most_promising(bounds: Vec, lanes: np.uint64, k: int) -> np.uint64:
    """At least k of these lanes, with the lowest bounds. Measuring them may rule out the rest."""
    if count_bits(lanes) <= k + 4:
        return lanes
    low, high = np.float32(0), -lowest(unless_cleared(lanes, bounds * -1, 0))
    for _ in range(6):
        middle = (low + high) / np.float32(2)
        nearer = lanes & bits(bounds <= middle)
        enough = count_bits(nearer) >= k
        lanes = nearer if enough else lanes
        low, high = (low, middle) if enough else (middle, high)
    return lanes


@inline
def insert(seqs: Array, distances: Array, seq: int, length: float) -> None:
    """Put a neighbor in its place in a list, pushing out the last. It has no branches."""
    seqs_before, lengths_before = repeat(seq, CHUNK), repeat(-1.0, CHUNK)
    for at in range(0, len(seqs), CHUNK):
        old_seqs, lengths = load(seqs, at, CHUNK), load(distances, at, CHUNK)
        left_seqs, left_lengths = shift_in(seqs_before, old_seqs), shift_in(lengths_before, lengths)
        yields = (lengths > length) | ((lengths == length) & (old_seqs < seq))
        pushed = (left_lengths > length) | ((left_lengths == length) & (left_seqs < seq))
        store(seqs, at, where(yields, where(pushed, left_seqs, seq), old_seqs))
        store(distances, at, where(yields, where(pushed, left_lengths, length), lengths))
        seqs_before, lengths_before = old_seqs, lengths
