"""The exact search: walks boxes and blocks, and measures the samples that pass the sieve.

`segments` is int64 [n, 3] of start, stop and whether it is sealed, in the order of search. Sealed
segments hold their samples in k-d order under boxes; the others hold them in order of arrival.
"""

from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry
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
from stream_knn.index.sieve import (
    RUN,
    Blocks,
    limit_for,
    prepare,
    sift_block,
    sift_boxes,
)
from stream_knn.index.window import BLOCK, Rows
from stream_knn.kernel import inline, kernel
from stream_knn.lanes import Lanes, bits, load, lowest, repeat, store, unless_cleared

MAX_SEGMENT: Final = 4 * RUN * RUN * BLOCK
# Below this share of a sealed segment, measuring a range sample by sample beats searching the tree.
_SLIVER: Final = 1 / 24

# How the blocks of a run are read.
_BOXED: Final = 0
_IN_ORDER: Final = 1
_UNSIFTED: Final = 2

_ONE: Final = np.uint64(1)
_ALL: Final = ~np.uint64(0)


class _Search(NamedTuple):
    """One probe's search of a segment's samples in [lower, upper), for one horizon's list."""

    probe: int
    horizon: int
    start: int
    lower: int
    upper: int
    mode: int
    slack: float


@inline
def _lanes_below(count: int) -> np.uint64:
    return _ALL if count >= 64 else (_ONE << np.uint64(max(count, 0))) - _ONE


@inline
def _take_next(
    bounds: Lanes, pending: np.uint64, limit: np.float32, mode: int
) -> tuple[int, np.uint64]:
    """The next pending lane, or NONE, and those that remain. Boxes go nearest first."""
    choices = pending
    if mode == _BOXED:
        pending &= bits(bounds <= limit)
        choices = pending & bits(bounds == lowest(unless_cleared(pending, bounds, np.inf)))
    if not choices:
        return NONE, choices
    lane = 63 - int(np.int64(leading_zeros(choices)))
    return lane, pending ^ _ONE << np.uint64(lane)


@inline
def _search_run(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    point: Array,
    search: _Search,
    first: int,
    count: int,
) -> None:
    """Search `count` blocks from block number `first`."""
    seqs = probes.seqs[np.uint64(search.probe), np.uint64(search.horizon)]
    distances = probes.distances[np.uint64(search.probe), np.uint64(search.horizon)]
    plan, last, power = (
        probes.plan[np.uint64(search.probe)],
        np.uint64(probes.k - 1),
        geometry.power,
    )
    limit = limit_for(distances[last], search.slack, power)
    boxes, pending = repeat(np.float32(0), RUN), _lanes_below(count)
    if search.mode == _BOXED:
        boxes = sift_boxes(blocks, 0, first - blocks.first, point, power)
    while pending:
        offset, pending = _take_next(boxes, pending, limit, search.mode)
        if offset == NONE:
            return
        block, in_order = first + offset - blocks.first, (first + offset) * BLOCK
        bounds, members = repeat(np.float32(0), BLOCK), blocks.members[np.uint64(block)]
        if search.mode != _UNSIFTED:
            bounds = sift_block(blocks, block, point, power)
        lanes = bits(bounds <= limit)
        if not lanes:
            continue
        if search.mode == _BOXED:
            places = load(members, 0, BLOCK)
            lanes &= bits(
                (places >= search.lower - search.start) & (places < search.upper - search.start)
            )
        else:
            lanes &= _lanes_below(search.upper - in_order) & ~_lanes_below(search.lower - in_order)
        while lanes:
            wave = most_promising(bounds, lanes, probes.k)
            lanes ^= wave
            while wave:
                lane = trailing_zeros(wave)
                wave ^= _ONE << lane
                seq = (
                    search.start + members[lane]
                    if search.mode == _BOXED
                    else in_order + int(np.int64(lane))
                )
                if distances[last] == 0 and seq < seqs[last]:  # no older copy can displace a newer
                    continue
                length = distance_to(rows, geometry, probes, search.probe, seq)
                if length <= distances[last] and is_visible(rows, plan, seq):
                    insert(seqs, distances, seq, length)
            limit = limit_for(distances[last], search.slack, power)
            lanes &= bits(bounds <= limit)


@inline
def _search_segment(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    point: Array,
    search: _Search,
    stop: int,
) -> None:
    first, end = search.start // BLOCK, stop // BLOCK
    if search.mode != _BOXED:
        first, end = search.lower // BLOCK, (search.upper + BLOCK - 1) // BLOCK
    distances = probes.distances[np.uint64(search.probe), np.uint64(search.horizon)]
    runs = (end - first + RUN - 1) // RUN
    for group in range((runs - 1) // RUN * RUN, -1, -RUN):
        boxes, pending = repeat(np.float32(0), RUN), _lanes_below(min(RUN, runs - group))
        if search.mode == _BOXED and runs > 1:
            boxes = sift_boxes(blocks, 1, first - blocks.first + group, point, geometry.power)
        while pending:
            limit = limit_for(distances[probes.k - 1], search.slack, geometry.power)
            run, pending = _take_next(boxes, pending, limit, search.mode)
            if run != NONE:
                block = first + (group + run) * RUN
                _search_run(
                    rows, geometry, blocks, probes, point, search, block, min(RUN, end - block)
                )


@kernel
def scan(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    segments: Array,
    probes: Probes,
    ranges: Array,
    begin: int,
    end: int,
    afresh: bool,
    point: Array,
) -> None:
    """Search `ranges[probe, :2]` for each probe from `begin` to `end`.

    A search made `afresh` starts each horizon from the list of the one before, and looks only at
    the samples that the longer horizon adds. Otherwise the range, which must not have been
    searched yet, is added to the lists as they stand. `point` is scratch: float32 [scalars].
    """
    seqs, distances = probes.seqs, probes.distances
    for probe in range(begin, end):
        slack = prepare(blocks, probes.scalars[probe], point)
        upper = ranges[probe, UNTIL]
        for horizon in range(len(probes.horizons)):
            lower = max(ranges[probe, FROM], probes.plan[probe, UNTIL] - probes.horizons[horizon])
            for at in range(0, seqs.shape[2] * afresh, CHUNK):
                if horizon:
                    store(seqs[probe, horizon], at, load(seqs[probe, horizon - 1], at, CHUNK))
                    store(
                        distances[probe, horizon],
                        at,
                        load(distances[probe, horizon - 1], at, CHUNK),
                    )
                else:
                    store(seqs[probe, horizon], at, repeat(np.int64(NONE), CHUNK))
                    store(distances[probe, horizon], at, repeat(np.inf, CHUNK))
            for at in range(len(segments)):
                start, stop, sealed = segments[at, 0], segments[at, 1], segments[at, 2]
                low, high = max(start, lower), min(stop, upper)
                if low < high:
                    mode = _IN_ORDER if len(point) else _UNSIFTED
                    if sealed:
                        mode = _UNSIFTED if high - low < _SLIVER * (stop - start) else _BOXED
                    search = _Search(probe, horizon, start, low, high, mode, slack)
                    _search_segment(rows, geometry, blocks, probes, point, search, stop)
            if afresh:
                upper = min(upper, lower)
