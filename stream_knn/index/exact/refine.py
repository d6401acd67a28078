"""The samples that have passed the sieve: ranks them by their bounds, and measures them."""

from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams, leading_square
from stream_knn.index.exact.blocks import BLOCK
from stream_knn.index.search_batch import (
    CHUNK,
    SearchBatch,
    distance_to,
    insert,
    is_visible,
)
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.simd import (
    Vec,
    bits,
    greater,
    lane_of,
    lesser,
    load,
    prefetch,
    repeat,
    scratch,
    shift_in,
    store,
)
from stream_knn.window import WindowColumns

MAX_CANDIDATES: Final = 256  # beyond k; then they are measured

# Distances are computed in a row before any is listed, so that the CPU can overlap them.
_MEASURED_TOGETHER: Final = 16
_ONE: Final = np.uint64(1)


class SearchScratch(NamedTuple):
    """Scratch space."""

    runs: Array
    """int32: each run's bound, with its number in place of the last few bits."""
    sifted: Array
    """float32 [RUN]"""
    best: Array
    """float32: the lowest bounds so far, ascending."""
    seqs: Array
    """int64: the candidates."""
    bounds: Array
    displaced: Array


class Search(NamedTuple):
    """One probe's search of the samples in [lower, upper), for one horizon's list."""

    probe: int
    horizon: int
    lower: int
    upper: int
    stretch: float
    """Infinite to go by true distances alone."""
    again: bool


@helper
def refine(
    rows: WindowColumns,
    geometry: DistanceParams,
    probes: SearchBatch,
    search: Search,
    candidates: Array,
) -> None:
    """Add the candidates to the list."""
    seqs = probes.seqs[np.uint64(search.probe), np.uint64(search.horizon)]
    distances = probes.distances[np.uint64(search.probe), np.uint64(search.horizon)]
    last = np.uint64(probes.k - 1)
    has_vector = geometry.spans.shape[1] > 0 and geometry.power == 2
    vector = probes.vectors[np.uint64(search.probe)]
    lengths = scratch(np.float64, _MEASURED_TOGETHER)
    for first in range(0, len(candidates), _MEASURED_TOGETHER):
        some, worst = candidates[first : first + _MEASURED_TOGETHER], distances[last]
        for place, seq in enumerate(some):
            lengths[place] = np.nan
            if has_vector:
                other = rows.vectors[np.uint64(seq - rows.base)]
                if leading_square(geometry, vector, other) > 1.001 * worst * worst:
                    continue
            if worst > 0 or seq > seqs[last]:  # no older copy can displace a newer
                lengths[place] = distance_to(rows, geometry, probes, search.probe, seq)
        for place, seq in enumerate(some):
            if lengths[place] <= distances[last]:
                is_listed = False
                for at in range(0, len(seqs) * search.again, CHUNK):
                    is_listed |= bits(load(seqs, at, CHUNK) == seq) != 0
                if not is_listed:
                    insert(seqs, distances, seq, lengths[place])


@inline
def keep_within(rows: WindowColumns, work: SearchScratch, count: int, limit: np.float32) -> int:
    kept = np.uint64(0)
    for at in range(count):
        bound = work.bounds[at]
        work.seqs[kept], work.bounds[kept] = work.seqs[at], bound
        kept += np.uint64(bound <= limit)
    width = rows.scalars.shape[1]
    for at in range(kept):
        prefetch(rows.scalars, (work.seqs[at] - rows.base) * width)
        prefetch(rows.scalars, (work.seqs[at] - rows.base + 1) * width - 1)
    return int(np.int64(kept))


@inline
def _rank(best: Vec, bound: np.float32) -> Vec:
    """Put a bound in its place among ascending ones, pushing out the last."""
    return lesser(greater(shift_in(repeat(np.float32(0), BLOCK), best), bound), best)


@inline
def take(
    rows: WindowColumns,
    plan: Array,
    work: SearchScratch,
    lower: int,
    members: Array,
    bounds: Array,
    lanes: np.uint64,
    count: int,
) -> int:
    """Make these samples of a block candidates. Returns the new count."""
    best, before = load(work.best, 0, BLOCK), count
    while lanes:
        lane = trailing_zeros(lanes)
        lanes &= lanes - _ONE
        seq = lower + int(np.int32(members[lane] - lower))
        if is_visible(rows, plan, seq):
            at, bound = np.uint64(count), bounds[lane]
            work.seqs[at], work.bounds[at] = seq, bound
            work.displaced[at] = max(bound, lane_of(best, BLOCK - 1))
            best = _rank(best, bound)
            count += 1
    store(work.best, 0, best)
    for start in range(BLOCK, len(work.best), BLOCK):
        best = load(work.best, start, BLOCK)
        for each in range(before, count):
            bound = work.displaced[each]
            work.displaced[each] = max(bound, lane_of(best, BLOCK - 1))
            best = _rank(best, bound)
        store(work.best, start, best)
    return count
