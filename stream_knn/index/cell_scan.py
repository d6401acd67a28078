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
    BIAS,
    BLOCK,
    EARLIER,
    LANES,
    LAST_BLOCK,
    PIVOTS,
    QUAD,
    RADIUS,
    SQUARE,
    STEP,
    TILE,
    UNMASKED,
    USUAL,
    Store,
    measure_pivots,
    nearest_pivot,
    round_offset,
    tile_from,
)
from stream_knn.index.probes import CHUNK, NONE, most_promising
from stream_knn.kernel import inline, inner, kernel
from stream_knn.lanes import (
    Lanes,
    add_product,
    add_quads,
    bits,
    greater,
    lesser,
    load,
    prefetch,
    repeat,
    roots,
    scratch,
    shift_in,
    store,
    to_float32,
    where,
    word,
)

# Rounding moves a distance by under this many steps, at four standard deviations.
_ERROR: Final = 1.2
# A point reads at least this many nodes for each candidate that it wants, since so few cost
# little, and a small generation has too few pivots to go by.
_MIN_READ: Final = 80
_EMPTY: Final = 2**63 - 1
_NODE: Final = 2**32 - 1

# Columns of `Work.figures`, after STEP and SQUARE, for a point's offset from the cell being read.
_SUM: Final = 2  # of its codes
_LIMIT: Final = 3  # on a candidate's square


