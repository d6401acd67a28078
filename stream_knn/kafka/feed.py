"""A feed is one input partition as the worker reads it. This module merges feeds, with no I/O.

1. The merge takes the earliest head, again and again: labels first on a tie, then by the order of
   the feeds. That equals a stable sort by `Rows.order`, which NumPy does at once.
2. A row is ready once its place is final and the feed's lookahead behind it is decoded. At the end
   of a partition all rows are ready, and a feed whose share of memory is full readies its oldest.
3. The merge waits for a feed that has more messages and no ready row, and for no other.
4. A feed of labels that is not waited for, yet may not be at its end, holds the watermark.
5. When outcomes catch up in a burst, one partition's share may come before the others'. So those
   are not taken to be at their end until they have been asked again, a moment later.
"""

import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_knn.batch import Transit
from stream_knn.kafka.outlook import LOOKAHEAD, Awaited, LabelClock, Outlook, label_rows
from stream_knn.kafka.placing import FIRST_PLACE, place
from stream_knn.kafka.read_ahead import CHUNK, ReadAhead
from stream_knn.kafka.rows import Rows
from stream_knn.kafka.unpacking import Listed, Packed, Record

NEVER: Final = sys.maxsize  # the answering cursor of a partition that another worker answers

# A step's messages live on while the engine and the publisher have it, and three can be under way.
STEP_BYTES: Final = 16 << 20
# A feed decodes before its ready rows run out, or each feed in turn would cause a tiny step.
_LOW_ROWS: Final = CHUNK // 4
# A burst is so many labels at once, which carry their partition's clock on by so many seconds.
_BURST_LABELS: Final = 4
_BURST_SECONDS: Final = 60.0
# A producer's batches for the other partitions arrive within this long, unless it is retrying.
SETTLE_SECONDS: Final = 0.25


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


class Contents(NamedTuple):
    """What a partition can carry."""

    labels: bool
    deadline_labels: bool
    """Whether its labels can show that an item was on time."""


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
    """The partition's last stable offset, as last heard: the end of what can be read."""
    high_watermark: int | None = None
    """Past `end` while a transaction is open. None unless a recent fetch has told it."""
    is_stale: bool = False
    """Whether `end` is older than other feeds' messages, because fetching was paused."""
    asked_at: float = -np.inf
    """By the monotonic clock, when the last fetch that the broker answered was sent."""
    grew_at: float = -np.inf
    """When messages last came that were not yet there when this feed began."""
    burst_at: float = -np.inf
    """`grew_at` of the last burst."""
    is_settling: bool = False
    """Whether it must be asked again, because another partition of its topic has had a burst."""
    contents: Contents | None = None
    """None until the decoder has met this feed."""
    read_ahead: ReadAhead = field(default_factory=ReadAhead)
    rows: Rows | None = None
    """Decoded, and waiting for their turn."""
    failures: list[Failure] = field(default_factory=list)
    awaited: Awaited | None = None
    """The labels among `rows`, if they are deadline labels."""
    _label_clock: LabelClock = field(default_factory=LabelClock)
    _unready_count: int = 0
    """The last rows, which must wait for more of the partition to be decoded."""
    _untimed_count: int = 0
    """The last rows, which are tombstones with no timed row behind them."""

    @property
    def fetched(self) -> deque[Packed | Listed]:
        """The responses that are not yet decoded to their end."""
        return self.read_ahead.responses

    @property
    def has_unread(self) -> bool:
        """Whether messages are known to follow `rows`."""
        return bool(self.fetched) or self.fetched_to < self.end

    @property
    def has_more(self) -> bool:
        """Whether the merge must reckon with messages after `rows`."""
        return self.is_stale or self.is_settling or self.has_unread

    @property
    def wants_decoding(self) -> bool:
        is_low = len(self.rows or ()) - self._unready_count < _LOW_ROWS
        return is_low and bool(self.fetched) and not self.read_ahead.is_full

    @property
    def is_starved(self) -> bool:
        """Whether the merge is waiting for the broker to send more of this partition."""
        return not self.fetched and self.has_more and not self.ready_count()

    @property
    def watermark(self) -> float:
        """Labels from this time on may exist that cannot be read yet."""
        if self.contents is not None and not self.contents.labels:
            return np.inf
        if self.high_watermark is not None:
            is_idle = self.fetched_to >= self.high_watermark and not self.is_stale
            if is_idle or self.has_unread:
                return np.inf
        return self._label_clock.read()

    def receive(
        self, records: Packed | Sequence[Record], position: int, end: int, high_watermark: int
    ) -> None:
        """Take a fetch's committed messages, the offset to fetch next, and the partition's ends."""
        if records:
            self.fetched.append(records if isinstance(records, Packed) else Listed(records))
        self.fetched_to, self.end = position, max(self.end, end)
        self.high_watermark, self.is_stale = high_watermark, False

    def lose_touch(self) -> None:
        """Note that a fetch failed or is overdue, so the partition may have grown unseen."""
        self.high_watermark = None

    def accept(self, rows: Rows) -> None:
        """Add the rows of the next chunk, and place all rows again in the light of them."""
        assert self.contents is not None
        if not len(rows):
            return
        if self.contents.labels and len(labels := label_rows(rows.batch)):
            gain = self._label_clock.update(rows.batch, rows.timestamps, labels)
            if self.contents.deadline_labels:
                if len(labels) >= _BURST_LABELS and gain > _BURST_SECONDS:
                    self.burst_at = self.grew_at
                new = Awaited.among(rows.batch, rows.offsets, labels)
                self.awaited = Awaited.join([self.awaited, new]) if self.awaited else new
        self.rows = rows = rows if self.rows is None else Rows.join([self.rows, rows])
        rows.order, final_count, timed_count = place(rows.batch, rows.timestamps)
        lookahead = LOOKAHEAD if self.contents.deadline_labels else 0
        self._unready_count = max(len(rows) - final_count, lookahead)
        self._untimed_count = len(rows) - timed_count

    def ready_count(self) -> int:
        """How many of the first rows may be handed over."""
        if (rows := self.rows) is None:
            return 0
        if not self.has_more:
            return len(rows)
        if len(rows) > self._unready_count or not self.read_ahead.is_full:
            return max(0, len(rows) - self._unready_count)
        return int(rows.offsets.searchsorted(self.read_ahead.first_chunk_end))

    def hasten_tombstones(self) -> None:
        """With no room to see what follows the last tombstones, let them wait for nothing."""
        if self.rows is not None and self._untimed_count and self.read_ahead.is_full:
            order, timed_count = self.rows.order, max(0, len(self.rows) - self._untimed_count)
            if self.has_more:
                order[timed_count:] = order[timed_count - 1] if timed_count else FIRST_PLACE

    def take(self, count: int, outlook: Outlook) -> Piece | None:
        """Hand over the first `count` rows, and whatever unusable lies before the next one."""
        taken, mark = None, self.cursor.mark
        if count and self.rows is not None:
            is_all = count == len(self.rows)
            taken, self.rows = (self.rows, None) if is_all else self.rows.split(count)
            taken.outlook, last = outlook, taken.records[-1]
            mark = (last.offset, last.timestamp)
        if self.rows is not None:
            offset = int(self.rows.offsets[0])
        elif self.fetched:
            offset = max(self.cursor.offset, self.read_ahead.unpacked_to)
        else:  # Transaction markers and compaction leave offsets that hold no message.
            offset = self.fetched_to
        if offset == self.cursor.offset and taken is None:  # one tombstone may give two rows
            return None
        self.cursor = Cursor(offset, mark, self.cursor.rebirths)
        self.read_ahead.release(offset)
        self.awaited = self.awaited.from_offset(offset) if self.awaited else None
        passed = bisect_left(self.failures, offset, key=lambda failure: failure.record.offset)
        failures, self.failures = self.failures[:passed], self.failures[passed:]
        return Piece(self.partition, taken, failures, self.cursor, offset > self.answer_from)


