"""The exact index's copy of the window: float32 blocks of samples, under two levels of boxes.

Each sample has a *place*. It starts as the sample's sequence number, and sealing a segment
shuffles the places within it. BLOCK places make a block, and BLOCK blocks a run.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, aligned_empty, slide
from stream_knn.jit.compile import helper, spliced
from stream_knn.jit.simd import bits, count_from, lesser, load, lowest, repeat, store
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

BLOCK: Final = 32
RUN: Final = BLOCK * BLOCK

# The two corners of a box.
_LOW: Final = 0
_HIGH: Final = 1


class BlockColumn(Struct):
    """How one scalar column of the blocks counts in a lower bound."""

    origin: float
    """What is subtracted before rounding to float32."""
    gain: float
    fill: float
    """What a missing value counts for."""
    period: float
    comparison: int
    has_gaps: bool
    """Whether some sample lacks the value, which boxes do not show."""


class Segment(Struct):
    """The places that were put in k-d order together. A run that is in no segment has zeros."""

    start: int
    stop: int


class Blocks(NamedTuple):
    """The places from `first`, which begins a run."""

    values: Array
    """float32 [blocks, scalars, BLOCK], less the origin."""
    members: Array
    """int32 [blocks, BLOCK]: the low bits of each sample's sequence number."""
    boxes: Array
    """float32 [runs, scalars, 2, BLOCK]: the two corners of each block of a run."""
    covers: Array
    """The same for the runs themselves, BLOCK at a time."""
    segments: Structs[Segment]
    """[runs]"""
    columns: Structs[BlockColumn]
    directions: Array
    """float64 [directions, scalars]: the rows of a projection."""
    first: int

    @classmethod
    def empty(cls, columns: Structs[BlockColumn], directions: Array, first: int) -> Blocks:
        values = np.empty((0, len(columns), BLOCK), np.float32)
        boxes = np.empty((0, len(columns), 2, BLOCK), np.float32)
        members = np.empty((0, BLOCK), np.int32)
        return cls(values, members, boxes, boxes, Segment.empty(0), columns, directions, first)

    @property
    def end(self) -> int:
        return self.first + BLOCK * min(len(self.values), BLOCK * len(self.boxes))

    def moved(self, first: int, filled: int, needed: int) -> Blocks:
        """With the places from `first` to `filled` kept, and room to beyond `needed`."""
        spare = min(RUN // 4, needed)

        def move(array: Any, unit: int) -> Any:
            start, stop = (first - self.first) // unit, -((self.first - filled) // unit)
            return slide(array, start, stop, (needed + spare - first) // unit + 1)

        boxes, runs = move(self.boxes, RUN), np.arange(-((first - filled) // RUN))
        covers = aligned_empty((len(boxes) // BLOCK + 1, *boxes.shape[1:]), np.float32)
        before = runs + (first - self.first) // RUN
        covers[:] = 0
        covers[runs // BLOCK, ..., runs % BLOCK] = self.covers[before // BLOCK, ..., before % BLOCK]
        values, members = move(self.values, BLOCK), move(self.members, BLOCK)
        segments = move(self.segments, RUN)
        return Blocks(
            values, members, boxes, covers, segments, self.columns, self.directions, first
        )


@spliced
def _draw_boxes(blocks: Blocks, block: int, written: np.uint64) -> None:
    """Draw a block's box around its `written` lanes, and widen the box of its run to match."""
    run, lane = block // BLOCK, block % BLOCK
    boxes, covers = blocks.boxes[run], blocks.covers[run // BLOCK]
    for column in range(len(boxes)):
        values = load(blocks.values[block, column], 0, BLOCK)
        if written & ~bits(values == values):
            blocks.columns[column].has_gaps = True
        low, high = lowest(lesser(values, np.inf)), -lowest(lesser(values * -1, np.inf))
        boxes[column, _LOW, lane], boxes[column, _HIGH, lane] = low, high
        cover = covers[column, :, run % BLOCK]
        cover[_LOW] = min(low, cover[_LOW]) if lane else low
        cover[_HIGH] = max(high, cover[_HIGH]) if lane else high


@helper
def write_blocks(
    samples: WindowColumns, blocks: Blocks, start: int, stop: int, order: Array
) -> None:
    """Fill these places with the samples `start + order`, or in order if that is empty."""
    place = start
    while place < stop:
        block = (place - blocks.first) // BLOCK
        values, members = blocks.values[block], blocks.members[block]
        if place % BLOCK == 0:
            store(members, 0, count_from(place, BLOCK))
            for column in range(len(values)):
                store(values[column], 0, repeat(np.float32(np.nan), BLOCK))
            segment = blocks.segments[block // BLOCK]
            segment.start = segment.stop = 0
        written = np.uint64(0)
        for lane in range(
            np.uint64(place % BLOCK), np.uint64(min(BLOCK, place % BLOCK + stop - place))
        ):
            members[lane] = seq = start + order[place - start] if len(order) else place
            place += 1
            if seq >= samples.base:  # or else evicted
                written |= np.uint64(1) << lane
                scalars = samples.scalars[np.uint64(seq - samples.base)]
                for column in range(len(values)):
                    values[column, lane] = scalars[column] - blocks.columns[column].origin
        _draw_boxes(blocks, block, written)
