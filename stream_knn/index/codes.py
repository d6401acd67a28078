"""Points as 8-bit offsets, and the distances between blocks of them and a few others.

Offsets from a common center are rounded, each by a step of its own, so that their products take a
quarter of the memory and of the arithmetic that float32 would.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.index.window import aligned_empty
from stream_knn.kernel import inline, inner
from stream_knn.lanes import (
    HAS_VNNI,
    Lanes,
    add_product,
    add_quads,
    add_up,
    greater,
    joined,
    load,
    load_some,
    lowest,
    magnitude,
    prefetch,
    repeat,
    rounded,
    store,
    to_float32,
    to_int8,
    word,
)

LANES: Final = 16
BLOCK: Final = 4 * LANES  # points
TILE: Final = 4  # readers go through a block together, so that each load serves them all
QUAD: Final = 4  # components
# The points whose sums, for TILE readers, fit in the CPU's registers.
_SPAN: Final = BLOCK if HAS_VNNI else LANES
# The largest code of a point that is stored, and of one that reads; see `add_quads`.
STORED: Final = 127
READING: Final = 63
# Rounding moves a distance by under this many steps, at four standard deviations.
ERROR: Final = 1.2
_BIAS: Final = 128  # makes a stored code unsigned

# Rows of `Coded.figures`, and columns of `Readers.figures`.
STEP: Final = 0
SQUARE: Final = 1  # of the rounded offset's length; NaN for a point that is masked or absent
_SUM: Final = 2  # of a reader's codes


class Coded(NamedTuple):
    codes: Array
    """int32 [blocks, BLOCK / LANES, size / QUAD, LANES]: each holds QUAD components of a point."""
    figures: Array
    """float32 [blocks, 2, BLOCK]"""

    @classmethod
    def allocate(cls, blocks: int, size: int) -> "Coded":
        codes = aligned_empty((blocks, BLOCK // LANES, -(-size // QUAD), LANES), np.int32)
        return cls(codes, aligned_empty((blocks, 2, BLOCK), np.float32))


class Readers(NamedTuple):
    """The points that a block is measured against."""

    codes: Array
    """int8 [readers, size up to a multiple of LANES]"""
    figures: Array
    """float32 [readers, 3]"""

    @classmethod
    def allocate(cls, count: int, size: int) -> "Readers":
        codes = np.empty((count, -(-size // LANES) * LANES), np.int8)
        return cls(codes, np.empty((count, 3), np.float32))


@inner
def encode(point: Array, center: Array, readers: Readers, at: int, top: int) -> None:
    """Make `point - center` a reader, whose codes go up to `top`."""
    size, largest = len(point), repeat(np.float32(1e-18), LANES)
    codes, figures = readers.codes[np.uint64(at)], readers.figures[np.uint64(at)]
    for start in range(0, size, LANES):
        gaps = load_some(point, start, size, LANES) - load_some(center, start, size, LANES)
        largest = greater(magnitude(gaps), largest)
    step = lowest(largest * -1) * np.float32(-1 / top)
    sums = squares = repeat(np.float32(0), LANES)
    for start in range(0, size, LANES):
        gaps = load_some(point, start, size, LANES) - load_some(center, start, size, LANES)
        steps = rounded(gaps * (np.float32(1) / step))
        store(codes, start, to_int8(steps))
        sums, squares = sums + steps, add_product(squares, steps, steps)
    figures[STEP], figures[SQUARE], figures[_SUM] = (
        step,
        add_up(squares) * step * step,
        add_up(sums),
    )


@inner
def put(coded: Coded, block: int, lane: int, readers: Readers, at: int) -> None:
    """Store a reader in a block, whose lanes are filled in order."""
    codes, figures = coded.codes[block, lane // LANES], coded.figures[block]
    if lane == 0:
        store(figures[STEP], 0, repeat(np.float32(0), BLOCK))
        store(figures[SQUARE], 0, repeat(np.float32(np.nan), BLOCK))
        for start in range(0, coded.codes[block].size, LANES):
            store(coded.codes[block], start, repeat(np.int32(0), LANES))
    for quad in range(len(codes)):
        codes[quad, lane % LANES] = word(readers.codes[at], quad * QUAD) ^ _BIAS * 0x01010101
    figures[STEP, lane], figures[SQUARE, lane] = (
        readers.figures[at, STEP],
        readers.figures[at, SQUARE],
    )


@inline
def _tile(first: int, count: int) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """Four positions from `first`, with the last repeated where there are no more."""
    at, last = np.uint64(first), np.uint64(count - 1)
    return (
        at,
        min(at + np.uint64(1), last),
        min(at + np.uint64(2), last),
        min(at + np.uint64(3), last),
    )


@inline
def _one_part(codes: Array, part: int, quad: int, filled: int) -> Lanes:
    return load(codes[np.uint64(part), quad], 0, LANES)


@inline
def _all_parts(codes: Array, part: int, quad: int, filled: int) -> Lanes:
    w, x, y, z = _tile(0, (filled + LANES - 1) // LANES)
    return joined(
        joined(load(codes[w, quad], 0, LANES), load(codes[x, quad], 0, LANES)),
        joined(load(codes[y, quad], 0, LANES), load(codes[z, quad], 0, LANES)),
    )


_load_span = _all_parts if _SPAN == BLOCK else _one_part


@inline
def _squares(dots: Lanes, points: Array, start: int, reader: Array) -> Lanes:
    products = to_float32(dots - np.int32(reader[_SUM]) * _BIAS) * load(points[STEP], start, _SPAN)
    return add_product(
        load(points[SQUARE], start, _SPAN) + reader[SQUARE], products, np.float32(-2) * reader[STEP]
    )


@inline
def measure_tile(
    coded: Coded,
    block: int,
    filled: int,
    upcoming: int,
    readers: Readers,
    first: int,
    count: int,
    squares: Array,
) -> None:
    """Write the squared distances from a block to each of the TILE readers from `first`.

    `squares` is float32 [TILE * BLOCK]. Only `filled` points and `count` readers are touched. The
    `upcoming` block is fetched meanwhile.
    """
    a, b, c, d = _tile(first, count)
    codes_a, codes_b, codes_c, codes_d = (
        readers.codes[a],
        readers.codes[b],
        readers.codes[c],
        readers.codes[d],
    )
    codes, figures = coded.codes[np.uint64(block)], coded.figures[np.uint64(block)]
    ahead = coded.codes[np.uint64(upcoming)]
    for start in range(0, BLOCK, _SPAN):
        dots_a = dots_b = dots_c = dots_d = repeat(np.int32(0), _SPAN)
        for quad in range(codes.shape[1] if start < filled else 0):
            for part in range(_SPAN // LANES):
                prefetch(ahead[np.uint64(start // LANES + part), quad], 0)
            some = _load_span(codes, start // LANES, quad, filled)
            dots_a = add_quads(dots_a, some, word(codes_a, quad * QUAD))
            dots_b = add_quads(dots_b, some, word(codes_b, quad * QUAD))
            dots_c = add_quads(dots_c, some, word(codes_c, quad * QUAD))
            dots_d = add_quads(dots_d, some, word(codes_d, quad * QUAD))
        store(squares, start, _squares(dots_a, figures, start, readers.figures[a]))
        store(squares, BLOCK + start, _squares(dots_b, figures, start, readers.figures[b]))
        store(squares, 2 * BLOCK + start, _squares(dots_c, figures, start, readers.figures[c]))
        store(squares, 3 * BLOCK + start, _squares(dots_d, figures, start, readers.figures[d]))