def take_step(feeds: Sequence[Feed]) -> list[Piece]:
    """Take the ready rows that no message still to come can precede, up to `STEP_BYTES`."""
    _await_bursts(feeds)
    for feed in feeds:
        feed.hasten_tombstones()
    counts = _within_step_bytes(feeds, _mergeable_counts(feeds))
    outlook = Outlook(
        min((feed.watermark for feed in feeds), default=np.inf),
        [feed.awaited for feed in feeds if feed.awaited],
    )
    pieces = [feed.take(count, outlook) for feed, count in zip(feeds, counts, strict=True)]
    return [piece for piece in pieces if piece]


def _await_bursts(feeds: Sequence[Feed]) -> None:
    """A feed that is out of touch is not waited for. It holds the watermark instead."""
    bursting = [feed for feed in feeds if feed.burst_at > -np.inf]
    for feed in feeds if bursting else ():
        siblings = (each for each in bursting if each.partition.topic == feed.partition.topic)
        latest = max((each.burst_at for each in siblings if each is not feed), default=-np.inf)
        is_early = feed.asked_at < latest + SETTLE_SECONDS
        feed.is_settling = is_early and feed.high_watermark is not None


def _mergeable_counts(feeds: Sequence[Feed]) -> list[int]:
    counts = [feed.ready_count() for feed in feeds]
    limits = [
        (int(feed.rows.order[count - 1]) if count and feed.rows else -NEVER, rank)
        for rank, (feed, count) in enumerate(zip(feeds, counts, strict=True))
        if feed.has_more
    ]
    if not limits:
        return counts
    last_place, last_rank = min(limits)
    return [
        int(feed.rows.order[:count].searchsorted(last_place + (rank <= last_rank)))
        if feed.rows
        else 0
        for rank, (feed, count) in enumerate(zip(feeds, counts, strict=True))
    ]


def _within_step_bytes(feeds: Sequence[Feed], counts: list[int]) -> list[int]:
    """Cut a step short where its rows, each of its feed's mean size, reach `STEP_BYTES`."""
    sizes = [feed.read_ahead.held / len(feed.rows) if feed.rows else 0.0 for feed in feeds]
    if sum(size * count for size, count in zip(sizes, counts, strict=True)) <= STEP_BYTES:
        return counts
    places = [feed.rows.order[:n] for feed, n in zip(feeds, counts, strict=True) if feed.rows]
    ranks = np.repeat(np.arange(len(feeds)), counts)[np.concatenate(places).argsort(kind="stable")]
    kept = 1 + np.take(sizes, ranks).cumsum().searchsorted(STEP_BYTES)
    return list(map(int, np.bincount(ranks[:kept], minlength=len(feeds))))


def transit_of(step: Sequence[Piece], rows: Rows) -> Transit:
    """What goes to an engine beside `rows`, its share of a step."""
    outlook = next(piece.rows.outlook for piece in step if piece.rows is not None)
    assert outlook is not None
    awaited = Awaited.join(outlook.awaited)
    return Transit(rows.timestamps, outlook.watermark, awaited.ids, awaited.times)
