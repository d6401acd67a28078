"""The exact search of a batch of probes, horizon by horizon.

A walk guesses its limit. Should the kth true distance turn out to lie beyond the guess, the walk is
made again with true distances alone as its limit, so the result is always exact.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.index.exact.blocks import BLOCK, RUN, Blocks, write
from stream_knn.index.exact.kd_search import kd_search
from stream_knn.index.exact.lower_bounds import limit_for, prepare
from stream_knn.index.exact.refine import MAX_CANDIDATES, Search, SearchScratch, refine
from stream_knn.index.search_batch import (
    CHUNK,
    FROM,
    NONE,
    UNTIL,
    SearchBatch,
    is_visible,
)
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.simd import (
    load,
    repeat,
    scratch,
    store,
)
from stream_knn.window import WindowColumns

# The stretch grows to what a failed search would have needed, and fades between failures.
MIN_STRETCH: Final = 1.004
_MAX_STRETCH: Final = 4.0
_MARGIN: Final = 1.02
_MAX_GROWTH: Final = 1.25
_FADING: Final = 0.995

_SIFTS_PER_MEASURE: Final = 20  # samples sifted in the time that one is measured
_SIFTS_PER_NEIGHBOR: Final = 200  # in a typical search of a sealed segment


@inline
def _is_sliver(segment: Array, lower: int, upper: int, reach: int, k: int) -> bool:
    """Whether it is cheaper to measure a range's part in a segment than to search the segment.

    `reach` is how many samples compete for the k places.
    """
    part = min(segment[1], upper) - max(segment[0], lower)
    sifts = (segment[1] - segment[0]) * min(reach, _SIFTS_PER_NEIGHBOR * k)
    is_sliver: bool = part > 0 and part * _SIFTS_PER_MEASURE * reach < sifts
    return is_sliver


@inline
def _measure_slivers(
    rows: WindowColumns,
    geometry: DistanceParams,
    blocks: Blocks,
    probes: SearchBatch,
    work: SearchScratch,
    search: Search,
) -> tuple[int, int]:
    """Measure the ends of the range that are not worth a search. Returns what is left of it."""
    lower, upper, plan = search.lower, search.upper, probes.plan[np.uint64(search.probe)]
    while lower < upper:
        oldest = blocks.segments[(lower - blocks.first) // RUN]
        newest = blocks.segments[(upper - 1 - blocks.first) // RUN]
        start, stop, reach = lower, upper, plan[UNTIL] - search.lower
        if upper - lower <= probes.k or not rows.scalars.shape[1]:
            upper = lower
        elif _is_sliver(newest, lower, upper, reach, probes.k):
            start = upper = max(newest[0], lower)
        elif _is_sliver(oldest, lower, upper, reach, probes.k):
            stop = lower = min(oldest[1], upper)
        else:
            break
        for top in range(stop, start, -MAX_CANDIDATES):
            count = 0
            bottom = max(top - MAX_CANDIDATES, start)
            for at in range(top - bottom):
                # The newest first settles ties soonest, but long vectors stream in faster upward.
                work.seqs[count] = seq = bottom + at if geometry.spans.shape[1] else top - 1 - at
                count += is_visible(rows, plan, seq)
            refine(rows, geometry, probes, search, work.seqs[:count])
    return lower, upper


@inline
def _begin_list(probes: SearchBatch, probe: int, horizon: int) -> None:
    seqs, distances = probes.seqs[np.uint64(probe)], probes.distances[np.uint64(probe)]
    for at in range(0, seqs.shape[1], CHUNK):
        if horizon:
            store(seqs[horizon], at, load(seqs[horizon - 1], at, CHUNK))
            store(distances[horizon], at, load(distances[horizon - 1], at, CHUNK))
        else:
            store(seqs[horizon], at, repeat(np.int64(NONE), CHUNK))
            store(distances[horizon], at, repeat(np.inf, CHUNK))


@kernel
def scan(
    rows: WindowColumns,
    geometry: DistanceParams,
    blocks: Blocks,
    probes: SearchBatch,
    ranges: Array,
    first_horizon: int,
    end_horizon: int,
    afresh: bool,
    begin: int,
    end: int,
    filled: int,
    hi: int,
    stretch: float,
) -> float:
    """Append the samples from `filled` to `hi`, then search `ranges[probe, :2]` for each probe.

    A search made `afresh` starts each horizon from the list of the one before, and looks only at
    the samples that the longer horizon adds. Otherwise the range, which must not have been
    searched yet, is added to the lists as they stand. Returns the stretch to go on with.
    """
    write(rows, blocks, filled, hi, scratch(np.int32, 0))
    columns, room = rows.scalars.shape[1], probes.k + MAX_CANDIDATES + BLOCK
    order, figures = scratch(np.uint32, columns), scratch(np.float32, 4 * columns)
    work = SearchScratch(
        scratch(np.int32, len(blocks.covers) * BLOCK),
        scratch(np.float32, RUN),
        scratch(np.float32, -(-probes.k // BLOCK) * BLOCK),
        scratch(np.int64, room),
        scratch(np.float32, room),
        scratch(np.float32, room),
    )
    for probe in range(begin, end):
        point = prepare(blocks.rules, geometry, probes.scalars[probe], order, figures)
        newest = ranges[probe, UNTIL]
        for horizon in range(first_horizon, end_horizon):
            oldest = max(ranges[probe, FROM], probes.plan[probe, UNTIL] - probes.horizons[horizon])
            if afresh:
                _begin_list(probes, probe, horizon)
            search = Search(probe, horizon, oldest, newest, np.inf, False)
            lower, upper = _measure_slivers(rows, geometry, blocks, probes, work, search)
            # The sieve knows nothing of long vectors, so its bounds are then far from the truth.
            hope, again = np.inf if geometry.spans.shape[1] else stretch, False
            while lower < upper:
                search = Search(probe, horizon, lower, upper, hope, again)
                limit = kd_search(rows, geometry, blocks, probes, point, work, search)
                needed = limit_for(
                    probes.distances[probe, horizon, probes.k - 1], point.slack, point.power
                )
                if hope == np.inf or needed <= limit:
                    stretch = MIN_STRETCH + (stretch - MIN_STRETCH) * _FADING
                    break
                stretch = min(
                    _MAX_STRETCH, stretch * min(_MARGIN * float(needed / limit), _MAX_GROWTH)
                )
                hope, again = np.inf, True
            if afresh:
                newest = min(newest, oldest)
    return stretch
