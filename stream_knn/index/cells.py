"""Cells as the nodes of a generation: far cheaper than a graph to add to, and to search too,
wherever a point's neighbors lie in a small share of the cells.

Some points become pivots as they arrive, so there is nothing to train. Each point joins its
nearest pivot's cell, as its offset from that pivot rounded to 8 bits. A search reads the cells
nearest first, a block of 64 points at a time, until it has read its share of the points.
"""

import math
from typing import Any, Final, NamedTuple, Self

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream_knn.batch import Array
from stream_knn.index.graph import PARALLEL_SEARCHES
from stream_knn.index.probes import CHUNK, NONE, insert, most_promising, share_out
from stream_knn.index.window import aligned_empty
from stream_knn.kernel import inline, kernel
from stream_knn.lanes import add_products, bits, lane_of, load, lowest, repeat, store, to_float32

# The breadth at which a search reads every point.
FULL_BREADTH: Final = 448
# A smaller generation is read as far as one of this size would be, since that costs so little.
MIN_COUNT = 45_000
# Pivots are the first points, as many again spaced through the generation, and up to as many that
# are novel: further from any pivot than this many times the usual, in squared distance.
SEEDS: Final = 128
NOVEL: Final = 2.0
_POINTS_PER_SEED = 256  # with more seeds than that, most blocks would be nearly empty

BLOCK: Final = 64
_PAIRS: Final = 2 * BLOCK
_QUERY_STEPS: Final = 32000  # a query's offset is rounded to 16 bits

# Rows of `_Layout.figures`.
_STEP: Final = 0  # of the rounding
_SQUARE: Final = (
    1  # of the rounded offset's length; infinite where there is no point, or it is masked
)

# Columns of `_Layout.cells`, and entries of `_Layout.tally`.
_LAST_BLOCK: Final = 0
_SIZE: Final = 1
_PIVOTS: Final = 0
_BLOCKS: Final = 1
_USUAL: Final = 2


class _Layout(NamedTuple):
    pivots: Array
    """float32 [pivots, size]"""
    across: Array
    """float32 [pivots / BLOCK, size, BLOCK]: the same, arranged to measure a block at a time."""
    cells: Array
    codes: Array
    """int8 [blocks, size / 2, 2 * BLOCK]: each point's components two at a time."""
    figures: Array
    """float32 [blocks, 2, BLOCK]"""
    members: Array
    """int32 [blocks, BLOCK + 1]: the nodes, then the cell's block before this one, or NONE."""
    places: Array
    """int32 [nodes]: block times BLOCK, plus lane."""
    errors: Array
    """float32 [nodes]: how far rounding moved each point."""
    tally: Array


