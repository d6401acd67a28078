"""How cells hold their points.

Some points become pivots as they arrive, so there is nothing to train. Each point joins its
nearest pivot's cell, as its offset from that pivot rounded to 8 bits.
"""

import math
from typing import Final, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.batch import Array
from stream_knn.index.probes import NONE
from stream_knn.index.window import aligned_empty
from stream_knn.kernel import inline, inner, kernel
from stream_knn.lanes import (
    Lanes,
    add_product,
    add_up,
    bits,
    count_from,
    greater,
    load,
    load_some,
    lowest,
    magnitude,
    repeat,
    rounded,
    scratch,
    store,
    to_int8,
    where,
    word,
)

BLOCK: Final = 64  # points
QUAD: Final = 4  # components
LANES: Final = 16
TILE: Final = 4  # points that are measured together, so that each load serves them all
BIAS: Final = 128  # makes a stored code unsigned

# Pivots are the first points, as many again spaced through the generation, and up to as many that
# are novel: further from any pivot than this many times the usual, in squared distance.
SEEDS: Final = 128
NOVEL: Final = 2.0
_POINTS_PER_SEED = 256  # with more seeds than that, most blocks would be nearly empty

# Rows of `Store.figures`.
STEP: Final = 0  # of the rounding
SQUARE: Final = 1  # of the rounded offset's length; NaN for a point that is masked or absent

# Rows of `Store.cells`.
LAST_BLOCK: Final = 0
SIZE: Final = 1
UNMASKED: Final = 2

# Rows of `Store.extents`, the largest of their kind in each cell.
RADIUS: Final = 1  # after STEP

# Entries of `Store.tally`.
PIVOTS: Final = 0
BLOCKS: Final = 1
USUAL: Final = 2  # squared distance to the nearest pivot

# Columns of `Store.members`, after the nodes.
EARLIER: Final = BLOCK  # the cell's block before this one, or NONE
CELL: Final = BLOCK + 1


