"""The exact index's copy of the window: float32 blocks of samples, under two levels of boxes.

Each sample has a *place*. It starts as the sample's sequence number, and sealing a segment
shuffles the places within it. BLOCK places make a block, and BLOCK blocks a run.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, aligned_empty, slide
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.simd import bits, count_from, lesser, load, lowest, repeat, store
from stream_knn.window import WindowColumns

BLOCK: Final = 32
RUN: Final = BLOCK * BLOCK

# Rows of `Blocks.rules`.
ORIGIN: Final = 0
GAIN: Final = 1
FILL: Final = 2  # for a missing value
CYCLE: Final = 3  # the period; infinite for a plain number; DISCRETE
HAS_GAPS: Final = 4  # some sample lacks the value, which boxes do not show
DIRECTIONS: Final = 5  # and on: the rows of a projection
DISCRETE: Final = -1.0

LOW: Final = 0
HIGH: Final = 1


class Blocks(NamedTuple):
    """The places from `first`, which begins a run."""

    values: Array
    """float32 [blocks, scalars, BLOCK], less the origin."""
    members: Array
    """int32 [blocks, BLOCK]: the low bits of each sample's sequence number."""
    boxes: Array
    """float32 [runs, scalars, 2, BLOCK]: the LOW and HIGH corner of each block of a run."""
    covers: Array
    """The same for the runs themselves, BLOCK at a time."""
    segments: Array
    """int64 [runs, 2]: where the run's sealed segment starts and stops; zeros if unsealed."""
    rules: Array
    """float64 [5 + directions, scalars]"""
    first: int

    @classmethod
    def empty(cls, rules: Array, first: int) -> "Blocks":
        columns = rules.shape[1]
        boxes = np.empty((0, columns, 2, BLOCK), np.float32)
        values, members = np.empty((0, columns, BLOCK), np.float32), np.empty((0, BLOCK), np.int32)
        return cls(values, members, boxes, boxes, np.empty((0, 2), np.int64), rules, first)

    @property
    def end(self) -> int:
        return self.first + BLOCK * min(len(self.values), BLOCK * len(self.boxes))

    def moved(self, first: int, filled: int, needed: int) -> "Blocks":
        """With the places from `first` to `filled` kept, and room to beyond `needed`."""
        spare = min(RUN // 4, needed)

        def move(array: Array, unit: int) -> Array:
            start, stop = (first - self.first) // unit, -((self.first - filled) // unit)
            return slide(array, start, stop, (needed + spare - first) // unit + 1)

        boxes, runs = move(self.boxes, RUN), np.arange(-((first - filled) // RUN))
        covers = aligned_empty((len(boxes) // BLOCK + 1, *boxes.shape[1:]), np.float32)
        before = runs + (first - self.first) // RUN
        covers[:] = 0
        covers[runs // BLOCK, ..., runs % BLOCK] = self.covers[before // BLOCK, ..., before % BLOCK]
        values, members = move(self.values, BLOCK), move(self.members, BLOCK)
        return Blocks(values, members, boxes, covers, move(self.segments, RUN), self.rules, first)


@inline
def _draw_boxes(blocks: Blocks, block: int, written: np.uint64) -> None:
    """Draw a block's box around its `written` lanes, and widen the box of its run to match."""
    run, lane = block // BLOCK, block % BLOCK
    boxes, covers = blocks.boxes[run], blocks.covers[run // BLOCK]
    for column in range(len(boxes)):
        values = load(blocks.values[block, column], 0, BLOCK)
        if written & ~bits(values == values):
            blocks.rules[HAS_GAPS, column] = True
        low, high = lowest(lesser(values, np.inf)), -lowest(lesser(values * -1, np.inf))
        boxes[column, LOW, lane], boxes[column, HIGH, lane] = low, high
        cover = covers[column, :, run % BLOCK]
        cover[LOW] = min(low, cover[LOW]) if lane else low
        cover[HIGH] = max(high, cover[HIGH]) if lane else high


@helper
def write(rows: WindowColumns, blocks: Blocks, start: int, stop: int, order: Array) -> None:
    """Fill these places with the samples `start + order`, or in order if that is empty."""
    origin, place = blocks.rules[ORIGIN], start
    while place < stop:
        block = (place - blocks.first) // BLOCK
        values, members = blocks.values[block], blocks.members[block]
        if place % BLOCK == 0:
            store(members, 0, count_from(place, BLOCK))
            for column in range(len(values)):
                store(values[column], 0, repeat(np.float32(np.nan), BLOCK))
            blocks.segments[block // BLOCK, 0] = blocks.segments[block // BLOCK, 1] = 0
        written = np.uint64(0)
        for lane in range(
            np.uint64(place % BLOCK), np.uint64(min(BLOCK, place % BLOCK + stop - place))
        ):
            members[lane] = seq = start + order[place - start] if len(order) else place
            place += 1
            if seq >= rows.base:  # or else evicted
                written |= np.uint64(1) << lane
                scalars = rows.scalars[np.uint64(seq - rows.base)]
                for column in range(len(values)):
                    values[column, lane] = scalars[column] - origin[column]
        _draw_boxes(blocks, block, written)
