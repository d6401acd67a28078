"""The exact search of a batch of searches, horizon by horizon.

A sweep guesses its limit. Should the kth true distance turn out to lie beyond the guess, the sweep
is made again with true distances alone as its limit, so the result is always exact.
"""

from typing import Final

import numpy as np

from stream_knn.features.distance import DistanceParams
from stream_knn.index.exact.blocks import BLOCK, RUN, Blocks, Segment, write_blocks
from stream_knn.index.exact.kd_search import kd_search
from stream_knn.index.exact.lower_bounds import PointColumn, limit_for, prepare_point
from stream_knn.index.exact.refine import MAX_CANDIDATES, SearchScratch, Sweep, refine
from stream_knn.index.search_batch import SearchBatch, SearchRequest, is_visible
from stream_knn.index.topk import LIST_LANES
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import Plain, inline, kernel, spliced
from stream_knn.jit.simd import load, repeat, scratch, store
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

# The stretch grows to what a failed search would have needed, and fades between failures.
_MIN_STRETCH: Final = 1.004
_MAX_STRETCH: Final = 4.0
_MARGIN: Final = 1.02
_MAX_GROWTH: Final = 1.25
_FADING: Final = 0.995

_BOUNDS_PER_DISTANCE: Final = 20  # samples bounded in the time that one is measured
_BOUNDS_PER_NEIGHBOR: Final = 200  # in a typical search of a sealed segment

_POINT_COLUMN: Final = PointColumn.dtype


class SearchTask(Struct):
    """What `search_all` is to do, and what it carries from one call to the next."""

    first: int
    end: int
    """The searches to make are those from `first` to here."""
    first_horizon: int
    end_horizon: int
    afresh: bool
    """Start each horizon from the list of the one before, and look only at the samples that it
    adds. Otherwise the range, which must not have been searched yet, is added to every list."""
    filled: int
    """The samples before this one are in the blocks."""
    hi: int
    stretch: float = _MIN_STRETCH


@inline
def _is_sliver(segment: Segment, lower: int, upper: int, reach: int, k: int) -> bool:
    """Whether it is cheaper to measure a range's part in a segment than to search the segment.

    `reach` is how many samples compete for the k places.
    """
    part = min(segment.stop, upper) - max(segment.start, lower)
    bounded = (segment.stop - segment.start) * min(reach, _BOUNDS_PER_NEIGHBOR * k)
    return part > 0 and part * _BOUNDS_PER_DISTANCE * reach < bounded


@spliced
def _measure_slivers(
    samples: WindowColumns,
    metric: DistanceParams,
    blocks: Blocks,
    searches: SearchBatch,
    work: SearchScratch,
    sweep: Sweep,
) -> tuple[int, int]:
    """Measure the ends of the range that are not worth a search. Returns what is left of it."""
    lower, upper, request = sweep.lower, sweep.upper, searches.requests[np.uint64(sweep.search)]
    while lower < upper:
        oldest = blocks.segments[(lower - blocks.first) // RUN]
        newest = blocks.segments[(upper - 1 - blocks.first) // RUN]
        start, stop, reach = lower, upper, request.stop - sweep.lower
        if upper - lower <= searches.k or not samples.scalars.shape[1]:
            upper = lower
        elif _is_sliver(newest, lower, upper, reach, searches.k):
            start = upper = max(newest.start, lower)
        elif _is_sliver(oldest, lower, upper, reach, searches.k):
            stop = lower = min(oldest.stop, upper)
        else:
            break
        for top in range(stop, start, -MAX_CANDIDATES):
            count = 0
            bottom = max(top - MAX_CANDIDATES, start)
            for at in range(top - bottom):
                # The newest first settles ties soonest, but long vectors stream in faster upward.
                work.seqs[count] = seq = bottom + at if len(metric.long_vectors) else top - 1 - at
                count += is_visible(samples, request, seq)
            refine(samples, metric, searches, sweep, work.seqs[:count])
    return lower, upper


@spliced
def _begin_list(searches: SearchBatch, search: int, horizon: int) -> None:
    seqs, distances = searches.seqs[np.uint64(search)], searches.distances[np.uint64(search)]
    for at in range(0, seqs.shape[1], LIST_LANES):
        if horizon:
            store(seqs[horizon], at, load(seqs[horizon - 1], at, LIST_LANES))
            store(distances[horizon], at, load(distances[horizon - 1], at, LIST_LANES))
        else:
            store(seqs[horizon], at, repeat(np.int64(NONE), LIST_LANES))
            store(distances[horizon], at, repeat(np.inf, LIST_LANES))


@kernel
def search_all(
    window: Plain[WindowColumns],
    params: Plain[DistanceParams],
    cache: Plain[Blocks],
    batch: Plain[SearchBatch],
    ranges: Structs[SearchRequest],
    tasks: Structs[SearchTask],
) -> None:
    """Append the newest samples to the blocks, then search each request's part of `ranges`."""
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    metric, blocks = DistanceParams(*params), Blocks(*cache)
    task = tasks[0]
    write_blocks(samples, blocks, task.filled, task.hi, scratch(np.int32, 0))
    task.filled, stretch = task.hi, task.stretch
    columns, room = scratch(_POINT_COLUMN, len(blocks.columns)), searches.k + MAX_CANDIDATES + BLOCK
    work = SearchScratch(
        scratch(np.int32, len(blocks.covers) * BLOCK),
        scratch(np.float32, RUN),
        scratch(np.float32, -(-searches.k // BLOCK) * BLOCK),
        scratch(np.int64, room),
        scratch(np.float32, room),
        scratch(np.float32, room),
    )
    for search in range(task.first, task.end):
        point = prepare_point(blocks, metric, searches.scalars[search], columns)
        newest = ranges[search].stop
        for horizon in range(task.first_horizon, task.end_horizon):
            oldest = max(
                ranges[search].start, searches.requests[search].stop - searches.horizons[horizon]
            )
            if task.afresh:
                _begin_list(searches, search, horizon)
            sweep = Sweep(search, horizon, oldest, newest, np.inf, False)
            lower, upper = _measure_slivers(samples, metric, blocks, searches, work, sweep)
            # Lower bounds leave out long vectors, so they are then far from the truth.
            guess, again = np.inf if len(metric.long_vectors) else stretch, False
            while lower < upper:
                sweep = Sweep(search, horizon, lower, upper, guess, again)
                limit = kd_search(samples, metric, blocks, searches, point, work, sweep)
                needed = limit_for(
                    searches.distances[search, horizon, searches.k - 1], point.slack, point.power
                )
                if guess == np.inf or needed <= limit:
                    stretch = _MIN_STRETCH + (stretch - _MIN_STRETCH) * _FADING
                    break
                stretch = min(
                    _MAX_STRETCH, stretch * min(_MARGIN * float(needed / limit), _MAX_GROWTH)
                )
                guess, again = np.inf, True
            if task.afresh:
                newest = min(newest, oldest)
    task.stretch = stretch
