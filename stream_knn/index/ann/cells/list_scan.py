"""Reads each cell once, for all the points that picked it. No point's result depends on others."""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.ann.cells.inverted_lists import (
    CELL_SIZE,
    EARLIER,
    LAST_BLOCK,
    PIVOTS,
    UNMASKED,
    InvertedLists,
)
from stream_knn.index.ann.cells.quantizer import (
    LANES,
    LIST_BLOCK,
    SQUARE,
    STEP,
    TILE,
    Readers,
    encode,
    measure_tile,
)
from stream_knn.index.ann.cells.shortlists import Shortlists, keep, square_limit
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.simd import bits, count_bits, load, prefetch, scratch


@inline
def _read_cell(
    cells: InvertedLists,
    cell: int,
    picks: Array,
    readers: Readers,
    limits: Array,
    lists: Shortlists,
    tile: Array,
) -> None:
    """Go through a cell's blocks, newest first, until only masked points are left."""
    block, left = cells.cells[LAST_BLOCK, cell], cells.cells[UNMASKED, cell]
    filled = (cells.cells[CELL_SIZE, cell] - 1) % LIST_BLOCK + 1
    coarsest, size = cells.extents[STEP, cell], cells.pivots.shape[1]
    while left > 0:
        members, figures = cells.members[np.uint64(block)], cells.coded.figures[np.uint64(block)]
        squares = load(figures[SQUARE], 0, LIST_BLOCK)
        left -= count_bits(bits(squares == squares))
        upcoming = members[EARLIER] if left > 0 else block
        for start in range(0, LIST_BLOCK + LANES, LANES):
            prefetch(cells.members[np.uint64(upcoming)], start)
        for start in range(0, 2 * LIST_BLOCK, LANES):
            prefetch(cells.coded.figures[np.uint64(upcoming)], start)
        for first in range(0, len(picks), TILE):
            ahead = block if first else upcoming
            measure_tile(cells.coded, block, filled, ahead, readers, first, len(picks), tile)
            for place in range(np.uint64(first), np.uint64(min(first + TILE, len(picks)))):
                mine = tile[(place - np.uint64(first)) * np.uint64(LIST_BLOCK) :]
                if bits(load(mine, 0, LIST_BLOCK) <= limits[place]):
                    at, step = np.uint16(picks[place]), readers.figures[place, STEP]
                    limits[place] = keep(
                        lists, at, mine, members, figures[STEP], step, coarsest, size
                    )
        block, filled = upcoming, LIST_BLOCK


@kernel
def read(
    cells: InvertedLists, points: Array, readers: Readers, picks: Array, lists: Shortlists
) -> None:
    """Offer the nodes of the picked cells to the points' lists."""
    tile, limits = scratch(np.float32, TILE * LIST_BLOCK), scratch(np.float32, len(points))
    for cell in range(int(cells.tally[PIVOTS])):
        mine = picks[cell, 1 : 1 + picks[cell, 0]]
        if not len(mine) or not cells.cells[UNMASKED, cell]:
            continue
        newest = cells.cells[LAST_BLOCK, cell]
        used = ((cells.cells[CELL_SIZE, cell] - 1) % LIST_BLOCK // LANES + 1) * cells.coded.codes[
            0, 0
        ].size
        for start in range(0, 2 * LIST_BLOCK, LANES):
            prefetch(cells.coded.figures[newest], start)
        prefetch(cells.members[newest], EARLIER)
        share = (used // LANES // len(mine) + 1) * LANES
        for place in range(len(mine)):
            for start in range(place * share, min((place + 1) * share, used), LANES):
                prefetch(cells.coded.codes[newest], start)
            at = np.uint16(mine[place])
            encode(points[at], cells.pivots[cell], readers, place)
            step, coarsest = readers.figures[place, STEP], cells.extents[STEP, cell]
            limits[place] = square_limit(lists.bounds[at], step, coarsest, points.shape[1])
        _read_cell(cells, cell, mine, readers, limits, lists, tile)
