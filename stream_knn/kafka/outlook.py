"""What the worker knows of labels that the engine has not had, so that none is taken for late."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import OUTCOME, SAMPLE, Batch
from stream_knn.engine.clock import CLOCK_MEMORY, Clock, advance_all
from stream_knn.jit.hashmap import hash_ids

# With a deadline target, this many rows are decoded behind a label before it is applied. It covers
# a backfill behind newer outcomes, and costs a few megabytes a partition.
LOOKAHEAD: Final = 4096


class Awaited(NamedTuple):
    """The labels of one partition that are decoded and not applied. The arrays never change."""

    offsets: Array
    ids: Array
    """int64 [n]: their `hash_ids`."""
    times: Array

    @staticmethod
    def among(batch: Batch, offsets: Array, labels: Array) -> "Awaited":
        """`labels` are the rows that `label_rows` found."""
        ids = np.fromiter(hash_ids(batch.ids[labels]), np.uint64, len(labels))
        return Awaited(offsets[labels], ids.view(np.int64), batch.label_time[labels])

    @staticmethod
    def join(parts: Sequence["Awaited"]) -> "Awaited":
        if len(parts) <= 1:
            return parts[0] if parts else _NONE_AWAITED
        return Awaited(*map(np.concatenate, zip(*parts, strict=True)))

    def from_offset(self, offset: int) -> "Awaited | None":
        if offset > self.offsets[-1]:
            return None
        first = self.offsets.searchsorted(offset)
        return Awaited(self.offsets[first:], self.ids[first:], self.times[first:])


_NONE_AWAITED: Final = Awaited(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class Outlook(NamedTuple):
    """All the feeds as a step found them. The engine's thread reads this in place of the feeds."""

    watermark: float
    awaited: list[Awaited]


def label_rows(batch: Batch) -> Array:
    is_label = (batch.roles == OUTCOME) | (batch.roles == SAMPLE)
    return np.flatnonzero(is_label & ~np.isnan(batch.label_time))


class LabelClock:
    """How far the labels of one partition have come."""

    def __init__(self) -> None:
        self._clock, self._highest = Clock.new(), -np.inf

    def update(self, batch: Batch, timestamps: Array, labels: Array) -> float:
        """Returns how far that takes it past its highest reading so far.

        A label cannot have become known after it was written, so its timestamp caps it.
        """
        last = labels[-CLOCK_MEMORY:]
        advance_all(self._clock, np.fmin(batch.label_time[last], timestamps[last]))
        before, self._highest = self._highest, max(self._highest, self.read())
        return self._highest - before if self._highest > before else 0.0

    def read(self) -> float:
        return float(self._clock["reading"].item())
