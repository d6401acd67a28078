"""Searches cells for a batch of points.

Each point picks the cells that may hold its neighbors. Then each cell is read once, for all the
points that picked it, in integer arithmetic. No point's result depends on the others.
"""

import math
from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.batch import Array
from stream_knn.index.cell_store import (
    EARLIER,
    LAST_BLOCK,
    PIVOTS,
    RADIUS,
    SIZE,
    UNMASKED,
    USUAL,
    Store,
    measure_pivots,
    nearest_pivot,
)
from stream_knn.index.codes import (
    BLOCK,
    ERROR,
    LANES,
    READING,
    SQUARE,
    STEP,
    TILE,
    Readers,
    encode,
    measure_tile,
)
from stream_knn.index.probes import CHUNK, NONE, most_promising
from stream_knn.kernel import inline, inner, kernel
from stream_knn.lanes import (
    bits,
    count_bits,
    greater,
    lesser,
    load,
    prefetch,
    repeat,
    roots,
    scratch,
    shift_in,
    store,
    where,
)

# For each candidate that it wants, a point reads at least this many nodes over the number of
# pivots. Where there are few, the distances to them say little.
_MIN_READ: Final = 3000
_EMPTY: Final = 2**63 - 1
_NODE: Final = 2**32 - 1


class Work(NamedTuple):
    """Scratch space for a batch of points."""

    picks: Array
    """int16 [pivots, points + 1]: how many points picked each cell, then which."""
    lists: Array
    """int64 [points, wanted or more]: the bits of each candidate's square, then its node."""
    errors: Array
    limits: Array
    """For each reader of a cell, the largest square worth keeping."""
    readers: Readers

    @classmethod
    def allocate(cls, cells: Store, count: int, wanted: int) -> "Work":
        return cls(
            np.empty((cells.cells.shape[1], count + 1), np.int16),
            np.full((count, -(-wanted // CHUNK) * CHUNK), _EMPTY),
            np.zeros(count, np.float32),
            np.empty(count, np.float32),
            Readers.allocate(count, cells.pivots.shape[1]),
        )


@inline
def _enter(picks: Array, at: int) -> None:
    picks[0] += 1
    picks[np.uint16(picks[0])] = at


@kernel
def pick(cells: Store, points: Array, within: Array, reach: float, wanted: int, work: Work) -> None:
    """Enter each point among the picks of the cells that it needs.

    Those are the cells whose pivots are no further than the nearest one plus `reach` times the
    usual distance to a pivot, or that point's own if it is greater. Where all distances are much
    alike, as among embeddings, that is most cells; among clusters it is few. A cell is passed over
    if its rim is beyond `within`, allowing for an angle that closes as `reach` grows to 2.
    """
    room, count, work.picks[:, 0] = cells.extents.shape[1], int(cells.tally[PIVOTS]), 0
    tile, all_squares = scratch(np.float32, TILE * BLOCK), scratch(np.float32, TILE * room)
    for at in range(len(points)):
        if at % TILE == 0:
            measure_pivots(cells, points[at:], work.readers, tile, all_squares)
        squares = all_squares[at % TILE * room : (at % TILE + 1) * room]
        nearest, read = math.sqrt(squares[max(nearest_pivot(squares), 0)]), 0
        # A pivot near enough to matter was rounded by about the same step as the point.
        error = 2 * ERROR * work.readers.figures[at % TILE, STEP]
        bound, unit = min(within[at], 1e19), max(nearest, math.sqrt(cells.tally[USUAL]))
        furthest = min(nearest + reach * unit + 2 * error, 1e19)
        for first in range(0, count, BLOCK):
            lengths = roots(load(squares, first, BLOCK))
            radii = load(cells.extents[RADIUS], first, BLOCK) + error
            rims = (radii + min(reach, 2) * bound) * radii + bound * bound
            may_hold = load(squares, first, BLOCK) <= rims
            store(squares, first, where(may_hold & (lengths > furthest), lengths, np.inf))
            lanes = bits(may_hold & (lengths <= furthest))
            while lanes:
                cell = np.uint64(first) + trailing_zeros(lanes)
                lanes &= lanes - np.uint64(1)
                _enter(work.picks[cell], at)
                read += cells.cells[UNMASKED, cell]
        while read * count < _MIN_READ * wanted:
            other = nearest_pivot(squares)
            if other == NONE:
                break
            _enter(work.picks[other], at)
            read, squares[other] = read + cells.cells[UNMASKED, other], np.inf


@inline
def _square_of(key: int) -> np.float32:
    square: np.float32 = np.int32(key >> 32).view(np.float32)
    return square


@inline
def _limit(keys: Array, wanted: int, limit: np.float32) -> np.float32:
    last = keys[np.uint64(wanted - 1)]
    return limit if last == _EMPTY else min(limit, _square_of(last))


@inner
def _keep(
    squares: Array, members: Array, limit: np.float32, keys: Array, wanted: int
) -> np.float32:
    """Put the points of a block that are within a reader's limit into its list; tighten that."""
    some = load(squares, 0, BLOCK)
    lanes = bits(some <= limit)
    while lanes:
        wave = most_promising(some, lanes, wanted)
        lanes ^= wave
        while wave:
            lane = trailing_zeros(wave)
            wave &= wave - np.uint64(1)
            square = np.float32(max(squares[lane], np.float32(0)))
            key, before = (
                np.int64(square.view(np.int32)) << 32 | members[lane],
                repeat(np.int64(0), CHUNK),
            )
            for start in range(0, len(keys), CHUNK):
                old = load(keys, start, CHUNK)
                store(keys, start, lesser(greater(shift_in(before, old), key), old))
                before = old
        limit = _limit(keys, wanted, limit)
        lanes &= bits(some <= limit)
    return limit


@inline
def _read_cell(cells: Store, cell: int, picks: Array, work: Work, wanted: int, tile: Array) -> None:
    """Go through a cell's blocks, newest first, until only masked points are left."""
    block, left = cells.cells[LAST_BLOCK, cell], cells.cells[UNMASKED, cell]
    filled = (cells.cells[SIZE, cell] - 1) % BLOCK + 1
    while left > 0:
        members, squares = (
            cells.members[np.uint64(block)],
            load(cells.coded.figures[np.uint64(block), SQUARE], 0, BLOCK),
        )
        left -= count_bits(bits(squares == squares))
        upcoming = members[EARLIER] if left > 0 else block
        for start in range(0, BLOCK + LANES, LANES):
            prefetch(cells.members[np.uint64(upcoming)], start)
        for start in range(0, 2 * BLOCK, LANES):
            prefetch(cells.coded.figures[np.uint64(upcoming)], start)
        for first in range(0, len(picks), TILE):
            measure_tile(
                cells.coded,
                block,
                filled,
                block if first else upcoming,
                work.readers,
                first,
                len(picks),
                tile,
            )
            for place in range(np.uint64(first), np.uint64(min(first + TILE, len(picks)))):
                mine, limit = (
                    tile[(place - np.uint64(first)) * np.uint64(BLOCK) :],
                    work.limits[place],
                )
                if bits(load(mine, 0, BLOCK) <= limit):
                    work.limits[place] = _keep(
                        mine, members, limit, work.lists[np.uint16(picks[place])], wanted
                    )
        block, filled = upcoming, BLOCK


@kernel
def read(
    cells: Store, points: Array, within: Array, work: Work, nodes: Array, lengths: Array
) -> None:
    """Read the cells that were picked. `nodes` and `lengths` are as `Nodes.nearest` gives them."""
    wanted, tile = nodes.shape[1], scratch(np.float32, TILE * BLOCK)
    for cell in range(int(cells.tally[PIVOTS])):
        picks = work.picks[cell, 1 : 1 + work.picks[cell, 0]]
        if not len(picks) or not cells.cells[UNMASKED, cell]:
            continue
        newest = cells.cells[LAST_BLOCK, cell]
        used = ((cells.cells[SIZE, cell] - 1) % BLOCK // LANES + 1) * cells.coded.codes[0, 0].size
        for start in range(0, 2 * BLOCK, LANES):
            prefetch(cells.coded.figures[newest], start)
        prefetch(cells.members[newest], EARLIER)
        share = (used // LANES // len(picks) + 1) * LANES
        for place in range(len(picks)):
            for start in range(place * share, min((place + 1) * share, used), LANES):
                prefetch(cells.coded.codes[newest], start)
            at = np.uint16(picks[place])
            encode(points[at], cells.pivots[cell], work.readers, place, READING)
            error = ERROR * (work.readers.figures[place, STEP] + cells.extents[STEP, cell])
            work.errors[at] = max(work.errors[at], error)
            work.limits[place] = _limit(
                work.lists[at], wanted, np.float32((within[at] + error) ** 2)
            )
        _read_cell(cells, cell, picks, work, wanted, tile)
    for point in range(len(points)):
        for place in range(wanted):
            key = work.lists[point, place]
            nodes[point, place] = NONE if key == _EMPTY else key & _NODE
            lengths[point, place] = math.sqrt(_square_of(key)) - work.errors[point]
