"""Decides where to resume each partition, from its cursors and from what Kafka still has.

This runs at the start, after each rebalance, and whenever an offset turns out not to exist.
"""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition
from msgspec import structs

from stream_knn.arrays import Array
from stream_knn.batch import QUERY
from stream_knn.errors import UserError
from stream_knn.event_time import event_times
from stream_knn.kafka.cursors import NEVER, Cursor, Cursors, ReplyingCursors
from stream_knn.kafka.marks import OffsetMark
from stream_knn.kafka.offsets import Extent, Offsets
from stream_knn.kafka.shards.shard import Shard
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.fetcher import Fetcher
from stream_knn.kafka.topology import Counts, Topology

log = logging.getLogger(__name__)

_PEEK: Final = 200  # messages to read at either end of a partition, to find an event time
_LOOK_BACK: Final = 2  # offsets to the last message, which a transaction's marker may follow
_REMEDY: Final = (
    "Seed the state folder with `stream-knn replay CONFIG FILE --save-state DIR` or with a copy of "
    "another worker's snapshot, or pass --cold-start to go on without them"
)


class Assignment(NamedTuple):
    """The partitions that a worker replies for, and three accounts of the replies so far."""

    owned: Collection[TopicPartition]
    committed: Cursors
    delivered: Cursors
    """How far this worker has replied, which may be past what it has committed."""
    saved: ReplyingCursors
    marks: dict[int, OffsetMark]
    """Those of its queries partitions. `resume` corrects them where a topic was recreated."""