class Store(NamedTuple):
    pivots: Array
    """float32 [pivots, size]"""
    across: Array
    """float32 [pivots / BLOCK, size, BLOCK]: the same, arranged to measure a block at a time."""
    cells: Array
    """int64 [3, pivots]"""
    extents: Array
    """float32 [2, pivots]"""
    codes: Array
    """int32 [blocks, size / QUAD, BLOCK]: each holds QUAD components of one point."""
    figures: Array
    """float32 [blocks, 2, BLOCK]"""
    members: Array
    """int32 [blocks, BLOCK + 2]"""
    places: Array
    """int32 [nodes]: block times BLOCK, plus lane."""
    tally: Array

    @classmethod
    def allocate(cls, size: int, capacity: int) -> "Store":
        pivots = 3 * min(SEEDS, 1 + capacity // _POINTS_PER_SEED)
        blocks = capacity // BLOCK + pivots
        across = aligned_empty((-(-pivots // BLOCK), size, BLOCK), np.float32)
        across[:] = 0
        return cls(
            np.zeros((pivots, size), np.float32),
            across,
            np.zeros((3, pivots), np.int64),
            np.zeros((2, len(across) * BLOCK), np.float32),
            aligned_empty((blocks, -(-size // QUAD), BLOCK), np.int32),
            aligned_empty((blocks, 2, BLOCK), np.float32),
            np.empty((blocks, BLOCK + 2), np.int32),
            np.zeros(capacity, np.int32),
            np.zeros(3),
        )


@inline
def tile_from(first: int, count: int) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """The TILE positions from `first`, with the last repeated where there are no more."""
    at, last = np.uint64(first), np.uint64(count - 1)
    return (
        at,
        min(at + np.uint64(1), last),
        min(at + np.uint64(2), last),
        min(at + np.uint64(3), last),
    )


@inner
def measure_pivots(cells: Store, points: Array, first: int, squares: Array) -> None:
    """Fill `squares` for the TILE points from `first`; with infinity where there is no pivot.

    It is float32 [TILE * the length of `extents`].
    """
    a, b, c, d = tile_from(first, len(points))
    count, room = int(cells.tally[PIVOTS]), cells.extents.shape[1]
    for start in range(0, room, BLOCK):
        to_a = to_b = to_c = to_d = where(
            count_from(start, BLOCK) < count, repeat(np.float32(0), BLOCK), np.inf
        )
        across = cells.across[np.uint64(start // BLOCK)]
        for axis in range(np.uint64(len(across) * (start < count))):
            pivots = load(across[axis], 0, BLOCK)
            to_a = _add_square(to_a, pivots - points[a, axis])
            to_b = _add_square(to_b, pivots - points[b, axis])
            to_c = _add_square(to_c, pivots - points[c, axis])
            to_d = _add_square(to_d, pivots - points[d, axis])
        store(squares, start, to_a)
        store(squares, start + room, to_b)
        store(squares, start + 2 * room, to_c)
        store(squares, start + 3 * room, to_d)


@inline
def _add_square(sums: Lanes, gaps: Lanes) -> Lanes:
    return add_product(sums, gaps, gaps)


@inline
def nearest_pivot(squares: Array) -> int:
    """NONE once all are infinite."""
    nearest, least = NONE, np.float32(np.inf)
    for first in range(0, len(squares), BLOCK):
        some = load(squares, first, BLOCK)
        if lowest(some) < least:
            least = lowest(some)
            nearest = first + int(np.int64(trailing_zeros(bits(some == least))))
    return nearest


@inline
def round_offset(point: Array, pivot: Array, codes: Array) -> tuple[np.float32, np.float32, int]:
    """Write `point - pivot` in steps, as int8 up to a multiple of LANES.

    Returns the step, the square of the rounded offset's length, and the sum of the codes.
    """
    size, largest = len(point), repeat(np.float32(1e-18), LANES)
    for at in range(0, size, LANES):
        gaps = load_some(point, at, size, LANES) - load_some(pivot, at, size, LANES)
        largest = greater(magnitude(gaps), largest)
    step = lowest(largest * -1) / np.float32(-127)
    sums = squares = repeat(np.float32(0), LANES)
    for at in range(0, size, LANES):
        gaps = load_some(point, at, size, LANES) - load_some(pivot, at, size, LANES)
        steps = rounded(gaps * (np.float32(1) / step))
        store(codes, at, to_int8(steps))
        sums, squares = sums + steps, add_product(squares, steps, steps)
    return step, add_up(squares) * step * step, int(add_up(sums))


@kernel
def add(cells: Store, points: Array, first: int) -> None:
    """Add the nodes from `first` on."""
    tally, seeds = cells.tally, len(cells.pivots) // 3
    room, measured = cells.extents.shape[1], -TILE
    tile = scratch(np.float32, TILE * room)
    codes = scratch(np.int8, points.shape[1] + LANES)
    for at in range(len(points)):
        point, node = points[at], first + at
        if at >= measured + TILE:
            measure_pivots(cells, points, at, tile)
            measured = at
        squares = tile[(at - measured) * room : (at - measured + 1) * room]
        cell = nearest_pivot(squares)
        is_due = node < seeds or node % (len(cells.places) // seeds + 1) == 0
        is_novel = cell == NONE or squares[cell] > NOVEL * tally[USUAL]
        if cell != NONE:
            tally[USUAL] += (squares[cell] - tally[USUAL]) / min(node, seeds)
        spaced = 2 * seeds + node * seeds // len(cells.places)
        if tally[PIVOTS] < (len(cells.pivots) if is_due else spaced * is_novel):
            cell, measured = int(tally[PIVOTS]), -TILE
            tally[PIVOTS] += 1
            cells.cells[LAST_BLOCK, cell] = NONE
            for axis in range(len(point)):
                cells.pivots[cell, axis] = point[axis]
                cells.across[cell // BLOCK, axis, cell % BLOCK] = point[axis]
        _place(cells, max(cell, 0), point, node, codes)


@inline
def _place(cells: Store, cell: int, point: Array, node: int, codes: Array) -> None:
    block, lane = cells.cells[LAST_BLOCK, cell], cells.cells[SIZE, cell] % BLOCK
    if lane == 0:
        earlier, block = block, int(cells.tally[BLOCKS])
        cells.tally[BLOCKS] += 1
        cells.cells[LAST_BLOCK, cell] = block
        for quad in range(cells.codes.shape[1]):
            store(cells.codes[block, quad], 0, repeat(np.int32(0), BLOCK))
        store(cells.members[block], 0, repeat(np.int32(NONE), BLOCK))
        store(cells.figures[block, STEP], 0, repeat(np.float32(0), BLOCK))
        store(cells.figures[block, SQUARE], 0, repeat(np.float32(np.nan), BLOCK))
        cells.members[block, EARLIER], cells.members[block, CELL] = earlier, cell
    cells.cells[SIZE, cell] += 1
    cells.cells[UNMASKED, cell] += 1
    step, square, _ = round_offset(point, cells.pivots[cell], codes)
    for quad in range(cells.codes.shape[1]):
        cells.codes[block, quad, lane] = word(codes, quad * QUAD) ^ BIAS * 0x01010101
    cells.figures[block, STEP, lane], cells.figures[block, SQUARE, lane] = step, square
    cells.extents[STEP, cell] = max(cells.extents[STEP, cell], step)
    cells.extents[RADIUS, cell] = max(cells.extents[RADIUS, cell], math.sqrt(square))
    cells.members[block, lane], cells.places[node] = node, block * BLOCK + lane