class Cells:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        pivots = 3 * min(SEEDS, 1 + capacity // _POINTS_PER_SEED)
        blocks = capacity // BLOCK + pivots
        self._layout = _Layout(
            np.zeros((pivots, size), np.float32),
            np.zeros((-(-pivots // BLOCK), size, BLOCK), np.float32),
            np.zeros((pivots, 2), np.int64),
            aligned_empty((blocks, (size + 1) // 2, _PAIRS), np.int8),
            np.empty((blocks, 2, BLOCK), np.float32),
            np.empty((blocks, BLOCK + 1), np.int32),
            np.zeros(capacity, np.int32),
            np.zeros(capacity, np.float32),
            np.zeros(3),
        )

    def add(self, points: Array) -> None:
        _add(self._layout, points, self.count, self._room_for_pivots())
        self.count += len(points)

    def _room_for_pivots(self) -> Array:
        return np.empty(len(self._layout.across) * BLOCK, np.float32)

    def mask(self, nodes: Array) -> None:
        blocks, lanes = np.divmod(self._layout.places[nodes], BLOCK)
        self._layout.figures[blocks, _SQUARE, lanes] = np.inf

    def nearest(self, points: Array, k: int, breadth: int, unmasked: int) -> tuple[Array, Array]:
        wanted = min(unmasked, k + math.ceil(breadth / 2))
        nodes = np.empty((len(points), wanted), np.int64)
        squares = np.empty(nodes.shape, np.float32)
        layout, budget = self._layout, max(self.count, MIN_COUNT) * breadth // FULL_BREADTH

        def work(start: int, stop: int) -> None:
            room = -(-wanted // CHUNK) * CHUNK
            lists = np.empty(room, np.int64), np.empty(room)
            offset = np.zeros(2 * layout.codes.shape[1], np.int16)
            scratch = self._room_for_pivots(), offset, offset.view(np.int32)
            part = slice(start, stop)
            _search(layout, points[part], budget, nodes[part], squares[part], *lists, *scratch)

        if len(points) >= 4 * PARALLEL_SEARCHES:
            share_out(work, len(points))
        else:
            work(0, len(points))
        return nodes, squares

    def state(self) -> dict[str, Any]:
        used = slice(int(self._layout.tally[_BLOCKS]))
        state = self._layout._asdict()
        state |= {name: state[name][used] for name in ("codes", "figures", "members")}
        # Only masking changes the cells of a closed generation.
        return state | {"figures": state["figures"].copy(), "count": self.count}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        cells = cls.__new__(cls)
        cells._layout = _Layout._make(np.array(state[name]) for name in _Layout._fields)
        cells.count = state["count"]
        return cells


@inline
def _measure_pivots(layout: _Layout, point: Array, squares: Array) -> None:
    count = int(layout.tally[_PIVOTS])
    for first in range(0, count, BLOCK):
        total, across = repeat(np.float32(0), BLOCK), layout.across[first // BLOCK]
        for axis in range(len(point)):
            gaps = load(across[axis], 0, BLOCK) - point[axis]
            total = total + gaps * gaps
        store(squares, first, total)
    squares[count:] = np.inf


@inline
def _nearest_pivot(squares: Array) -> int:
    """NONE once all are infinite."""
    nearest, least = NONE, np.float32(np.inf)
    for first in range(0, len(squares), BLOCK):
        some = load(squares, first, BLOCK)
        if lowest(some) < least:
            least = lowest(some)
            nearest = first + int(np.int64(trailing_zeros(bits(some == least))))
    return nearest


@kernel
def _add(layout: _Layout, points: Array, first: int, squares: Array) -> None:
    tally, seeds = layout.tally, len(layout.pivots) // 3
    for at in range(len(points)):
        point, node = points[at], first + at
        _measure_pivots(layout, point, squares)
        cell = _nearest_pivot(squares)
        is_due = node < seeds or node % (len(layout.places) // seeds + 1) == 0
        is_novel = cell == NONE or squares[cell] > NOVEL * tally[_USUAL]
        if cell != NONE:
            tally[_USUAL] += (squares[cell] - tally[_USUAL]) / min(node, seeds)
        spaced = 2 * seeds + node * seeds // len(layout.places)
        if tally[_PIVOTS] < (len(layout.pivots) if is_due else spaced * is_novel):
            cell = int(tally[_PIVOTS])
            tally[_PIVOTS] += 1
            layout.cells[cell, _LAST_BLOCK] = NONE
            for axis in range(len(point)):
                layout.pivots[cell, axis] = point[axis]
                layout.across[cell // BLOCK, axis, cell % BLOCK] = point[axis]
        _place(layout, max(cell, 0), point, node)


@inline
def _place(layout: _Layout, cell: int, point: Array, node: int) -> None:
    block, lane = layout.cells[cell, _LAST_BLOCK], layout.cells[cell, _SIZE] % BLOCK
    if lane == 0:
        before, block = block, int(layout.tally[_BLOCKS])
        layout.tally[_BLOCKS] += 1
        layout.codes[block], layout.members[block], layout.cells[cell, _LAST_BLOCK] = (
            0,
            before,
            block,
        )
        layout.figures[block, _STEP], layout.figures[block, _SQUARE] = 0, np.inf
    layout.cells[cell, _SIZE] += 1
    pivot, largest, square, error = layout.pivots[cell], 1e-30, 0.0, 0.0
    for axis in range(len(point)):
        largest = max(largest, abs(point[axis] - pivot[axis]))
    step, codes = largest / 127, layout.codes[block]
    for axis in range(len(point)):
        offset = point[axis] - pivot[axis]
        code = np.rint(offset * (127 / largest))
        codes[axis >> 1, 2 * lane + (axis & 1)] = code
        square += code * code * step * step
        error += (code * step - offset) * (code * step - offset)
    layout.figures[block, _STEP, lane], layout.figures[block, _SQUARE, lane] = step, square
    layout.members[block, lane], layout.places[node] = node, block * BLOCK + lane
    # The second term covers what float32 loses in a search's difference of squares.
    layout.errors[node] = math.sqrt(error) + 0.003 * math.sqrt(square)


@kernel
def _search(
    layout: _Layout,
    points: Array,
    budget: int,
    nodes: Array,
    squares: Array,
    found: Array,
    lengths: Array,
    to_pivots: Array,
    offset: Array,
    pairs: Array,
) -> None:
    """Fill `nodes` and `squares`, reading at least `budget` points for each."""
    wanted = nodes.shape[1]
    for at in range(len(points)):
        found[:], lengths[:] = NONE, np.inf
        _measure_pivots(layout, points[at], to_pivots)
        read = 0
        while read < budget or found[wanted - 1] == NONE:
            cell = _nearest_pivot(to_pivots)
            if cell == NONE:
                break
            point, pivot = points[at], layout.pivots[cell]
            steps = np.float32(_QUERY_STEPS / max(math.sqrt(to_pivots[cell]), 1e-18))
            for axis in range(len(point)):
                offset[axis] = np.int32(np.rint((point[axis] - pivot[axis]) * steps))
            block = layout.cells[cell, _LAST_BLOCK]
            while block != NONE:
                _read_block(layout, block, pairs, steps, to_pivots[cell], wanted, found, lengths)
                block = layout.members[block, BLOCK]
            read += layout.cells[cell, _SIZE]
            to_pivots[cell] = np.inf
        error = 0.0
        for place in range(wanted):
            nodes[at, place] = found[place] if found[wanted - 1] != NONE else NONE
            error = max(error, layout.errors[found[place]])
        for place in range(wanted):
            squares[at, place] = max(math.sqrt(lengths[place]) - error, 0.0) ** 2


@inline
def _read_block(
    layout: _Layout,
    block: int,
    pairs: Array,
    steps: np.float32,
    to_pivot: float,
    wanted: int,
    found: Array,
    lengths: Array,
) -> None:
    dots, codes, figures = repeat(np.int32(0), BLOCK), layout.codes[block], layout.figures[block]
    for at in range(len(pairs)):
        dots = add_products(dots, load(codes[at], 0, _PAIRS), pairs[at])
    products = to_float32(dots) * (np.float32(2) / steps) * load(figures[_STEP], 0, BLOCK)
    squares = load(figures[_SQUARE], 0, BLOCK) + to_pivot - products
    lanes = bits(squares < lengths[wanted - 1])
    while lanes:
        wave = most_promising(squares, lanes, wanted)
        lanes ^= wave
        while wave:
            lane = trailing_zeros(wave)
            wave &= wave - np.uint64(1)
            insert(
                found,
                lengths,
                int(np.int64(layout.members[block, lane])),
                max(lane_of(squares, lane), 0.0),
            )
        lanes &= bits(squares < lengths[wanted - 1])
