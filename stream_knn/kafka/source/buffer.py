"""Holds one input partition's messages from their fetch until the merge takes them, with no I/O.

A decoded message is a *row*. A row is *ready* once its place in the merge is final and, with a
deadline target, `LOOKAHEAD` rows behind it are decoded. At the end of the partition every row is
ready. A buffer whose share of memory is full makes its oldest rows ready, to get room.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.batch import ASK, HOLD, Batch
from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.messages import Failure
from stream_knn.kafka.source.awaited_labels import AwaitedLabels, LabelClock, label_rows
from stream_knn.kafka.source.merge_order import FIRST_PLACE, merge_order
from stream_knn.kafka.source.read_ahead import CHUNK_MESSAGES, ReadAhead
from stream_knn.kafka.source.record_batches import RecordBatches
from stream_knn.kafka.topology import Contents

# This covers a backfill behind newer outcomes, and costs a few megabytes a partition.
LOOKAHEAD: Final = 4096
# A buffer decodes before its ready rows run out, or each in turn would cause a tiny step.
_LOW_ROWS: Final = CHUNK_MESSAGES // 4
# A burst is so many labels at once, which carry their partition's clock on by so many seconds.
_BURST_LABELS: Final = 4
_BURST_SECONDS: Final = 60.0


@dataclass(slots=True)
class DecodedRecords:
    """Usable messages, as rows. A message that has milestones gives several."""

    batch: Batch
    records: Array
    """object [n], of KafkaRecord."""
    offsets: Array
    timestamps: Array
    """float64 [n]: Kafka's timestamps in seconds, and NaN where a message has none."""
    order: Array
    """int64 [n]: the places in the merge."""

    def __len__(self) -> int:
        return len(self.offsets)

    def _columns(self) -> tuple[Array, ...]:
        return self.records, self.offsets, self.timestamps, self.order

    def take(self, at: Array | slice) -> DecodedRecords:
        return DecodedRecords(self.batch.take(at), *(column[at] for column in self._columns()))

    def failure(self, partition: TopicPartition, row: int, cause: str) -> Failure:
        role = self.batch.roles[row]
        is_query = bool(role <= ASK and role != HOLD)
        return Failure(partition, self.records[row], cause, self.batch.ids[row], is_query)

    @staticmethod
    def concatenate(parts: Sequence[DecodedRecords]) -> DecodedRecords:
        columns = zip(*(part._columns() for part in parts), strict=True)
        batch = Batch.concatenate([part.batch for part in parts])
        return DecodedRecords(batch, *map(np.concatenate, columns))


class PartitionSlice(NamedTuple):
    """What one buffer gives to one step of the merge."""

    partition: TopicPartition
    rows: DecodedRecords | None
    failures: list[Failure]
    cursor: Cursor
    """Where the buffer stands after this slice."""
    reply_from: int


