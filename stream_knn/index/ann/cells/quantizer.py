"""Points as 8-bit offsets, and the distances between blocks of them and a few others.

Offsets from a common center are rounded, each by a step of its own, so that their products take a
quarter of the memory and of the arithmetic that float32 would.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, aligned_empty
from stream_knn.index.ann.cells.byte_dot import HAS_VNNI, MAX_RUN, add_quads, begin_run, end_run
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.simd import (
    Vec,
    add_product,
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
    scratch,
    store,
    to_float32,
    to_int8,
    word,
)

LANES: Final = 16
LIST_BLOCK: Final = 4 * LANES  # points
TILE: Final = 4  # readers go through a block together, so that each load serves them all
QUAD: Final = 4  # components
# The points whose sums, for TILE readers, fit in the CPU's registers.
_SPAN: Final = LIST_BLOCK if HAS_VNNI else LANES
_RUN: Final = 5 * LANES  # components whose products are summed in one run
_RUN_ROWS: Final = 1 + _RUN // QUAD
# No code is larger than this, and those of a run, rounding and all, make no longer a vector.
_LARGEST: Final = 63
_LONGEST: Final = math.sqrt(MAX_RUN) - math.sqrt(_RUN) / 2
_BIAS: Final = 64  # makes a reader's codes positive
_EACH_BYTE: Final = 0x01010101

# Rounding moves a distance by under this many steps, at four standard deviations.
_ERROR: Final = 1.2
# It also adds up to this many squared steps to a squared distance, for each component.
_NOISE: Final = 1 / 8

# Rows of `Coded.figures`, and columns of `Readers.figures`.
STEP: Final = 0
SQUARE: Final = 1  # of the rounded offset's length; NaN for a point that is masked or absent


class Coded(NamedTuple):
    codes: Array
    """int32 [blocks, BLOCK / LANES, rows, LANES]. A run's first row cancels the readers' bias, and
    each of the rest holds QUAD components of a point."""
    figures: Array
    """float32 [blocks, 2, BLOCK]"""

    @classmethod
    def allocate(cls, blocks: int, size: int) -> Coded:
        rows = math.ceil(size / QUAD) + math.ceil(size / _RUN)
        codes = aligned_empty((blocks, LIST_BLOCK // LANES, rows, LANES), np.int32)
        return cls(codes, aligned_empty((blocks, 2, LIST_BLOCK), np.float32))


class Readers(NamedTuple):
    """The points that a block is measured against."""

    codes: Array
    """int8 [readers, size up to a multiple of LANES], plus the bias."""
    figures: Array
    """float32 [readers, 2]"""

    @classmethod
    def allocate(cls, count: int, size: int) -> Readers:
        codes = np.empty((count, -(-size // LANES) * LANES), np.int8)
        return cls(codes, np.empty((count, 2), np.float32))


@inline
def rounding(step: np.float32, other: np.float32, size: int) -> tuple[np.float32, np.float32]:
    """What rounding by these two steps may add to a distance, and then to its square."""
    squares = step * step + other * other
    return np.float32(_ERROR) * (step + other), np.float32(_NOISE) * np.float32(size) * squares


@helper
def encode(point: Array, center: Array, readers: Readers, at: int) -> None:
    """Make `point - center` a reader."""
    size, largest, longest = len(point), repeat(np.float32(1e-18), LANES), np.float32(0)
    codes, figures = readers.codes[np.uint64(at)], readers.figures[np.uint64(at)]
    offset = scratch(np.float32, len(codes))
    for first in range(0, size, _RUN):
        squares = repeat(np.float32(0), LANES)
        for start in range(first, min(first + _RUN, size), LANES):
            if start + LANES <= size:
                gaps = load(point, start, LANES) - load(center, start, LANES)
            else:
                gaps = load_some(point, start, size, LANES) - load_some(center, start, size, LANES)
            store(offset, start, gaps)
            largest, squares = greater(magnitude(gaps), largest), squares + gaps * gaps
        longest = max(longest, add_up(squares))
    step = max(
        lowest(largest * -1) * np.float32(-1 / _LARGEST), np.sqrt(longest) / np.float32(_LONGEST)
    )
    squares = repeat(np.float32(0), LANES)
    for start in range(0, size, LANES):
        steps = rounded(load(offset, start, LANES) * (np.float32(1) / step))
        store(codes, start, to_int8(steps + _BIAS))
        squares = add_product(squares, steps, steps)
    figures[STEP], figures[SQUARE] = step, add_up(squares) * step * step


@helper
def put(coded: Coded, block: int, lane: int, readers: Readers, at: int) -> None:
    """Store a reader in a block, whose lanes are filled in order."""
    codes, figures = coded.codes[block, lane // LANES], coded.figures[block]
    if lane == 0:
        store(figures[STEP], 0, repeat(np.float32(0), LIST_BLOCK))
        store(figures[SQUARE], 0, repeat(np.float32(np.nan), LIST_BLOCK))
        for start in range(0, coded.codes[block].size, LANES):
            store(coded.codes[block], start, repeat(np.int32(0), LANES))
    given, component, place = readers.codes[at], 0, np.uint64(lane % LANES)
    for first in range(0, len(codes), _RUN_ROWS):
        total = 0
        for row in range(first + 1, min(first + _RUN_ROWS, len(codes))):
            quad = word(given, component)
            codes[np.uint64(row), place] = (quad + _BIAS * _EACH_BYTE) ^ 2 * _BIAS * _EACH_BYTE
            pairs = quad + (quad >> 16)  # no byte carries into the next
            total += (pairs & 0xFF) + (pairs >> 8 & 0xFF) - QUAD * _BIAS
            component += QUAD
        codes[first, place] = -_BIAS * total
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
def _one_part(codes: Array, ahead: Array, part: int, row: int, filled: int) -> Vec:
    prefetch(ahead[np.uint64(part), np.uint64(row)], 0)
    return load(codes[np.uint64(part), np.uint64(row)], 0, LANES)


@inline
def _all_parts(codes: Array, ahead: Array, part: int, row: int, filled: int) -> Vec:
    at = np.uint64(row)
    for each in range(LIST_BLOCK // LANES):
        prefetch(ahead[each, at], 0)
    w, x, y, z = _tile(0, (filled + LANES - 1) // LANES)
    return joined(
        joined(load(codes[w, at], 0, LANES), load(codes[x, at], 0, LANES)),
        joined(load(codes[y, at], 0, LANES), load(codes[z, at], 0, LANES)),
    )


_load_span = _all_parts if _SPAN == LIST_BLOCK else _one_part


@inline
def _squares(dots: Vec, points: Array, start: int, reader: Array) -> Vec:
    products = to_float32(dots) * load(points[STEP], start, _SPAN)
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
    for start in range(0, LIST_BLOCK, _SPAN):
        dots_a = dots_b = dots_c = dots_d = repeat(np.int32(0), _SPAN)
        rows, component = codes.shape[1] if start < filled else 0, 0
        for top in range(0, rows, _RUN_ROWS):
            starts = _load_span(codes, ahead, start // LANES, top, filled)
            sums_a, sums_b = begin_run(dots_a, starts), begin_run(dots_b, starts)
            sums_c, sums_d = begin_run(dots_c, starts), begin_run(dots_d, starts)
            for row in range(top + 1, min(top + _RUN_ROWS, rows)):
                some = _load_span(codes, ahead, start // LANES, row, filled)
                sums_a = add_quads(sums_a, some, word(codes_a, component))
                sums_b = add_quads(sums_b, some, word(codes_b, component))
                sums_c = add_quads(sums_c, some, word(codes_c, component))
                sums_d = add_quads(sums_d, some, word(codes_d, component))
                component += QUAD
            dots_a, dots_b = end_run(dots_a, sums_a), end_run(dots_b, sums_b)
            dots_c, dots_d = end_run(dots_c, sums_c), end_run(dots_d, sums_d)
        store(squares, start, _squares(dots_a, figures, start, readers.figures[a]))
        store(squares, LIST_BLOCK + start, _squares(dots_b, figures, start, readers.figures[b]))
        store(squares, 2 * LIST_BLOCK + start, _squares(dots_c, figures, start, readers.figures[c]))
        store(squares, 3 * LIST_BLOCK + start, _squares(dots_d, figures, start, readers.figures[d]))
