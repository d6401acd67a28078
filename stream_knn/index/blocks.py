"""The exact index's copy of the window: float32 blocks of samples, under two levels of boxes.

Each sample has a *place*. It starts as the sample's sequence number, and sealing a segment
shuffles the places within it. BLOCK places make a block, and BLOCK blocks a run.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.index.window import Rows, aligned_empty, slide
from stream_knn.kernel import inline, inner
from stream_knn.lanes import count_from, repeat, store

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
def _stretch(boxes: Array, lane: int, column: int, value: np.float32) -> None:
    low, high = boxes[column, LOW, lane], boxes[column, HIGH, lane]
    boxes[column, LOW, lane] = value if value < low else low
    boxes[column, HIGH, lane] = value if value > high else high


@inner
def write(rows: Rows, blocks: Blocks, start: int, stop: int, order: Array) -> None:
    """Fill these places with the samples `start + order`, or in order if that is empty."""
    unit, rules = np.uint64(BLOCK), blocks.rules
    for place in range(start, stop):
        at = np.uint64(place - blocks.first)
        block, run = at // unit, at // unit // unit
        values, boxes, covers = blocks.values[block], blocks.boxes[run], blocks.covers[run // unit]
        if at % unit == 0:
            store(blocks.members[block], 0, count_from(place, BLOCK))
            for column in range(len(values)):
                store(values[column], 0, repeat(np.float32(0), BLOCK))
                boxes[column, LOW, block % unit], boxes[column, HIGH, block % unit] = (
                    np.inf,
                    -np.inf,
                )
                if block % unit == 0:
                    covers[column, LOW, run % unit], covers[column, HIGH, run % unit] = (
                        np.inf,
                        -np.inf,
                    )
            blocks.segments[run, 0] = blocks.segments[run, 1] = 0
        seq = start + order[place - start] if len(order) else place
        blocks.members[block, at % unit] = seq
        for column in range(len(values) if seq >= rows.base else 0):
            value = np.float32(
                rows.scalars[np.uint64(seq - rows.base), column] - rules[ORIGIN, column]
            )
            values[column, at % unit] = value
            _stretch(boxes, block % unit, column, value)
            _stretch(covers, run % unit, column, value)
            if value != value:
                rules[HAS_GAPS, column] = True