@dataclass
class Recovery:
    topology: Topology
    fetcher: Fetcher
    offsets: Offsets
    deserializer: Deserializer
    lost: Counter[str]
    """For each topic, the offsets that Kafka dropped before they were read."""

    async def resume(
        self, shards: Collection[Shard], counts: Counts, assignment: Assignment
    ) -> Cursors:
        """Fetch each partition that a shard reads or that this worker replies for.

        Returns the replying cursors of the partitions that it owns.
        """
        topology, owned = self.topology, assignment.owned
        reading = {each: topology.read_by(each.number, counts, owned) for each in shards}
        wanted = set(owned).union(*reading.values())
        self.fetcher.assign([])
        extents = await self.offsets.extents(
            [p for p in topology.partitions(counts) if p in wanted]
        )
        for shard in shards:
            for partition in shard.cursors.keys() - wanted:
                if partition.topic in counts and topology.only_asks(partition.topic):
                    del shard.cursors[partition]
        buffers, replying = [], {}
        for extent in extents:
            partition = extent.partition
            readers = [shard for shard in shards if partition in reading[shard]]
            reply_from = await self._reconcile(extent, readers, assignment)
            cursors = [reply_from, *(shard.cursors[partition] for shard in readers)]
            if topology.shares_events:  # A shard may have applied updates that it has not answered.
                marks = [mark[partition] for mark in assignment.marks.values() if partition in mark]
                cursors += [
                    Cursor(max(extent.begin, at), None, reply_from.topic_epoch) for at in marks
                ]
            start = min(cursors, key=lambda each: each.offset)
            contents = topology.contents(partition.topic)
            buffers.append(
                PartitionBuffer(partition, start, reply_from.offset, extent.end, contents)
            )
            if partition in owned:
                replying[partition] = reply_from
        for shard in shards:
            shard.is_cold = False
        self.fetcher.assign(buffers)
        return replying

    async def check_rebuildable(self, shard: Shard, counts: Counts, damaged: bool) -> None:
        """Raise unless a shard with no snapshot can be rebuilt from its partitions."""
        topology, config = self.topology, self.topology.config
        extents = await self.offsets.extents(topology.learned_by(shard.number, counts))
        cut = [each for each in extents if each.begin > 0]
        if cut and damaged:
            raise UserError(
                f"no snapshot is usable, and {_name(cut[0])} has dropped its first messages, so "
                f"what was learned from them would be lost. {_REMEDY}"
            )
        queries = [each for each in extents if QUERY in topology.roles[each.partition.topic]]
        if config.joins and (cut_queries := sorted(set(cut) & set(queries))):
            lasts = [await self._times(each, max(each.begin, each.end - _PEEK)) for each in queries]
            oldest_waiting = np.concatenate(lasts).max(initial=-np.inf) - config.join.patience
            for each in cut_queries:
                if (await self._times(each, each.begin)).min(initial=np.inf) > oldest_waiting:
                    raise UserError(
                        f"there is no snapshot, and {_name(each)} has dropped queries that could "
                        "still be waiting for their outcomes (join.max_age), which would then "
                        f"never be learned. {_REMEDY}"
                    )
        if cut:
            log.warning("no snapshot: learning only what is left on %s", ", ".join(map(_name, cut)))

    async def _times(self, extent: Extent, start: int) -> Array:
        """The event times of a few messages from `start` on."""
        if not (records := await self.fetcher.peek(extent, start, _PEEK)):
            return np.empty(0)
        decoded, _ = await self.deserializer.decode(extent.partition, records)
        times = event_times(decoded.batch)
        return np.compress(~np.isnan(times), times)

    async def _reconcile(
        self, extent: Extent, shards: list[Shard], assignment: Assignment
    ) -> Cursor:
        """Bring the shards' cursors within a partition's extent, and return the replying one."""
        partition, begin = extent.partition, extent.begin
        owned, only_asks = partition in assignment.owned, self.topology.only_asks(partition.topic)
        committed = assignment.committed.get(partition)
        delivered = assignment.delivered.get(partition)
        learned = [shard.cursors[partition] for shard in shards if partition in shard.cursors]
        known = {*learned, *filter(None, [delivered])}
        void = {each for each in known if await self._is_void(extent, each)}
        epoch = max((each.topic_epoch + (each in void) for each in known), default=0)
        is_past_end = committed is not None and committed.offset > extent.high_watermark
        if void or (owned and is_past_end):
            log.warning(
                "%s is not the partition that was read before: the topic was recreated or cut "
                "back. What was not read is lost; reading it again from the beginning",
                _name(extent),
            )
        for number, mark in assignment.marks.items():
            if void or mark.get(partition, 0) > extent.high_watermark:
                assignment.marks[number] = {**mark, partition: 0}
        replied = [committed.offset] if committed and not is_past_end else []
        replied += [delivered.offset] if delivered and delivered not in void else []
        if owned and not replied and not void:
            replied = await self._saved_offset(extent, assignment.saved)
        needed = [max(replied)] if replied and owned else []
        if not only_asks:
            needed += [each.offset for each in learned if each not in void]
        if (lost := begin - min(needed, default=begin)) > 0:
            self.lost[partition.topic] += lost
            log.warning(
                "%s: %d offsets were lost to retention before they were read; going on from the "
                "earliest that is left",
                _name(extent),
                lost,
            )
        replying = Cursor(NEVER, None, epoch)
        if owned:
            offset = max([begin, *replied])
            replying = Cursor(offset, await self._fingerprint(extent, offset, known - void), epoch)

        for shard in shards:
            learns = not (only_asks or self.topology.is_foreign(shard.number, partition))
            if shard.cursors.get(partition) in void:
                inherited = shard.lineage.inherited + shard.cursors.pop(partition).offset * learns
                shard.lineage = structs.replace(shard.lineage, inherited=inherited)
                if shard.speaker:
                    shard.speaker.restart(partition)
            if learns:
                shard.lineage = shard.lineage.resuming(shard.cursors, {partition: begin})
            # Queries that are not held matter only to rebuild a shard just as it was.
            first = replying if only_asks and not shard.is_cold else Cursor(begin)
            cursor = shard.cursors.get(partition, first)
            shard.cursors[partition] = Cursor(max(begin, cursor.offset), cursor.fingerprint, epoch)
        return replying

    async def _saved_offset(self, extent: Extent, saved: ReplyingCursors) -> list[int]:
        """The snapshots' copy of a replying offset that the group lacks, if they have one."""
        for cursor in saved.candidates(extent.partition):
            if cursor.offset > extent.begin and not await self._is_void(extent, cursor):
                log.warning(
                    "%s: the group has no offset, as after a long stop; replying from offset %d, "
                    "which was saved",
                    _name(extent),
                    cursor.offset,
                )
                return [cursor.offset]
        return []

    async def _fingerprint(
        self, extent: Extent, offset: int, valid: Collection[Cursor]
    ) -> tuple[int, int] | None:
        for cursor in valid:
            if cursor.offset == offset and cursor.fingerprint:
                return cursor.fingerprint
        if offset == extent.begin:
            return None
        start = max(extent.begin, min(offset, extent.end) - _LOOK_BACK)
        found = await self.fetcher.peek(extent, start, 1)
        return (found[0].offset, found[0].timestamp) if found else None

    async def _is_void(self, extent: Extent, cursor: Cursor) -> bool:
        """Whether a cursor belongs to an earlier topic of this name, even one since outgrown."""
        if cursor.offset > extent.high_watermark:
            return True
        if cursor.fingerprint is None or cursor.fingerprint[0] < extent.begin:
            return False
        offset, timestamp = cursor.fingerprint
        found = await self.fetcher.peek(extent, offset, 1)
        return any(each.offset == offset and each.timestamp != timestamp for each in found)


def _name(extent: Extent) -> str:
    return "{} partition {}".format(*extent.partition)
