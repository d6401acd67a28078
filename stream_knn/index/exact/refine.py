"""The samples that no lower bound has ruled out: ranks them by it, and measures them exactly."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams, leading_square
from stream_knn.index.exact.blocks import BLOCK
from stream_knn.index.search_batch import SearchBatch, SearchRequest, distance_to, is_visible
from stream_knn.index.topk import LIST_LANES, insert_neighbor
from stream_knn.jit.compile import helper, inline, spliced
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
    trailing_zeros,
)
from stream_knn.window import WindowColumns

MAX_CANDIDATES: Final = 256  # beyond k; then they are measured

# Distances are computed in a row before any is listed, so that the CPU can overlap them.
_MEASURED_TOGETHER: Final = 16
_ROUNDING: Final = 1.001  # allows for sums in float32
_ONE: Final = np.uint64(1)


class SearchScratch(NamedTuple):
    runs: Array
    """int32: each run's bound, with its number in place of the last few bits."""
    run_bounds: Array
    """float32 [RUN]: the bound of each sample of the run being read."""
    best: Array
    """float32: the lowest bounds so far, ascending."""
    seqs: Array
    """int64: the candidates."""
    bounds: Array
    """float32: their bounds."""
    displaced: Array
    """float32: for each, the bound that it pushed out of the first BLOCK of `best`."""


class Sweep(NamedTuple):
    """One pass over the samples in [lower, upper), for one horizon of one search."""

    search: int
    horizon: int
    lower: int
    upper: int
    stretch: float
    """The guess at how far true distances exceed their bounds. Infinite to guess nothing."""
    again: bool
    """Whether some of the samples may be in the list already."""


@helper
def refine(
    samples: WindowColumns,
    metric: DistanceParams,
    searches: SearchBatch,
    sweep: Sweep,
    candidates: Array,
) -> None:
    """Add the candidates to the list."""
    seqs = searches.seqs[np.uint64(sweep.search), np.uint64(sweep.horizon)]
    distances = searches.distances[np.uint64(sweep.search), np.uint64(sweep.horizon)]
    last = np.uint64(searches.k - 1)
    has_vector = len(metric.long_vectors) > 0 and metric.power == 2
    vector = searches.vectors[np.uint64(sweep.search)]
    lengths = scratch(np.float64, _MEASURED_TOGETHER)
    for first in range(0, len(candidates), _MEASURED_TOGETHER):
        some, worst = candidates[first : first + _MEASURED_TOGETHER], distances[last]
        for place, seq in enumerate(some):
            lengths[place] = np.nan
            if has_vector:
                other = samples.vectors[np.uint64(seq - samples.base)]
                if (
                    leading_square(metric.long_vectors[0], vector, other)
                    > _ROUNDING * worst * worst
                ):
                    continue
            if worst > 0 or seq > seqs[last]:  # no older copy can displace a newer
                lengths[place] = distance_to(samples, metric, searches, sweep.search, seq)
        for place, seq in enumerate(some):
            if lengths[place] <= distances[last]:
                is_listed = False
                for at in range(0, len(seqs) * sweep.again, LIST_LANES):
                    is_listed |= bits(load(seqs, at, LIST_LANES) == seq) != 0
                if not is_listed:
                    insert_neighbor(seqs, distances, seq, lengths[place])


@inline
def keep_within(samples: WindowColumns, work: SearchScratch, count: int, limit: np.float32) -> int:
    kept = np.uint64(0)
    for at in range(count):
        bound = work.bounds[at]
        work.seqs[kept], work.bounds[kept] = work.seqs[at], bound
        kept += np.uint64(bound <= limit)
    width = samples.scalars.shape[1]
    for at in range(kept):
        prefetch(samples.scalars, (work.seqs[at] - samples.base) * width)
        prefetch(samples.scalars, (work.seqs[at] - samples.base + 1) * width - 1)
    return int(np.int64(kept))


@inline
def _rank(best: Vec, bound: np.float32) -> Vec:
    """Put a bound in its place among ascending ones, pushing out the last."""
    return lesser(greater(shift_in(repeat(np.float32(0), BLOCK), best), bound), best)


@spliced
def add_candidates(
    samples: WindowColumns,
    request: SearchRequest,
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
        if is_visible(samples, request, seq):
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