class Work(NamedTuple):
    """Scratch space for a batch of points."""

    readers: Array
    """int16 [pivots, points + 1]: how many points picked each cell, then which."""
    lists: Array
    """int64 [points, wanted or more]: the bits of each candidate's square, then its node."""
    errors: Array
    codes: Array
    """int8 [readers, size or more]"""
    figures: Array

    @classmethod
    def allocate(cls, cells: Store, count: int, wanted: int) -> "Work":
        pivots, size = cells.pivots.shape
        return cls(
            np.empty((pivots, count + 1), np.int16),
            np.full((count, -(-wanted // CHUNK) * CHUNK), _EMPTY),
            np.zeros(count, np.float32),
            np.empty((count, -(-size // LANES) * LANES), np.int8),
            np.empty((count, 4), np.float32),
        )


@inline
def _enter(readers: Array, at: int) -> None:
    readers[0] += 1
    readers[readers[0]] = at


@kernel
def pick(
    cells: Store, points: Array, within: Array, reach: float, wanted: int, readers: Array
) -> None:
    """Enter each point among the readers of the cells that it needs.

    Those are the cells whose pivots are no further than the nearest one plus `reach` times the
    usual distance to a pivot, or that point's own if it is greater. Where all distances are much
    alike, as among embeddings, that is most cells; among clusters it is few. A cell is passed over
    if its rim is beyond `within`, allowing for an angle that closes as `reach` grows to 2.
    """
    room, readers[:, 0] = cells.extents.shape[1], 0
    tile = scratch(np.float32, TILE * room)
    for at in range(len(points)):
        if at % TILE == 0:
            measure_pivots(cells, points, at, tile)
        squares = tile[at % TILE * room : (at % TILE + 1) * room]
        nearest, read = math.sqrt(squares[max(nearest_pivot(squares), 0)]), 0
        bound = min(within[at], 1e19)
        unit = max(nearest, math.sqrt(cells.tally[USUAL]))
        furthest = min(nearest + reach * unit, 1e19)
        for first in range(0, int(cells.tally[PIVOTS]), BLOCK):
            lengths = roots(load(squares, first, BLOCK))
            radii = (
                load(cells.extents[RADIUS], first, BLOCK)
                + load(cells.extents[STEP], first, BLOCK) * _ERROR
            )
            rims = (radii + min(reach, 2) * bound) * radii + bound * bound
            may_hold = load(squares, first, BLOCK) <= rims
            store(squares, first, where(may_hold & (lengths > furthest), lengths, np.inf))
            lanes = bits(may_hold & (lengths <= furthest))
            while lanes:
                cell = first + int(np.int64(trailing_zeros(lanes)))
                lanes &= lanes - np.uint64(1)
                _enter(readers[cell], at)
                read += cells.cells[UNMASKED, cell]
        while read < _MIN_READ * wanted:
            cell = nearest_pivot(squares)
            if cell == NONE:
                break
            _enter(readers[cell], at)
            read, squares[cell] = read + cells.cells[UNMASKED, cell], np.inf


@inline
def _square_of(key: int) -> np.float32:
    square: np.float32 = np.int32(key >> 32).view(np.float32)
    return square


@inner
def _keep(squares: Array, members: Array, figures: Array, keys: Array, wanted: int) -> None:
    """Put the points of a block that are within a reader's limit into its list."""
    some = load(squares, 0, BLOCK)
    lanes = bits(some <= figures[_LIMIT])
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
        if keys[wanted - 1] != _EMPTY:
            figures[_LIMIT] = min(figures[_LIMIT], _square_of(keys[wanted - 1]))
        lanes &= bits(some <= figures[_LIMIT])


@inline
def _squares(dots: Lanes, points: Array, reader: Array) -> Lanes:
    products = to_float32(dots - np.int32(reader[_SUM]) * BIAS) * load(points[STEP], 0, BLOCK)
    return add_product(load(points[SQUARE], 0, BLOCK) + reader[SQUARE], products, -2 * reader[STEP])


@inline
def _read_tile(
    cells: Store, block: int, upcoming: int, work: Work, first: int, count: int, squares: Array
) -> None:
    """Measure a block for the TILE readers from `first` of `count`."""
    a, b, c, d = tile_from(first, count)
    codes_a, codes_b, codes_c, codes_d = work.codes[a], work.codes[b], work.codes[c], work.codes[d]
    dots_a = dots_b = dots_c = dots_d = repeat(np.int32(0), BLOCK)
    codes, ahead, figures = (
        cells.codes[np.uint64(block)],
        cells.codes[np.uint64(upcoming)],
        cells.figures[np.uint64(block)],
    )
    for start in range(0, 2 * BLOCK, LANES):
        prefetch(cells.figures[np.uint64(upcoming)], start)
    for start in range(0, BLOCK + LANES, LANES):
        prefetch(cells.members[np.uint64(upcoming)], start)
    for quad in range(len(codes)):
        for start in range(0, BLOCK, LANES):
            prefetch(ahead[quad], start)
        some = load(codes[quad], 0, BLOCK)
        dots_a = add_quads(dots_a, some, word(codes_a, quad * QUAD))
        dots_b = add_quads(dots_b, some, word(codes_b, quad * QUAD))
        dots_c = add_quads(dots_c, some, word(codes_c, quad * QUAD))
        dots_d = add_quads(dots_d, some, word(codes_d, quad * QUAD))
    store(squares, 0, _squares(dots_a, figures, work.figures[a]))
    store(squares, BLOCK, _squares(dots_b, figures, work.figures[b]))
    store(squares, 2 * BLOCK, _squares(dots_c, figures, work.figures[c]))
    store(squares, 3 * BLOCK, _squares(dots_d, figures, work.figures[d]))


@kernel
def read(
    cells: Store, points: Array, within: Array, work: Work, nodes: Array, lengths: Array
) -> None:
    """Read the cells that were picked. `nodes` and `lengths` are as `Nodes.nearest` gives them."""
    wanted, squares = nodes.shape[1], scratch(np.float32, TILE * BLOCK)
    for cell in range(int(cells.tally[PIVOTS])):
        readers = work.readers[
            cell, 1 : 1 + work.readers[cell, 0] * (cells.cells[UNMASKED, cell] > 0)
        ]
        for place in range(len(readers)):
            at, figures = readers[place], work.figures[place]
            figures[STEP], figures[SQUARE], figures[_SUM] = round_offset(
                points[at], cells.pivots[cell], work.codes[place]
            )
            error = _ERROR * (figures[STEP] + cells.extents[STEP, cell])
            work.errors[at], figures[_LIMIT] = (
                max(work.errors[at], error),
                (within[at] + error) ** 2,
            )
            if work.lists[at, wanted - 1] != _EMPTY:
                figures[_LIMIT] = min(figures[_LIMIT], _square_of(work.lists[at, wanted - 1]))
        block = cells.cells[LAST_BLOCK, cell] if len(readers) else NONE
        while block != NONE:
            members = cells.members[block]
            for first in range(0, len(readers), TILE):
                upcoming = block if first or members[EARLIER] == NONE else members[EARLIER]
                _read_tile(cells, block, upcoming, work, first, len(readers), squares)
                for place in range(first, min(first + TILE, len(readers))):
                    mine, figures = squares[(place - first) * BLOCK :], work.figures[place]
                    if bits(load(mine, 0, BLOCK) <= figures[_LIMIT]):
                        _keep(mine, members, figures, work.lists[readers[place]], wanted)
            block = members[EARLIER]
    for at in range(len(points)):
        for place in range(wanted):
            key = work.lists[at, place]
            nodes[at, place] = NONE if key == _EMPTY else key & _NODE
            lengths[at, place] = math.sqrt(_square_of(key)) - work.errors[at]
