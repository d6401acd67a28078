"""How cells hold their points.

Some points become pivots as they arrive, so there is nothing to train. Each point joins its
nearest pivot's cell, as its offset from that pivot rounded to 8 bits.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.ann.cells.quantizer import (
    LIST_BLOCK,
    SQUARE,
    STEP,
    TILE,
    Coded,
    Readers,
    encode,
    measure_tile,
    put,
)
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.simd import (
    bits,
    count_from,
    greater,
    load,
    lowest,
    scratch,
    store,
    trailing_zeros,
    where,
)

# Pivots are the first points, as many again spaced through the generation, and up to as many that
# are novel: further from any pivot than this many times the usual, in squared distance.
SEEDS: Final = 128
NOVEL: Final = 2.0
_POINTS_PER_SEED = 256  # with more seeds than that, most blocks would be nearly empty

# Rows of `InvertedLists.cells`.
LAST_BLOCK: Final = 0
CELL_SIZE: Final = 1
UNMASKED: Final = 2

# Rows of `InvertedLists.extents`, the largest of their kind in each cell.
RADIUS: Final = 1  # after STEP

# Entries of `InvertedLists.tally`.
PIVOTS: Final = 0
BLOCKS: Final = 1
USUAL: Final = 2  # squared distance to the nearest pivot

# Columns of `InvertedLists.members`, after the nodes.
EARLIER: Final = LIST_BLOCK  # the cell's block before this one, or NONE
CELL: Final = LIST_BLOCK + 1


class InvertedLists(NamedTuple):
    pivots: Array
    """float32 [pivots + 1, size]. The last is the origin."""
    cells: Array
    """int64 [3, pivots]"""
    extents: Array
    """float32 [2, pivots up to a multiple of BLOCK]"""
    members: Array
    """int32 [blocks, BLOCK + 2]"""
    places: Array
    """int32 [nodes]: block times BLOCK, plus lane."""
    tally: Array
    coded: Coded
    """The first blocks hold the pivots themselves, as offsets from the origin."""

    @classmethod
    def allocate(cls, size: int, capacity: int) -> InvertedLists:
        pivots = 3 * min(SEEDS, 1 + capacity // _POINTS_PER_SEED)
        first = -(-pivots // LIST_BLOCK)
        blocks = first + capacity // LIST_BLOCK + pivots
        coded = Coded.allocate(blocks, size)
        coded.codes[:first] = coded.figures[:first] = 0
        return cls(
            np.zeros((pivots + 1, size), np.float32),
            np.zeros((3, pivots), np.int64),
            np.zeros((2, first * LIST_BLOCK), np.float32),
            np.zeros((blocks, LIST_BLOCK + 2), np.int32),
            np.zeros(capacity, np.int32),
            np.array([0.0, first, 0.0]),
            coded,
        )


@inline
def count_seeds(cells: InvertedLists) -> int:
    """How many of the first points become pivots."""
    seeds: int = cells.cells.shape[1] // 3
    return seeds


@helper
def measure_pivots(
    cells: InvertedLists, points: Array, readers: Readers, tile: Array, squares: Array
) -> None:
    """Fill `squares` for the first TILE points; with infinity where there is no pivot.

    It is float32 [TILE * the length of `extents`], and `tile` is scratch for `measure_tile`.
    """
    count, room, given = int(cells.tally[PIVOTS]), cells.extents.shape[1], min(len(points), TILE)
    for at in range(given):
        encode(points[at], cells.pivots[-1], readers, at)
    for start in range(0, room, LIST_BLOCK):
        if start < count:
            block, filled = start // LIST_BLOCK, min(count - start, LIST_BLOCK)
            measure_tile(cells.coded, block, filled, block, readers, 0, given, tile)
        for at in range(given):
            some = greater(load(tile, at * LIST_BLOCK, LIST_BLOCK), 0)
            store(
                squares,
                at * room + start,
                where(count_from(start, LIST_BLOCK) < count, some, np.inf),
            )


@inline
def nearest_pivot(squares: Array) -> int:
    """NONE once all are infinite."""
    nearest, least = NONE, np.float32(np.inf)
    for first in range(0, len(squares), LIST_BLOCK):
        some = load(squares, first, LIST_BLOCK)
        if lowest(some) < least:
            least = lowest(some)
            nearest = first + int(np.int64(trailing_zeros(bits(some == least))))
    return nearest


@kernel
def add(cells: InvertedLists, points: Array, first: int, readers: Readers) -> None:
    """Add the nodes from `first` on. `readers` is scratch, for TILE + 1."""
    tally, most = cells.tally, cells.cells.shape[1]
    seeds, room, measured = count_seeds(cells), cells.extents.shape[1], -TILE
    tile, all_squares = scratch(np.float32, TILE * LIST_BLOCK), scratch(np.float32, TILE * room)
    for at in range(len(points)):
        point, node = points[at], first + at
        if at >= measured + TILE:
            measure_pivots(cells, points[at:], readers, tile, all_squares)
            measured = at
        squares = all_squares[(at - measured) * room : (at - measured + 1) * room]
        cell = nearest_pivot(squares)
        is_due = node < seeds or node % (len(cells.places) // seeds + 1) == 0
        is_novel = cell == NONE or squares[cell] > NOVEL * tally[USUAL]
        if cell != NONE:
            tally[USUAL] += (squares[cell] - tally[USUAL]) / min(node, seeds)
        spaced = 2 * seeds + node * seeds // len(cells.places)
        if tally[PIVOTS] < (most if is_due else spaced * is_novel):
            cell = int(tally[PIVOTS])
            put(cells.coded, cell // LIST_BLOCK, cell % LIST_BLOCK, readers, at - measured)
            tally[PIVOTS] += 1
            cells.cells[LAST_BLOCK, cell], measured = NONE, -TILE
            for axis in range(len(point)):
                cells.pivots[cell, axis] = point[axis]
        cell = max(cell, 0)
        encode(point, cells.pivots[cell], readers, TILE)
        _place(cells, cell, node, readers)


@inline
def _place(cells: InvertedLists, cell: int, node: int, readers: Readers) -> None:
    block, lane = cells.cells[LAST_BLOCK, cell], cells.cells[CELL_SIZE, cell] % LIST_BLOCK
    if lane == 0:
        earlier, block = block, int(cells.tally[BLOCKS])
        cells.tally[BLOCKS] += 1
        cells.cells[LAST_BLOCK, cell] = block
        cells.members[block, EARLIER], cells.members[block, CELL] = earlier, cell
    cells.cells[CELL_SIZE, cell] += 1
    cells.cells[UNMASKED, cell] += 1
    put(cells.coded, block, lane, readers, TILE)
    figures, extents = readers.figures[TILE], cells.extents
    extents[STEP, cell] = max(extents[STEP, cell], figures[STEP])
    extents[RADIUS, cell] = max(extents[RADIUS, cell], math.sqrt(figures[SQUARE]))
    cells.members[block, lane], cells.places[node] = node, block * LIST_BLOCK + lane
