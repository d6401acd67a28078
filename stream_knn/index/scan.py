"""The exact search: walks runs and blocks, nearest first, and measures what passes the sieve.

Measuring is dear, and the sieve's bounds are mostly close to the truth. So a search keeps the k
lowest bounds, takes the kth, a little stretched, as its limit, and measures only the samples still
within it at the end. Should the kth true distance turn out to lie beyond that limit, the search is
made again with true distances alone as its limit.
"""

from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry, leading_square
from stream_knn.index.blocks import BLOCK, RUN, Blocks, write
from stream_knn.index.probes import (
    CHUNK,
    FROM,
    NONE,
    UNTIL,
    Probes,
    distance_to,
    insert,
    is_visible,
    most_promising,
)
from stream_knn.index.sieve import Point, limit_for, prepare, sift_block, sift_boxes
from stream_knn.index.window import Rows
from stream_knn.kernel import inline, inner, kernel
from stream_knn.lanes import (
    Lanes,
    as_int32,
    bits,
    count_from,
    greater,
    lane_of,
    lesser,
    load,
    lowest,
    prefetch,
    repeat,
    scratch,
    shift_in,
    store,
    unless_cleared,
    where,
)

# The stretch grows to what a failed search would have needed, and fades between failures.
MIN_STRETCH: Final = 1.004
_MAX_STRETCH: Final = 4.0
_FADING: Final = 0.995
_CUSHION: Final = 40.0  # times the slack: covers the rounding of bounds near zero

_MAX_CANDIDATES: Final = 256  # beyond k; then they are measured
_SIFTS_PER_MEASURE: Final = 20  # samples sifted in the time that one is measured
_SIFTS_PER_NEIGHBOR: Final = 200  # in a typical search of a sealed segment

_ONE: Final = np.uint64(1)
_NO_RUN: Final = 2**31 - 1


class _Work(NamedTuple):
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


class _Search(NamedTuple):
    """One probe's search of the samples in [lower, upper), for one horizon's list."""

    probe: int
    horizon: int
    lower: int
    upper: int
    stretch: float
    """Infinite to go by true distances alone."""
    again: bool


@inline
def _lanes_below(count: int) -> np.uint64:
    return (_ONE << np.uint64(min(max(count, 0), BLOCK))) - _ONE


@inner
def _measure(
    rows: Rows, geometry: Geometry, probes: Probes, search: _Search, candidates: Array
) -> None:
    """Add the candidates to the list."""
    seqs = probes.seqs[np.uint64(search.probe), np.uint64(search.horizon)]
    distances = probes.distances[np.uint64(search.probe), np.uint64(search.horizon)]
    last = np.uint64(probes.k - 1)
    has_vector = geometry.spans.shape[1] > 0 and geometry.power == 2
    vector = probes.vectors[np.uint64(search.probe)]
    for seq in candidates:
        if has_vector:
            other = rows.vectors[np.uint64(seq - rows.base)]
            if leading_square(geometry, vector, other) > 1.001 * distances[last] * distances[last]:
                continue
        if distances[last] == 0 and seq < seqs[last]:  # no older copy can displace a newer
            continue
        length = distance_to(rows, geometry, probes, search.probe, seq)
        if length <= distances[last]:
            is_listed = False
            for at in range(0, len(seqs) * search.again, CHUNK):
                is_listed |= bits(load(seqs, at, CHUNK) == seq) != 0
            if not is_listed:
                insert(seqs, distances, seq, length)


@inline
def _keep_within(rows: Rows, work: _Work, count: int, limit: np.float32) -> int:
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
def _rank(best: Lanes, bound: np.float32) -> Lanes:
    """Put a bound in its place among ascending ones, pushing out the last."""
    return lesser(greater(shift_in(repeat(np.float32(0), BLOCK), best), bound), best)