@dataclass(slots=True)
class PartitionBuffer:
    partition: TopicPartition
    cursor: Cursor
    """Everything below it has left in a slice."""
    reply_from: int
    """The replying offset when it was made. This worker replies for everything from there on."""
    end: int
    """The partition's last stable offset, as last heard: the end of what can be read."""
    contents: Contents = field(default_factory=Contents)
    high_watermark: int | None = None
    """Past `end` while a transaction is open. None unless a recent fetch has told it."""
    is_paused: bool = False
    """Whether fetching was paused, so that `end` may be older than other partitions' messages."""
    asked_at: float = -np.inf
    """By the monotonic clock, when the last fetch that the broker answered was sent."""
    grew_at: float = -np.inf
    """When messages last came that lie past `first_end`, and so are no part of a backlog."""
    burst_at: float = -np.inf
    """`grew_at` of the last burst."""
    awaits_burst: bool = False
    """Whether it must be asked again, because another partition of its topic has had a burst."""
    starved_since: float = np.inf
    rows: DecodedRecords | None = None
    failures: list[Failure] = field(default_factory=list)
    awaited: AwaitedLabels | None = None
    """The labels and cancels among `rows`, if the config has a deadline target."""
    first_end: int = field(init=False)
    fetched_to: int = field(init=False)
    read_ahead: ReadAhead = field(init=False)
    _label_clock: LabelClock = field(default_factory=LabelClock)
    _unready_count: int = 0
    """The last rows, which must wait for more of the partition to be decoded."""
    _untimed_count: int = 0
    """The last rows, which are tombstones with no timed row behind them."""

    def __post_init__(self) -> None:
        self.first_end, self.fetched_to = self.end, self.cursor.offset
        self.read_ahead = ReadAhead(self.contents.width)

    @property
    def has_unread(self) -> bool:
        """Whether messages are known to follow `rows`."""
        return bool(self.read_ahead.responses) or self.fetched_to < self.end

    @property
    def has_more(self) -> bool:
        """Whether the merge must reckon with messages after `rows`."""
        return self.is_paused or self.awaits_burst or self.has_unread

    @property
    def wants_decoding(self) -> bool:
        is_low = len(self.rows or ()) - self._unready_count < _LOW_ROWS
        return is_low and bool(self.read_ahead.responses) and not self.read_ahead.is_full

    @property
    def has_work(self) -> bool:
        """Whether it can give the merge anything without another fetch."""
        return bool(self.read_ahead.responses or self.ready_count())

    @property
    def is_starved(self) -> bool:
        return self.fetched_to < self.end and not self.has_work

    @property
    def watermark(self) -> float:
        """Labels from this time on may exist that cannot be read yet."""
        if not self.contents.labels:
            return np.inf
        if self.high_watermark is not None:
            is_idle = self.fetched_to >= self.high_watermark and not self.is_paused
            if is_idle or self.has_unread:
                return np.inf
        return self._label_clock.read()

    def receive(self, batches: RecordBatches, end: int, high_watermark: int) -> None:
        """Take what a fetch brought, and the partition's ends as the broker gave them."""
        if batches.position > self.fetched_to:
            self.read_ahead.responses.append(batches)
            self.fetched_to, self.starved_since = batches.position, np.inf
        self.end, self.high_watermark, self.is_paused = max(self.end, end), high_watermark, False

    def doubt_end(self) -> None:
        """Note that a fetch failed or is overdue, so the partition may have grown unseen."""
        self.high_watermark = None

    def append(self, rows: DecodedRecords) -> None:
        """Add the rows of the next chunk, which may change the places of those before."""
        if not len(rows):
            return
        contents = self.contents
        if contents.labels and len(labels := label_rows(rows.batch)):
            gain = self._label_clock.update(rows.batch, rows.timestamps, labels)
            if contents.deadline_labels and len(labels) >= _BURST_LABELS and gain > _BURST_SECONDS:
                self.burst_at = self.grew_at
        looks_ahead = contents.deadline_labels or contents.deadline_cancels
        if looks_ahead and (new := AwaitedLabels.among(rows.batch, rows.offsets)):
            self.awaited = new.concatenate([self.awaited, new]) if self.awaited else new
        self.rows = rows = rows.concatenate([self.rows, rows]) if self.rows else rows
        rows.order, final_count, timed_count = merge_order(
            rows.batch, rows.offsets, rows.timestamps
        )
        lookahead = LOOKAHEAD if looks_ahead else 0
        self._unready_count = max(len(rows) - final_count, lookahead)
        self._untimed_count = len(rows) - timed_count

    def ready_count(self) -> int:
        if (rows := self.rows) is None:
            return 0
        if not self.has_more:
            return len(rows)
        if len(rows) > self._unready_count or not self.read_ahead.is_full:
            return max(0, len(rows) - self._unready_count)
        return int(rows.offsets.searchsorted(self.read_ahead.first_chunk_end))

    def hasten_tombstones(self) -> None:
        """With no room to see what follows the last tombstones, let them wait for nothing."""
        if self.rows and self._untimed_count and self.read_ahead.is_full and self.has_more:
            order, timed_count = self.rows.order, max(0, len(self.rows) - self._untimed_count)
            order[timed_count:] = order[timed_count - 1] if timed_count else FIRST_PLACE

    def take(self, count: int) -> PartitionSlice | None:
        """Hand over the first `count` rows, and the failures that lie before the next one."""
        taken, fingerprint = None, self.cursor.fingerprint
        if count and (rows := self.rows):
            taken, self.rows = rows, None
            if count < len(rows):
                taken, self.rows = rows.take(slice(count)), rows.take(slice(count, None))
                # The parts share an array, through which each would keep the other's messages.
                taken.records = taken.records.copy()
                rows.records[:count] = None
            fingerprint = (taken.records[-1].offset, taken.records[-1].timestamp)
        if self.rows is not None:
            offset = int(self.rows.offsets[0])
        elif self.read_ahead.responses:
            offset = max(self.cursor.offset, self.read_ahead.unpacked_to)
        else:  # Transaction markers and compaction leave offsets that hold no message.
            offset = self.fetched_to
        if offset == self.cursor.offset and taken is None:  # One message may give several rows.
            return None
        self.cursor = Cursor(offset, fingerprint, self.cursor.topic_epoch)
        self.read_ahead.release(offset)
        self.awaited = self.awaited.from_offset(offset) if self.awaited else None
        passed = bisect_left(self.failures, offset, key=lambda failure: failure.record.offset)
        failures, self.failures = self.failures[:passed], self.failures[passed:]
        return PartitionSlice(self.partition, taken, failures, self.cursor, self.reply_from)
