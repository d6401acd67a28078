"""A feed is one input partition as the worker reads it. This module merges feeds, with no I/O.

The rule is to take the earliest head, again and again: labels first on a tie, then by the order of
the feeds. That equals a stable sort by each partition's running maximum, which NumPy does at once.
"""

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_knn.batch import ASK, FORGET, Array, Batch, Transit
from stream_knn.kafka.unpacking import Record
from stream_knn.kernel import kernel
from stream_knn.records.values import as_floats

NEVER: Final = sys.maxsize  # the answering cursor of a partition that another worker answers

# Messages decoded at a time: enough to hide the cost of each call, few enough to stay in cache.
CHUNK: Final = 4096
_MAX_UNPLACED: Final = 16 * CHUNK  # a longer run of tombstones goes by its Kafka timestamps
_EARLIEST: Final = -1e12  # seconds; keeps microseconds within an int64


class Cursor(NamedTuple):
    """How far a shard has learned from a partition."""

    offset: int
    """The next offset to apply."""
    mark: tuple[int, int] | None = None
    """The offset and timestamp of a message that was read, by which to recognize the topic."""
    rebirths: int = 0
    """How often the topic was found recreated, so that ids made from offsets never repeat."""


class Failure(NamedTuple):
    """A message that cannot be used."""

    partition: TopicPartition
    record: Record
    cause: str
    id: str | None
    is_query: bool


@dataclass(slots=True)
class Rows:
    """Usable messages, as columns."""

    batch: Batch
    records: Array
    """object [n], of Record."""
    offsets: Array
    order: Array
    """int64 [n]: the place in the merge. It never decreases within a partition."""
    owed: Array
    """bool [n]: this worker owes the prediction, or the dead letter."""

    def __len__(self) -> int:
        return len(self.offsets)

    def take(self, at: Array | slice) -> "Rows":
        columns = (self.records, self.offsets, self.order, self.owed)
        return Rows(self.batch.take(at), *(column[at] for column in columns))

    @staticmethod
    def merge(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        rows = Rows.join(parts)
        return rows.take(rows.order.argsort(kind="stable"))

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*((p.records, p.offsets, p.order, p.owed) for p in parts), strict=True)
        batch = Batch.concatenate([part.batch for part in parts])
        return Rows(batch, *map(np.concatenate, columns))


def timestamps_of(records: Sequence[Record] | Array) -> Array:
    """In seconds."""
    return as_floats([record.timestamp for record in records]) / 1000


def merge_order(batch: Batch, timestamps: Array) -> Array:
    """`Rows.order`: twice the event time in microseconds, plus one for a query.

    A tombstone has only its Kafka timestamp, which in a backfill is far ahead of the events. So
    that it holds up nothing behind it, it comes no later than the next message that has a time.
    """
    order = np.empty(len(timestamps), np.int64)
    _place(_event_times(batch), timestamps, batch.roles, order)
    return order


@kernel
def _place(times: Array, timestamps: Array, roles: Array, order: Array) -> None:
    """times, timestamps: float64 [n]. roles: uint8 [n]. order: int64 [n], to be filled."""
    following = NEVER
    for row in range(len(order) - 1, -1, -1):
        is_timed = not np.isnan(times[row])
        seconds = max(times[row] if is_timed else timestamps[row], _EARLIEST)
        place = np.int64(np.rint(seconds * 1e6)) * 2 + (roles[row] <= ASK)
        following = place if is_timed else following
        order[row] = min(place, following)
    for row in range(1, len(order)):
        order[row] = max(order[row], order[row - 1])


def _event_times(batch: Batch) -> Array:
    return np.where((batch.roles <= ASK) | np.isnan(batch.label_time), batch.time, batch.label_time)


class Piece(NamedTuple):
    """What one feed gives to one step of the merge."""

    partition: TopicPartition
    rows: Rows | None
    failures: list[Failure]
    """Only those that this worker owes a dead letter."""
    cursor: Cursor
    """Where the feed stands after this piece."""
    advances_group: bool
    """Whether the group's cursor moves to `cursor` once the replies are delivered."""


