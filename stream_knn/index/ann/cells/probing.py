"""Picks the cells that may hold each point's neighbors."""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.ann.cells.inverted_lists import (
    PIVOTS,
    RADIUS,
    UNMASKED,
    USUAL,
    InvertedLists,
    count_seeds,
    measure_pivots,
    nearest_pivot,
)
from stream_knn.index.ann.cells.quantizer import LIST_BLOCK, STEP, TILE, Readers, rounding
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.simd import bits, lesser, load, roots, scratch, store, trailing_zeros, where

# For each candidate that it wants, a point reads at least this many nodes over the number of
# pivots. Where there are few, the distances to them say little.
_MIN_READ: Final = 3000


@inline
def _enter(picks: Array, at: int) -> None:
    picks[0] += 1
    picks[np.uint16(picks[0])] = at


@kernel
def pick(
    cells: InvertedLists,
    points: Array,
    within: Array,
    reach: float,
    wanted: int,
    readers: Readers,
    picks: Array,
) -> None:
    """Fill `picks`, int16 [pivots, points + 1], with how many points need each cell, then which.

    A point needs the cells whose pivots are no further than the nearest one plus `reach` times the
    usual distance to a pivot, or that point's own if it is greater. Where all distances are much
    alike, as among embeddings, that is most cells; among clusters it is few. Nodes do not move to a
    pivot that comes later, so a cell is compared only with the pivots up to its own time.

    A cell is passed over if its rim is beyond `within`, allowing for an angle that closes as
    `reach` grows to 2.
    """
    room, count, picks[:, 0] = cells.extents.shape[1], int(cells.tally[PIVOTS]), 0
    seeds, nearest_then = count_seeds(cells), scratch(np.float32, room)
    tile, all_squares = scratch(np.float32, TILE * LIST_BLOCK), scratch(np.float32, TILE * room)
    for at in range(len(points)):
        if at % TILE == 0:
            measure_pivots(cells, points[at:], readers, tile, all_squares)
        squares = all_squares[at % TILE * room : (at % TILE + 1) * room]
        nearest, read = np.float32(np.inf), 0
        for pivot in range(room):
            nearest = nearest_then[pivot] = min(nearest, squares[pivot])
        # A pivot near enough to matter was rounded by about the same step as the point.
        step = readers.figures[at % TILE, STEP]
        error, noise = rounding(step, step, points.shape[1])
        bound, unit = min(within[at], 1e19), max(math.sqrt(nearest), math.sqrt(cells.tally[USUAL]))
        for first in range(0, count, LIST_BLOCK):
            some, then = load(squares, first, LIST_BLOCK), load(nearest_then, first, LIST_BLOCK)
            then = lesser(then, nearest_then[seeds - 1])
            furthest = lesser(roots(then + noise) + (reach * unit + 2 * error), 1e19)
            lengths, radii = roots(some), load(cells.extents[RADIUS], first, LIST_BLOCK) + error
            may_hold = some <= (radii + min(reach, 2) * bound) * radii + (bound * bound + noise)
            store(squares, first, where(may_hold & (lengths > furthest), lengths, np.inf))
            lanes = bits(may_hold & (lengths <= furthest))
            while lanes:
                cell = np.uint64(first) + trailing_zeros(lanes)
                lanes &= lanes - np.uint64(1)
                _enter(picks[cell], at)
                read += cells.cells[UNMASKED, cell]
        while read * count < _MIN_READ * wanted:
            other = nearest_pivot(squares)
            if other == NONE:
                break
            _enter(picks[other], at)
            read, squares[other] = read + cells.cells[UNMASKED, other], np.inf
