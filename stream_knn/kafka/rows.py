"""Decoded messages, as the columns that the merge and the shards work on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch
from stream_knn.kafka.outlook import Outlook
from stream_knn.kafka.unpacking import Record
from stream_knn.records.coercion import as_floats


@dataclass(slots=True)
class Rows:
    """Usable messages."""

    batch: Batch
    records: Array
    """object [n], of Record."""
    offsets: Array
    timestamps: Array
    """float64 [n]: see `timestamps_of`."""
    order: Array
    """int64 [n]: the place in the merge. It never decreases within one partition's rows."""
    owed: Array
    """bool [n]: this worker owes the prediction, or the dead letter."""
    outlook: Outlook | None = None
    """Only a piece's rows have it. It hangs here so that it is dropped when they are."""

    def __len__(self) -> int:
        return len(self.offsets)

    def _columns(self) -> tuple[Array, Array, Array, Array, Array]:
        return self.records, self.offsets, self.timestamps, self.order, self.owed

    def take(self, at: Array | slice) -> "Rows":
        records, offsets, timestamps, order, owed = (column[at] for column in self._columns())
        return Rows(self.batch.take(at), records, offsets, timestamps, order, owed)

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """The first `count` rows and the rest, which replace these."""
        first, rest = self.take(slice(count)), self.take(slice(count, None))
        # Slices share one array, through which each part would keep the other's messages alive.
        first.records = first.records.copy()
        self.records[:count] = None
        return first, rest

    @staticmethod
    def merge(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        rows = Rows.join(parts)
        return rows.take(rows.order.argsort(kind="stable"))

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*(part._columns() for part in parts), strict=True)
        records, offsets, timestamps, order, owed = map(np.concatenate, columns)
        batch = Batch.concatenate([part.batch for part in parts])
        return Rows(batch, records, offsets, timestamps, order, owed)


def timestamps_of(records: Sequence[Record] | Array) -> Array:
    """Kafka's timestamps in seconds, and NaN where a message has none."""
    seconds: Array = as_floats([record.timestamp for record in records]) / 1000
    seconds[seconds < 0] = np.nan
    return seconds