@dataclass(slots=True)
class Feed:
    partition: TopicPartition
    cursor: Cursor
    """Everything below it has left in a piece."""
    answer_from: int
    """The group's cursor when this feed began; `NEVER` if the partition is another worker's."""
    fetched_to: int
    end: int
    """The partition's end offset, as last heard."""
    fetched: deque[list[Record]] = field(default_factory=deque)
    """Fetched and not yet decoded, one list for each response."""
    rows: Rows | None = None
    """Decoded, and waiting for their turn."""
    unplaced: Rows | None = None
    """Tombstones after `rows`, whose place depends on a message that is yet to be decoded."""
    failures: list[Failure] = field(default_factory=list)
    is_stale: bool = False
    """Whether `end` is older than other feeds' messages, because fetching was paused."""

    @property
    def has_more(self) -> bool:
        """Whether messages follow `rows`, or may."""
        return bool(self.fetched) or self.is_stale or self.fetched_to < self.end

    @property
    def wants_decoding(self) -> bool:
        return self.rows is None and bool(self.fetched)

    @property
    def is_starved(self) -> bool:
        """Whether the merge is waiting for the broker to send more of this partition."""
        return self.rows is None and not self.fetched and self.has_more

    def next_chunk(self) -> list[Record]:
        records = self.fetched.popleft()
        while self.fetched and len(records) < CHUNK:
            records += self.fetched.popleft()
        if len(records) > CHUNK:
            self.fetched.appendleft(records[CHUNK:])
            del records[CHUNK:]
        return records

    def accept(self, rows: Rows) -> None:
        """Take the rows of the next chunk, once the last one's are gone."""
        if self.unplaced is not None:
            rows, self.unplaced = Rows.join([self.unplaced, rows]), None
            rows.order = merge_order(rows.batch, timestamps_of(rows.records))
        if self.has_more and len(rows) and rows.batch.roles[-1] == FORGET:
            placed = 1 + np.flatnonzero(~np.isnan(_event_times(rows.batch))).max(initial=-1)
            if 0 < len(rows) - placed <= _MAX_UNPLACED:
                rows, self.unplaced = rows.take(slice(placed)), rows.take(slice(placed, None))
        self.rows = rows if len(rows) else None

    def take(self, count: int) -> Piece | None:
        """Hand over the first `count` rows, and whatever unusable lies before the next one."""
        taken, mark = None, self.cursor.mark
        if count and self.rows is not None:
            if count == len(self.rows):
                taken, self.rows = self.rows, None
            else:
                taken, self.rows = self.rows.take(slice(count)), self.rows.take(slice(count, None))
            last = taken.records[-1]
            mark = (last.offset, last.timestamp)
        if (rest := self.rows or self.unplaced) is not None:
            offset = int(rest.offsets[0])
        else:  # Transaction markers and compaction leave offsets that hold no message.
            offset = self.fetched[0][0].offset if self.fetched else self.fetched_to
        if offset == self.cursor.offset:
            return None
        self.cursor = Cursor(offset, mark, self.cursor.rebirths)
        failures = [each for each in self.failures if each.record.offset < offset]
        del self.failures[: len(failures)]
        return Piece(self.partition, taken, failures, self.cursor, offset > self.answer_from)


def take_step(feeds: Sequence[Feed]) -> list[Piece]:
    """Take every decoded row that no message still to come can precede."""
    limit: tuple[int, int] | None = None
    for rank, feed in enumerate(feeds):
        if feed.rows is None and not feed.has_more:
            feed.rows, feed.unplaced = feed.unplaced, None
        if feed.has_more or feed.unplaced is not None:
            last = -NEVER if feed.rows is None else int(feed.rows.order[-1])
            limit = min(limit or (last, rank), (last, rank))
    pieces = []
    for rank, feed in enumerate(feeds):
        count = 0 if feed.rows is None else len(feed.rows)
        if feed.rows is not None and limit is not None:
            count = int(feed.rows.order.searchsorted(limit[0] + (rank <= limit[1])))
        if piece := feed.take(count):
            pieces.append(piece)
    return pieces


def transit_of(step: Sequence[Piece], rows: Rows) -> Transit:
    """What goes to an engine beside `rows`, its share of a step."""
    return Transit(timestamps_of(rows.records), np.inf, np.empty(0, np.int64), np.empty(0))
