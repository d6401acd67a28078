"""Merges the partitions by event time, a *step* at a time, with no I/O.

1. The merge takes the earliest head, again and again: labels first on a tie, then by the order of
   the buffers. That equals a stable sort by place, which NumPy does at once.
2. It waits for a buffer that has more messages and no ready row, and for no other.
3. A partition of labels that is not waited for, yet may not be at its end, holds the watermark.
4. When outcomes catch up in a burst, one partition's share may come before the others'. So those
   are not taken to be at their end until they have been asked again, a moment later.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.batch import ASK, DRY_QUERY, HOLD, OUTCOME, QUERY, Transit
from stream_knn.kafka.cursors import Cursors
from stream_knn.kafka.marks import OffsetMark
from stream_knn.kafka.source.awaited_labels import AwaitedLabels
from stream_knn.kafka.source.buffer import DecodedRecords, PartitionBuffer, PartitionSlice
from stream_knn.kafka.source.merge_order import LAST_PLACE

# A step's messages live on while the engine and the producer have it, and three can be under way.
STEP_BYTES: Final = 16 << 20
# A producer's batches for the other partitions arrive within this long, unless it is retrying.
BURST_WAIT_SECONDS: Final = 0.25

Parts = dict[TopicPartition, DecodedRecords]


class Step(NamedTuple):
    """All that the engine's thread needs, since the buffers go on changing meanwhile."""

    slices: list[PartitionSlice]
    watermark: float
    awaited: list[AwaitedLabels]

    def select(self, shard: int | None, learned: Cursors) -> Parts:
        """Each partition's rows for a shard with these learning cursors, if it follows no items."""
        selected = {
            each.partition: _apply_cursors(each, shard, learned[each.partition].offset)
            for each in self.slices
            if each.partition in learned
        }
        return {partition: rows for partition, rows in selected.items() if rows}

    def below(self, stops: OffsetMark) -> Step:
        """The step without the messages from these offsets on."""
        slices = []
        for each in self.slices:
            stop, rows = stops[each.partition], each.rows
            if each.cursor.offset > stop or (rows and rows.offsets[-1] >= stop):
                rows = rows and rows.take(slice(rows.offsets.searchsorted(stop)))
                each = each._replace(rows=rows or None, cursor=each.cursor._replace(offset=stop))
            slices.append(each)
        return self._replace(slices=slices)

    def merge(self, parts: Parts) -> tuple[DecodedRecords, Transit]:
        """Put selected rows in order. Also returns what the engine must know besides."""
        rows, *others = parts.values()
        if others:
            rows = DecodedRecords.concatenate([rows, *others])
            rows = rows.take(rows.order.argsort(kind="stable"))
        awaited = AwaitedLabels.concatenate(self.awaited)
        return rows, Transit(rows.timestamps, self.watermark, awaited.ids, awaited.times)


def merge_ready(buffers: Sequence[PartitionBuffer]) -> Step | None:
    """Take the ready rows that no message still to come can precede, up to `STEP_BYTES`."""
    _await_bursts(buffers)
    for buffer in buffers:
        buffer.hasten_tombstones()
    counts = _within_step_bytes(buffers, _mergeable_counts(buffers))
    watermark = min((each.watermark for each in buffers), default=np.inf)
    awaited = [each.awaited for each in buffers if each.awaited]
    slices = list(filter(None, map(PartitionBuffer.take, buffers, counts, strict=True)))
    return Step(slices, watermark, awaited) if slices else None


def _await_bursts(buffers: Sequence[PartitionBuffer]) -> None:
    """A partition whose end is in doubt is not waited for. It holds the watermark instead."""
    bursting = [each for each in buffers if each.burst_at > -np.inf]
    for buffer in buffers if bursting else ():
        siblings = (each for each in bursting if each.partition.topic == buffer.partition.topic)
        latest = max((each.burst_at for each in siblings if each is not buffer), default=-np.inf)
        is_early = buffer.asked_at < latest + BURST_WAIT_SECONDS
        buffer.awaits_burst = is_early and buffer.high_watermark is not None


def _mergeable_counts(buffers: Sequence[PartitionBuffer]) -> list[int]:
    """The merge stops at the last ready row of whichever unfinished partition runs out first."""
    counts = [each.ready_count() for each in buffers]
    limits = [
        (int(each.rows.order[counts[at] - 1]) if counts[at] and each.rows else -LAST_PLACE, at)
        for at, each in enumerate(buffers)
        if each.has_more
    ]
    if not limits:
        return counts
    last_place, last_at = min(limits)
    return [
        int(each.rows.order[: counts[at]].searchsorted(last_place + (at <= last_at)))
        if each.rows
        else 0
        for at, each in enumerate(buffers)
    ]


def _within_step_bytes(buffers: Sequence[PartitionBuffer], counts: list[int]) -> list[int]:
    """Cut a step short where its rows, each of its buffer's mean size, reach `STEP_BYTES`."""
    sizes = [each.read_ahead.held / len(each.rows) if each.rows else 0.0 for each in buffers]
    if sum(size * count for size, count in zip(sizes, counts, strict=True)) <= STEP_BYTES:
        return counts
    places = [each.rows.order[: counts[at]] for at, each in enumerate(buffers) if each.rows]
    origins = np.arange(len(counts)).repeat(counts)[np.concatenate(places).argsort(kind="stable")]
    kept = 1 + np.take(sizes, origins).cumsum().searchsorted(STEP_BYTES)
    return list(map(int, np.bincount(origins[:kept], minlength=len(counts))))


def fit_queries(roles: Array, is_new: Array, needs_reply: Array) -> tuple[Array, Array]:
    """Returns the roles for the engine, and bool [n]: the rows that it is to get.

    A query that is new to the engine but needs no reply is held. One that the engine has seen but
    that still needs a reply is a dry query, which changes no state.
    """
    is_answered, is_query = (roles <= ASK) & (roles != HOLD), roles == QUERY
    keep = (is_new & (roles != ASK)) | (is_answered & needs_reply)
    roles = roles.copy()
    roles[is_query & ~needs_reply] = HOLD
    roles[is_query & ~is_new] = DRY_QUERY
    return roles, keep


def _apply_cursors(part: PartitionSlice, shard: int | None, start: int) -> DecodedRecords | None:
    """Drop the rows below the learning offset `start`, and give each query its role.

    Of another shard's partition, only outcomes and forgets apply, since they name no key.
    """
    rows, is_own = part.rows, shard in (None, part.partition.partition)
    if rows is None or (is_own and rows.offsets[0] >= max(start, part.reply_from)):
        return rows
    is_new, needs_reply = rows.offsets >= start, rows.offsets >= part.reply_from
    roles, keep = fit_queries(rows.batch.roles, is_new, needs_reply)
    keep &= is_own | (roles >= OUTCOME)
    rows = replace(rows, batch=replace(rows.batch, roles=roles))
    return rows if keep.all() else rows.take(np.flatnonzero(keep))