@inline
def _take(
    rows: Rows,
    plan: Array,
    work: _Work,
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
        seq = lower + np.int32(members[lane] - lower)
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


@inline
def _list_runs(blocks: Blocks, point: Point, runs: Array, first: int, end: int, mask: int) -> None:
    """Key the runs from `first` to `end` so that the nearest, then the newest, is the lowest."""
    for start in range(first // BLOCK * BLOCK, end, BLOCK):
        covers = blocks.covers[np.uint64(start // BLOCK)]
        bounds = sift_boxes(covers, point, covers)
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


@inline
def _walk(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    point: Point,
    work: _Work,
    search: _Search,
) -> np.float32:
    """Search, and return the limit: no sample with a bound within it was passed over."""
    distances = probes.distances[np.uint64(search.probe), np.uint64(search.horizon)]
    plan, last = probes.plan[np.uint64(search.probe)], np.uint64(probes.k - 1)
    lower, upper, slack, power = search.lower, search.upper, point.slack, point.power
    limit = limit_for(distances[last], slack, power)
    stretch, cushion = np.float32(search.stretch), limit_for(_CUSHION * slack, 0.0, power)
    for at in range(0, len(work.best), BLOCK):
        store(work.best, at, repeat(np.float32(np.inf), BLOCK))
    for at in range(probes.k if distances[0] < np.inf else 0):
        work.best[at] = limit_for(distances[at], 0.0, power)
    first, end = (lower - blocks.first) // RUN, (upper - 1 - blocks.first) // RUN + 1
    if blocks.segments[first, 1]:
        first = (blocks.segments[first, 0] - blocks.first) // RUN
    end = max(end, (blocks.segments[end - 1, 1] - blocks.first) // RUN)
    mask = BLOCK - 1
    while mask < end:
        mask += mask + 1
    _list_runs(blocks, point, work.runs, first, end, mask)
    upcoming, count, is_first = _next_run(work.runs, first, end, -1), 0, True
    while upcoming != _NO_RUN and np.int32(upcoming & ~mask).view(np.float32) <= limit:
        run = np.uint64(mask - (upcoming & mask))
        upcoming = _next_run(work.runs, first, end, upcoming)
        ahead = run if upcoming == _NO_RUN else np.uint64(mask - (upcoming & mask))
        boxes = sift_boxes(blocks.boxes[run], point, blocks.boxes[ahead])
        pending = bits(boxes <= limit)
        if not blocks.segments[run, 1]:
            start = blocks.first + np.int64(run) * RUN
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
                bounds = sift_block(blocks.values[block], point, blocks.values[after])
                store(work.sifted, lane * np.uint64(BLOCK), bounds)
                hits |= np.uint64(bits(bounds <= limit) != 0) << lane
            while hits:
                lane = trailing_zeros(hits)
                hits &= hits - _ONE
                members = blocks.members[run * np.uint64(BLOCK) + lane]
                sifted, places = (
                    work.sifted[lane * np.uint64(BLOCK) :],
                    load(members, 0, BLOCK) - lower,
                )
                lanes = bits(
                    (load(sifted, 0, BLOCK) <= limit) & (places >= 0) & (places < upper - lower)
                )
                count = _take(rows, plan, work, lower, members, sifted, lanes, count)
                hoped = work.best[last] * stretch + cushion
                limit = hoped if hoped < limit else limit
                if count > (0 if stretch == np.inf else probes.k + _MAX_CANDIDATES):
                    count = _keep_within(rows, work, count, limit)
                    if stretch == np.inf or count > probes.k + _MAX_CANDIDATES // 2:
                        _measure(rows, geometry, probes, search, work.seqs[:count])
                        count, limit = 0, min(limit, limit_for(distances[last], slack, power))
            pending &= bits(boxes <= limit)
    _measure(rows, geometry, probes, search, work.seqs[: _keep_within(rows, work, count, limit)])
    return limit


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
    rows: Rows, geometry: Geometry, blocks: Blocks, probes: Probes, work: _Work, search: _Search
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
        for top in range(stop, start, -_MAX_CANDIDATES):
            count = 0
            for seq in range(top - 1, max(top - _MAX_CANDIDATES, start) - 1, -1):
                work.seqs[count] = seq
                count += is_visible(rows, plan, seq)
            _measure(rows, geometry, probes, search, work.seqs[:count])
    return lower, upper


@inline
def _begin_list(probes: Probes, probe: int, horizon: int) -> None:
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
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    ranges: Array,
    begin: int,
    end: int,
    afresh: bool,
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
    columns, room = rows.scalars.shape[1], probes.k + _MAX_CANDIDATES + BLOCK
    order, figures = scratch(np.uint32, columns), scratch(np.float32, 3 * columns)
    work = _Work(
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
        for horizon in range(len(probes.horizons)):
            oldest = max(ranges[probe, FROM], probes.plan[probe, UNTIL] - probes.horizons[horizon])
            if afresh:
                _begin_list(probes, probe, horizon)
            search = _Search(probe, horizon, oldest, newest, np.inf, False)
            lower, upper = _measure_slivers(rows, geometry, blocks, probes, work, search)
            # The sieve knows nothing of long vectors, so its bounds are then far from the truth.
            hope, again = np.inf if geometry.spans.shape[1] else stretch, False
            while lower < upper:
                search = _Search(probe, horizon, lower, upper, hope, again)
                limit = _walk(rows, geometry, blocks, probes, point, work, search)
                needed = limit_for(
                    probes.distances[probe, horizon, probes.k - 1], point.slack, point.power
                )
                if hope == np.inf or needed <= limit:
                    stretch = MIN_STRETCH + (stretch - MIN_STRETCH) * _FADING
                    break
                stretch = min(_MAX_STRETCH, stretch * min(1.02 * needed / limit, 1.25))
                hope, again = np.inf, True
            if afresh:
                newest = min(newest, oldest)
    return stretch
