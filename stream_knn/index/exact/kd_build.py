"""Seals runs into a segment: puts their samples in k-d order, so that the boxes are small."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.geometries import DISCRETE
from stream_knn.index.exact.blocks import BLOCK, RUN, Blocks, write_blocks
from stream_knn.jit.compile import helper, kernel, spliced
from stream_knn.jit.hashmap import mix_bits
from stream_knn.jit.simd import (
    bits,
    greater,
    lesser,
    load_some,
    lowest,
    magnitude,
    repeat,
    scratch,
    trailing_zeros,
    where,
)
from stream_knn.window import WindowColumns

_PAIRS: Final = 48  # of samples compared to choose a split
_LANES: Final = 16
_MAX_DEPTH: Final = 64
_LAST_KEY: Final = 1e38  # for a missing value


class KdInput(NamedTuple):
    """float32 throughout. All but the points have an entry for each scalar column."""

    points: Array
    gains: Array
    periods: Array
    is_discrete: Array


def seal(samples: WindowColumns, blocks: Blocks, start: int, stop: int) -> None:
    """Rewrite whole runs in k-d order, by median splits."""
    points = np.empty((stop - start, samples.scalars.shape[1]), np.float32)
    gone = max(samples.base - start, 0)  # evicted, so it does not matter where they go
    scalars = samples.scalars[start + gone - samples.base : stop - samples.base]
    columns = blocks.columns
    np.subtract(scalars, columns["origin"], out=points[gone:])
    points[:gone] = points[gone]
    gains = np.hypot(columns["gain"], np.linalg.norm(blocks.directions, axis=0))
    rules = np.array([gains, columns["period"], columns["comparison"] == DISCRETE], np.float32)
    order, keys = np.arange(len(points), dtype=np.int32), np.empty(len(points), np.float32)
    _arrange(samples, blocks, start, KdInput(points, *rules), order, keys)
    runs = slice((start - blocks.first) // RUN, (stop - blocks.first) // RUN)
    blocks.segments[runs] = start, stop


@spliced
def _widest_column(given: KdInput, order: Array) -> int:
    """The column in which samples differ most. Absolute differences keep outliers from deciding."""
    points = given.points
    widest, most, half, columns = 0, np.float32(-1), len(order) // 2, points.shape[1]
    for start in range(0, columns, _LANES):
        totals = repeat(np.float32(0), _LANES)
        periods = load_some(given.periods, start, columns, _LANES)
        is_discrete = load_some(given.is_discrete, start, columns, _LANES) > 0
        for at in range(0, half, 1 + half // _PAIRS):
            first, second = points[np.uint32(order[at])], points[np.uint32(order[at + half])]
            gaps = load_some(first, start, columns, _LANES) - load_some(
                second, start, columns, _LANES
            )
            gaps = greater(magnitude(gaps), 0)
            totals = totals + where(
                is_discrete, where(gaps > 0, 1, gaps), lesser(periods - gaps, gaps)
            )
        totals = totals * load_some(given.gains, start, columns, _LANES)
        largest = -lowest(totals * -1)
        if largest > most:
            widest, most = start + int(np.int64(trailing_zeros(bits(totals == largest)))), largest
    return min(widest, columns - 1)


@helper
def _move_front(keys: Array, order: Array, start: int, stop: int, pivot: np.float32) -> int:
    """Move the keys below the pivot to the front, without branches; return where the rest start."""
    edge = np.uint64(start)
    for at in range(np.uint64(start), np.uint64(stop)):
        key, member = keys[at], order[at]
        keys[at], order[at] = keys[edge], order[edge]
        keys[edge], order[edge] = key, member
        edge += np.uint64(key < pivot)
    return int(np.int64(edge))


@spliced
def _select(keys: Array, order: Array, start: int, stop: int, middle: int) -> None:
    """Reorder so that no key before `middle` exceeds one after it."""
    draw = start
    while start < middle < stop:
        draw = mix_bits(draw + 1)
        pivot = keys[start + (draw >> 8) % (stop - start)]
        edge = _move_front(keys, order, start, stop, pivot)
        if edge == start:  # the pivot is the least key: set aside all that equal it
            start = _move_front(keys, order, start, stop, np.nextafter(pivot, np.float32(np.inf)))
        elif edge <= middle:
            start = edge
        else:
            stop = edge


@kernel
def _arrange(
    samples: WindowColumns, blocks: Blocks, first: int, given: KdInput, order: Array, keys: Array
) -> None:
    stops = scratch(np.int64, _MAX_DEPTH)
    start, stops[0], depth = 0, len(order), 1
    while depth:
        stop = stops[depth - 1]
        if stop - start <= BLOCK:
            start, depth = stop, depth - 1
            continue
        unit = RUN if stop - start > RUN else BLOCK
        middle = start + (stop - start) // unit // 2 * unit
        column = _widest_column(given, order[start:stop])
        for at in range(np.uint64(start), np.uint64(stop)):
            value = given.points[np.uint32(order[at]), np.uint64(column)]
            keys[at] = value if value == value else _LAST_KEY
        _select(keys, order, start, stop, middle)
        stops[depth], depth = middle, depth + 1
    write_blocks(samples, blocks, first, first + len(order), order)
