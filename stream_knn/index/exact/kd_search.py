"""One search of the blocks: runs nearest first, and in each the blocks that may hold a neighbor.

Measuring is dear, and the lower bounds are mostly close to the truth. So a sweep keeps the k
lowest bounds, takes the kth, a little stretched, as its limit, and at the end measures only the
samples still within it.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.index.exact.blocks import BLOCK, RUN, Blocks
from stream_knn.index.exact.lower_bounds import (
    Point,
    block_lower_bounds,
    box_lower_bounds,
    limit_for,
)
from stream_knn.index.exact.refine import (
    MAX_CANDIDATES,
    SearchScratch,
    Sweep,
    add_candidates,
    keep_within,
    refine,
)
from stream_knn.index.search_batch import SearchBatch
from stream_knn.index.topk import most_promising
from stream_knn.jit.compile import inline, spliced
from stream_knn.jit.simd import (
    as_int32,
    bits,
    count_from,
    lesser,
    load,
    lowest,
    prefetch,
    repeat,
    store,
    trailing_zeros,
    unless_cleared,
    where,
)
from stream_knn.window import WindowColumns

_CUSHION: Final = 40.0  # times the slack: covers the rounding of bounds near zero
_ONE: Final = np.uint64(1)
_NO_RUN: Final = 2**31 - 1


@inline
def _lanes_below(count: int) -> np.uint64:
    return (_ONE << np.uint64(min(max(count, 0), BLOCK))) - _ONE


@spliced
def _list_runs(blocks: Blocks, point: Point, runs: Array, first: int, end: int, mask: int) -> None:
    """Key the runs from `first` to `end` so that the nearest, then the newest, is the lowest."""
    for start in range(first // BLOCK * BLOCK, end, BLOCK):
        covers = blocks.covers[np.uint64(start // BLOCK)]
        bounds = box_lower_bounds(covers, point, covers)
        keys = (as_int32(bounds) | mask) - count_from(start, BLOCK)
        wanted = _lanes_below(end - start) & ~_lanes_below(first - start)
        store(runs, start, unless_cleared(wanted, keys, _NO_RUN))


@inline
def _next_run(runs: Array, first: int, end: int, after: int) -> int:
    least = repeat(np.int32(_NO_RUN), BLOCK)
    for start in range(first // BLOCK * BLOCK, end, BLOCK):
        keys = load(runs, start, BLOCK)
        least = lesser(where(keys > after, keys, _NO_RUN), least)
    return int(np.int64(lowest(least)))


@spliced
def kd_search(
    samples: WindowColumns,
    metric: DistanceParams,
    blocks: Blocks,
    searches: SearchBatch,
    point: Point,
    work: SearchScratch,
    sweep: Sweep,
) -> np.float32:
    """Search, and return the limit: no sample with a bound within it was passed over."""
    distances = searches.distances[np.uint64(sweep.search), np.uint64(sweep.horizon)]
    request, last = searches.requests[np.uint64(sweep.search)], np.uint64(searches.k - 1)
    lower, upper, slack, power = sweep.lower, sweep.upper, point.slack, point.power
    limit = limit_for(distances[last], slack, power)
    stretch, cushion = np.float32(sweep.stretch), limit_for(_CUSHION * slack, 0.0, power)
    for at in range(0, len(work.best), BLOCK):
        store(work.best, at, repeat(np.float32(np.inf), BLOCK))
    for at in range(searches.k if distances[0] < np.inf else 0):
        work.best[at] = limit_for(distances[at], 0.0, power)
    first, end = (lower - blocks.first) // RUN, (upper - 1 - blocks.first) // RUN + 1
    if blocks.segments[first].stop:
        first = (blocks.segments[first].start - blocks.first) // RUN
    end = max(end, (blocks.segments[end - 1].stop - blocks.first) // RUN)
    mask = BLOCK - 1
    while mask < end:
        mask += mask + 1
    _list_runs(blocks, point, work.runs, first, end, mask)
    upcoming, count, is_first = _next_run(work.runs, first, end, -1), 0, True
    while upcoming != _NO_RUN and np.int32(upcoming & ~mask).view(np.float32) <= limit:
        run = np.uint64(mask - (upcoming & mask))
        upcoming = _next_run(work.runs, first, end, upcoming)
        ahead = run if upcoming == _NO_RUN else np.uint64(mask - (upcoming & mask))
        boxes = box_lower_bounds(blocks.boxes[run], point, blocks.boxes[ahead])
        pending = bits(boxes <= limit)
        if not blocks.segments[run].stop:
            start = blocks.first + int(np.int64(run)) * RUN
            pending &= _lanes_below((upper - start + BLOCK - 1) // BLOCK)
            pending &= ~_lanes_below((lower - start) // BLOCK)
        while pending:
            wave = most_promising(boxes, pending, 1) if is_first else pending
            pending, hits, is_first = pending ^ wave, np.uint64(0), False
            while wave:
                lane = trailing_zeros(wave)
                wave &= wave - _ONE
                block = run * np.uint64(BLOCK) + lane
                after = run * np.uint64(BLOCK) + trailing_zeros(wave) if wave else block
                prefetch(blocks.members[block], 0)
                prefetch(blocks.members[block], BLOCK // 2)
                bounds = block_lower_bounds(
                    blocks.values[block], point, blocks.values[after], limit
                )
                store(work.run_bounds, lane * np.uint64(BLOCK), bounds)
                hits |= np.uint64(bits(bounds <= limit) != 0) << lane
            while hits:
                lane = trailing_zeros(hits)
                hits &= hits - _ONE
                members = blocks.members[run * np.uint64(BLOCK) + lane]
                block_bounds, places = (
                    work.run_bounds[lane * np.uint64(BLOCK) :],
                    load(members, 0, BLOCK) - lower,
                )
                lanes = bits(
                    (load(block_bounds, 0, BLOCK) <= limit)
                    & (places >= 0)
                    & (places < upper - lower)
                )
                count = add_candidates(
                    samples, request, work, lower, members, block_bounds, lanes, count
                )
                hoped = work.best[last] * stretch + cushion
                limit = hoped if hoped < limit else limit
                if count > (0 if stretch == np.inf else searches.k + MAX_CANDIDATES):
                    count = keep_within(samples, work, count, limit)
                    if stretch == np.inf or count > searches.k + MAX_CANDIDATES // 2:
                        refine(samples, metric, searches, sweep, work.seqs[:count])
                        count, limit = 0, min(limit, limit_for(distances[last], slack, power))
            pending &= bits(boxes <= limit)
    refine(samples, metric, searches, sweep, work.seqs[: keep_within(samples, work, count, limit)])
    return limit
