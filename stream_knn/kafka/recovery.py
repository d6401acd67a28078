"""Where to resume each partition, given the shards' cursors, the group's, and what Kafka has now.

This runs at the start, after each rebalance, and whenever an offset turns out not to exist.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.batch import QUERY
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import NEVER, Cursor, Feed
from stream_knn.kafka.inputs import Bounds, Inputs
from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.replied import Replied
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.shard import Shard

log = logging.getLogger(__name__)

_PEEK: Final = 200  # messages to read at either end of a partition, to find an event time
_LOOK_BACK: Final = 2  # offsets to the last message, which a transaction's marker may follow
_REMEDY: Final = (
    "Seed the state folder with `stream-knn replay CONFIG FILE --save-state DIR` or with a copy of "
    "another worker's snapshot, or pass --cold-start to go on without them"
)


@dataclass(frozen=True)
class Duties:
    """The partitions that a worker replies for, and what it knows of the replies so far."""

    owned: Collection[TopicPartition] = ()
    committed: Mapping[TopicPartition, Cursor] = field(default_factory=dict)
    delivered: Mapping[TopicPartition, Cursor] = field(default_factory=dict)
    """How far this worker has replied, which may be past what it has committed."""
    replied: Replied = field(default_factory=Replied)


class _Extent(NamedTuple):
    partition: TopicPartition
    begin: int
    end: int
    """The last stable offset, where reading stops while a transaction is open."""
    high_watermark: int
    """No offset of this topic lies past it."""


@dataclass
class Recovery:
    config: Config
    routes: Routes
    inputs: Inputs
    offsets: Offsets
    decoder: Decoder
    lost: Counter[str]
    """For each topic, the offsets that Kafka dropped before they were read."""
    answered: dict[TopicPartition, Cursor] = field(default_factory=dict)
    """For each partition that is owned, the replying cursor with which its feed began."""

    async def follow(
        self, shards: Collection[Shard], counts: Mapping[str, int], duties: Duties | None = None
    ) -> list[Feed]:
        """Start a feed for each partition that a shard reads or that this worker replies for."""
        duties = duties or Duties()
        reading = {each: self.routes.reading(each.number, duties.owned, counts) for each in shards}
        wanted = set(duties.owned).union(*reading.values())
        partitions = [each for each in self.routes.partitions(counts) if each in wanted]
        bounds = await self.inputs.survey(partitions)
        highs = await self.offsets.high_watermarks(partitions)
        for shard in shards:
            for partition in shard.cursors.keys() - wanted:
                if partition.topic in counts and self.routes.only_asks(partition.topic):
                    del shard.cursors[partition]
        self.answered = {}
        feeds = [
            await self._resume(
                _Extent(each, bounds[each].begin, bounds[each].end, highs[each]),
                [shard for shard in shards if each in reading[shard]],
                duties,
            )
            for each in partitions
        ]
        for shard in shards:
            shard.is_cold = False
        self.inputs.follow(feeds)
        return feeds

    async def refuse_amnesia(self, shard: Shard, counts: Mapping[str, int], damaged: bool) -> None:
        """Raise unless a shard with no snapshot can be rebuilt from its partitions."""
        bounds = await self.inputs.survey(self.routes.feeding(shard.number, (), counts))
        cut = [each for each in bounds if bounds[each].begin > 0]
        if cut and damaged:
            raise UserError(
                f"no snapshot is usable, and {_name(cut[0])} has dropped its first messages, so "
                f"what was learned from them would be lost. {_REMEDY}"
            )
        queries = [each for each in bounds if QUERY in self.routes.roles[each.topic]]
        if self.config.joins and set(cut) & set(queries):
            lasts = [await self._times(each, bounds[each], -_PEEK) for each in queries]
            oldest_waiting = np.concatenate(lasts).max(initial=-np.inf) - self.config.join.patience
            for each in sorted(set(cut) & set(queries)):
                first = (await self._times(each, bounds[each], 0)).min(initial=np.inf)
                if first > oldest_waiting:
                    raise UserError(
                        f"there is no snapshot, and {_name(each)} has dropped queries that could "
                        "still be waiting for their outcomes (join.max_age), which would then "
                        f"never be learned. {_REMEDY}"
                    )
        if cut:
            log.warning("no snapshot: learning only what is left on %s", ", ".join(map(_name, cut)))

    async def _times(self, partition: TopicPartition, bounds: Bounds, start: int) -> Array:
        """Event times near the beginning of a partition or, with a negative `start`, its end."""
        start = max(bounds.begin, bounds.end + start) if start else bounds.begin
        if not (records := await self.inputs.peek(partition, start, bounds.end, _PEEK)):
            return np.empty(0)
        batch = (await self.decoder.read(partition, records))[0].batch
        times: Array = np.fmax(batch.time, np.where(batch.roles == QUERY, np.nan, batch.label_time))
        return np.compress(~np.isnan(times), times)

    async def _resume(self, extent: _Extent, shards: list[Shard], duties: Duties) -> Feed:
        """Bring the cursors of a partition within its bounds, and start a feed at the lowest."""
        partition, begin = extent.partition, extent.begin
        owned, only_asks = partition in duties.owned, self.routes.only_asks(partition.topic)
        committed, delivered = duties.committed.get(partition), duties.delivered.get(partition)
        saved = [shard.cursors[partition] for shard in shards if partition in shard.cursors]
        known = {*saved, *filter(None, [delivered])}
        void = {each for each in known if await self._is_void(extent, each)}
        rebirths = max((each.rebirths + (each in void) for each in known), default=0)
        is_past_end = committed is not None and committed.offset > extent.high_watermark
        if void or (owned and is_past_end):
            log.warning(
                "%s is not the partition that was read before: the topic was recreated or cut "
                "back. What was not read is lost; reading it again from the beginning",
                _name(partition),
            )
        replied = [committed.offset] if committed and not is_past_end else []
        replied += [delivered.offset] if delivered and delivered not in void else []
        if owned and not replied and not void:
            replied = await self._recall(extent, duties.replied)
        needed = [max(replied)] if replied and owned else []
        if not only_asks:
            needed += [each.offset for each in saved if each not in void]
        self._report_loss(partition, begin - min(needed, default=begin))
        answered = Cursor(NEVER, None, rebirths)
        if owned:
            offset = max([begin, *replied])
            answered = Cursor(offset, await self._mark(extent, offset, known - void), rebirths)
            self.answered[partition] = answered

        for shard in shards:
            cursor = shard.cursors.get(partition)
            teaches = not (only_asks or self.routes.is_foreign(shard.number, partition))
            if cursor is not None and cursor in void:
                shard.lineage = shard.lineage.inheriting(cursor.offset * teaches)
                cursor = None
            if teaches:
                shard.lineage = shard.lineage.resuming(cursor, begin)
            if cursor is None:
                # Queries that are not held matter only to rebuild a shard just as it was.
                cursor = answered if only_asks and not shard.is_cold else Cursor(begin)
            shard.cursors[partition] = Cursor(max(begin, cursor.offset), cursor.mark, rebirths)
        cursors = [shard.cursors[partition] for shard in shards]
        start = min([answered, *cursors], key=lambda each: each.offset)
        return Feed(partition, start, answered.offset, fetched_to=start.offset, end=extent.end)

    async def _recall(self, extent: _Extent, replied: Replied) -> list[int]:
        """The worker's own record of a replying cursor that the group lacks, if it has one."""
        for cursor in replied.candidates(extent.partition):
            if cursor.offset > extent.begin and not await self._is_void(extent, cursor):
                log.warning(
                    "%s: the group has no offset, as after a long stop; replying from offset %d, "
                    "which was saved",
                    _name(extent.partition),
                    cursor.offset,
                )
                return [cursor.offset]
        return []

    async def _mark(
        self, extent: _Extent, offset: int, valid: Collection[Cursor]
    ) -> tuple[int, int] | None:
        """A recent message by which to recognize the topic of a cursor at `offset`."""
        if marks := [each.mark for each in valid if each.offset == offset and each.mark]:
            return marks[0]
        if offset == extent.begin:
            return None
        start = max(extent.begin, min(offset, extent.end) - _LOOK_BACK)
        found = await self.inputs.peek(extent.partition, start, extent.end, 1)
        return (found[0].offset, found[0].timestamp) if found else None

    async def _is_void(self, extent: _Extent, cursor: Cursor) -> bool:
        """Whether a cursor belongs to an earlier topic of this name, even one since outgrown."""
        if cursor.offset > extent.high_watermark:
            return True
        if cursor.mark is None or cursor.mark[0] < extent.begin:
            return False
        offset, timestamp = cursor.mark
        found = await self.inputs.peek(extent.partition, offset, extent.end, 1)
        return any(each.offset == offset and each.timestamp != timestamp for each in found)

    def _report_loss(self, partition: TopicPartition, count: int) -> None:
        if count > 0:
            self.lost[partition.topic] += count
            log.warning(
                "%s: %d offsets were lost to retention before they were read; going on from the "
                "earliest that is left",
                _name(partition),
                count,
            )


def _name(partition: TopicPartition) -> str:
    return f"{partition.topic} partition {partition.partition}"
