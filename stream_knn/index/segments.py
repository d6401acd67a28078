"""Writes samples into blocks: in order of arrival, or sealed into a k-d segment with boxes."""

from typing import Final

import numpy as np

from stream_knn.batch import Array
from stream_knn.index.sieve import CYCLE, DISCRETE, GAIN, RUN, Blocks
from stream_knn.index.window import BLOCK, Rows
from stream_knn.kernel import inner, kernel

_PAIRS: Final = 48  # of samples compared to choose a split
_MAX_DEPTH = 64


@kernel
def append(scalars: Array, base: int, blocks: Blocks, start: int, stop: int) -> None:
    for seq in range(start, stop):
        block, lane = seq // BLOCK - blocks.first, seq % BLOCK
        for column in range(scalars.shape[1]):
            blocks.values[block, column, lane] = scalars[seq - base, column] - blocks.origin[column]


def seal(rows: Rows, blocks: Blocks, start: int, stop: int) -> None:
    """Rewrite whole blocks in k-d order, by median splits, and draw their boxes."""
    scalars = rows.scalars[start - rows.base : stop - rows.base]
    points = np.subtract(scalars, blocks.origin, out=np.empty(scalars.shape, np.float32))
    order = np.arange(stop - start, dtype=np.int32)
    keys, stack = np.empty(len(order), np.float32), np.empty((_MAX_DEPTH, 2), np.int64)
    _arrange(points, blocks, start // BLOCK - blocks.first, order, keys, stack)


@inner
def _widest_column(points: Array, rules: Array, order: Array) -> int:
    """The column in which samples differ most. Absolute differences keep outliers from deciding."""
    widest, most = 0, -1.0
    half = len(order) // 2
    for column in range(points.shape[1]):
        total = 0.0
        for at in range(0, half, 1 + half // _PAIRS):
            gap = abs(points[order[at], column] - points[order[at + half], column])
            if gap > 0:
                cycle = rules[CYCLE, column]
                total += 1.0 if cycle == DISCRETE else min(gap, cycle - gap)
        if total * rules[GAIN, column] > most:
            widest, most = column, total * rules[GAIN, column]
    return widest


@inner
def _move_front(keys: Array, order: Array, start: int, stop: int, pivot: np.float32) -> int:
    """Move the keys below the pivot to the front, without branches; return where the rest start."""
    edge = np.uint64(start)
    for at in range(np.uint64(start), np.uint64(stop)):
        key, member = keys[at], order[at]
        keys[at], order[at] = keys[edge], order[edge]
        keys[edge], order[edge] = key, member
        edge += np.uint64(key < pivot)
    return int(np.int64(edge))


@inner
def _select(keys: Array, order: Array, start: int, stop: int, middle: int) -> None:
    """Reorder so that no key before `middle` exceeds one after it."""
    draw = start
    while start < middle < stop:
        draw = (draw * 1103515245 + 12345) & 0x7FFFFFFF
        pivot = keys[start + (draw >> 8) % (stop - start)]
        edge = _move_front(keys, order, start, stop, pivot)
        if edge == start:  # the pivot is the least key: set aside all that equal it
            start = _move_front(keys, order, start, stop, np.nextafter(pivot, np.float32(np.inf)))
        elif edge <= middle:
            start = edge
        else:
            stop = edge


@inner
def _write_blocks(points: Array, blocks: Blocks, first: int, order: Array) -> None:
    for offset in range(len(order) // BLOCK):
        block, members = first + offset, order[offset * BLOCK :]
        for lane in range(BLOCK):
            blocks.members[block, lane] = members[lane]
        for column in range(points.shape[1]):
            low, high, gaps = np.float32(np.inf), np.float32(-np.inf), False
            for lane in range(BLOCK):
                value = points[members[lane], column]
                blocks.values[block, column, lane] = value
                low, high, gaps = min(low, value), max(high, value), gaps | (value != value)
            if gaps:  # a missing value may be near any point
                low, high = np.float32(-np.inf), np.float32(np.inf)
            blocks.boxes[0, column, 0, block], blocks.boxes[0, column, 1, block] = low, high
            upper, place = blocks.boxes[1, column], first + offset // RUN
            upper[0, place] = min(low, upper[0, place]) if offset % RUN else low
            upper[1, place] = max(high, upper[1, place]) if offset % RUN else high


@kernel
def _arrange(
    points: Array, blocks: Blocks, first: int, order: Array, keys: Array, stack: Array
) -> None:
    stack[0, 0], stack[0, 1] = 0, len(order)
    depth = 1
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if stop - start <= BLOCK:
            continue
        unit = RUN * BLOCK if stop - start > RUN * BLOCK else BLOCK
        middle = start + (stop - start + unit - 1) // unit // 2 * unit
        column = _widest_column(points, blocks.rules, order[start:stop])
        for at in range(start, stop):
            value = points[order[at], column]
            keys[at] = value if value == value else 1e38
        _select(keys, order, start, stop, middle)
        stack[depth, 1] = middle
        stack[depth + 1, 0], stack[depth + 1, 1] = middle, stop
        depth += 2
    _write_blocks(points, blocks, first, order)
