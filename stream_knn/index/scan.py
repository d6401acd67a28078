"""The exact search: walks boxes and blocks, and measures the samples that pass the sieve.

`segments` is int64 [n, 3] of start, stop and whether it is sealed, in the order of search. Sealed
segments hold their samples in k-d order under boxes; the others hold them in order of arrival.
"""

from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry
from stream_knn.index.probes import (
    FROM,
    NONE,
    UNTIL,
    Probes,
    distance_to,
    insert,
    is_nearer,
    is_visible,
)
from stream_knn.index.sieve import (
    RUN,
    Blocks,
    limit_for,
    new_lanes,
    passing,
    prepare,
    sift_block,
    sift_boxes,
)
from stream_knn.index.window import BLOCK, Rows
from stream_knn.kernel import inline, inner, kernel

MAX_SEGMENT: Final = 4 * RUN * RUN * BLOCK
# Below this share of a sealed segment, measuring a range sample by sample beats searching the tree.
_SLIVER: Final = 1 / 24

# How the blocks of a run are read.
_BOXED: Final = 0
_IN_ORDER: Final = 1
_UNSIFTED: Final = 2


class _Search(NamedTuple):
    """One probe's search of the range [lower, upper), for one horizon's list."""

    probe: int
    horizon: int
    lower: int
    upper: int
    slack: float


@inline
def _take_nearest(bounds: Array, pending: np.uint64, limit: np.float32) -> tuple[int, np.uint64]:
    """The pending lane with the lowest bound within the limit, or NONE; and those that remain."""
    pending &= passing(bounds, RUN, limit)
    nearest, lowest, rest = NONE, np.float32(np.inf), pending
    while rest:
        lane = int(np.int64(trailing_zeros(rest)))
        rest &= rest - np.uint64(1)
        if bounds[lane] <= lowest:
            nearest, lowest = lane, bounds[lane]
    return nearest, pending & ~(np.uint64(1) << np.uint64(max(nearest, 0)))


@inline
def _first_lanes(count: int) -> np.uint64:
    return (np.uint64(1) << np.uint64(count)) - np.uint64(1)


@inner
def _search_run(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    point: Array,
    search: _Search,
    start: int,
    first: int,
    count: int,
    mode: int,
) -> None:
    """Search `count` blocks from block number `first`, of the segment that begins at `start`."""
    seqs = probes.seqs[search.probe, search.horizon]
    distances = probes.distances[search.probe, search.horizon]
    plan, last, power = probes.plan[search.probe], len(seqs) - 1, geometry.power
    limit = limit_for(distances[last], search.slack, power)
    box_bounds, bounds = new_lanes(), new_lanes()
    pending = np.uint64(0)
    if mode == _BOXED:
        sift_boxes(blocks, 0, first - blocks.first, point, power, box_bounds)
        pending = _first_lanes(count)
    for step in range(count):
        offset = count - 1 - step
        if mode == _BOXED:
            offset, pending = _take_nearest(box_bounds, pending, limit)
            if offset == NONE:
                break
        block = first + offset - blocks.first
        lanes = ~np.uint64(0)
        if mode != _UNSIFTED:
            sift_block(blocks, block, point, power, bounds)
            lanes = passing(bounds, BLOCK, limit)
        while lanes:
            lane = np.int64(trailing_zeros(lanes))
            lanes &= lanes - np.uint64(1)
            seq = int((first + offset) * BLOCK + lane)
            if mode == _BOXED:
                seq = start + blocks.members[block, lane]
            if not search.lower <= seq < search.upper or (
                mode != _UNSIFTED and bounds[lane] > limit
            ):
                continue
            if not is_nearer(0.0, seq, distances[last], seqs[last]):
                continue
            length = distance_to(rows, geometry, probes, search.probe, seq)
            if is_nearer(length, seq, distances[last], seqs[last]) and is_visible(rows, plan, seq):
                insert(seqs, distances, seq, length)
                limit = limit_for(distances[last], search.slack, power)


@inline
def _search_segment(
    rows: Rows,
    geometry: Geometry,
    blocks: Blocks,
    probes: Probes,
    point: Array,
    search: _Search,
    segment: Array,
) -> None:
    start, stop, sealed = segment[0], segment[1], segment[2]
    lower, upper = max(start, search.lower), min(stop, search.upper)
    if lower >= upper:
        return
    search = _Search(search.probe, search.horizon, lower, upper, search.slack)
    if not sealed or upper - lower < _SLIVER * (stop - start):
        mode = _UNSIFTED if sealed or len(point) == 0 else _IN_ORDER
        for end in range((upper + BLOCK - 1) // BLOCK, lower // BLOCK, -RUN):
            count = min(RUN, end - lower // BLOCK)
            _search_run(
                rows, geometry, blocks, probes, point, search, start, end - count, count, mode
            )
        return
    distances, bounds = probes.distances[search.probe, search.horizon], new_lanes()
    first, end = start // BLOCK, stop // BLOCK
    runs = (end - first + RUN - 1) // RUN
    for group in range(0, runs, RUN):
        sift_boxes(blocks, 1, first - blocks.first + group, point, geometry.power, bounds)
        pending = _first_lanes(min(RUN, runs - group))
        while pending:
            limit = limit_for(distances[-1], search.slack, geometry.power)
            run, pending = _take_nearest(bounds, pending, limit)
            if run != NONE:
                block = first + (group + run) * RUN
                count = min(RUN, end - block)
                _search_run(
                    rows, geometry, blocks, probes, point, search, start, block, count, _BOXED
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
            if afresh:
                for place in range(seqs.shape[2]):
                    seqs[probe, horizon, place] = (
                        seqs[probe, horizon - 1, place] if horizon else NONE
                    )
                    distances[probe, horizon, place] = (
                        distances[probe, horizon - 1, place] if horizon else np.inf
                    )
            search = _Search(probe, horizon, lower, upper, slack)
            for at in range(len(segments)):
                _search_segment(rows, geometry, blocks, probes, point, search, segments[at])
            if afresh:
                upper = min(upper, lower)
