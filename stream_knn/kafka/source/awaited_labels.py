"""Tracks labels and cancels on their way to the engine, so that it takes no such item for late."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import CANCEL, OUTCOME, SAMPLE, Batch
from stream_knn.engine.clock import CLOCK_MEMORY, Clock, advance_all
from stream_knn.event_time import event_times
from stream_knn.jit.hashmap import hash_ids


class AwaitedLabels(NamedTuple):
    """One partition's labels and cancels that are decoded and not applied. They never change."""

    offsets: Array
    ids: Array
    """int64 [n]: their `hash_ids`."""
    times: Array

    @staticmethod
    def among(batch: Batch, offsets: Array) -> AwaitedLabels | None:
        times = np.where(batch.roles == CANCEL, event_times(batch), batch.label_time)
        closes = (batch.roles >= SAMPLE) & (batch.roles <= CANCEL)
        if not len(rows := np.flatnonzero(closes & ~np.isnan(times))):
            return None
        ids = np.fromiter(hash_ids(batch.ids[rows]), np.uint64, len(rows))
        return AwaitedLabels(offsets[rows], ids.view(np.int64), times[rows])

    @staticmethod
    def concatenate(parts: Sequence[AwaitedLabels]) -> AwaitedLabels:
        if len(parts) <= 1:
            return parts[0] if parts else _NONE_AWAITED
        return AwaitedLabels(*map(np.concatenate, zip(*parts, strict=True)))

    def from_offset(self, offset: int) -> AwaitedLabels | None:
        if offset > self.offsets[-1]:
            return None
        first = self.offsets.searchsorted(offset)
        return AwaitedLabels(self.offsets[first:], self.ids[first:], self.times[first:])


_NONE_AWAITED: Final = AwaitedLabels(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


def label_rows(batch: Batch) -> Array:
    is_label = (batch.roles == OUTCOME) | (batch.roles == SAMPLE)
    return np.flatnonzero(is_label & ~np.isnan(batch.label_time))


class LabelClock:
    """The event time that one partition's labels have reached: its watermark, if in doubt."""

    def __init__(self) -> None:
        self._clock, self._highest = Clock.new(), -np.inf

    def update(self, batch: Batch, timestamps: Array, labels: Array) -> float:
        """Take in the rows `labels`. Returns how far they take the clock past its highest reading.

        A label cannot have become known after it was written, so its timestamp caps it.
        """
        last = labels[-CLOCK_MEMORY:]
        advance_all(self._clock, np.fmin(batch.label_time[last], timestamps[last]))
        before, self._highest = self._highest, max(self._highest, self.read())
        return self._highest - before if self._highest > before else 0.0

    def read(self) -> float:
        return float(self._clock["reading"].item())
