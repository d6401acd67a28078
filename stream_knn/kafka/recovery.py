"""Where to resume each partition, given the shards' cursors, the group's, and what Kafka has now.

This runs at the start, after each rebalance, and whenever an offset turns out not to exist.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np
from aiokafka import TopicPartition

from stream_knn.batch import QUERY, Array
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import NEVER, Cursor, Feed
from stream_knn.kafka.inputs import Bounds, Inputs
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.shard import Shard
from stream_knn.kafka.store import Store

log = logging.getLogger(__name__)

_PEEK: Final = 200  # messages to read at either end of a partition, to find an event time
_REMEDY: Final = (
    "Seed the state folder with `stream-knn replay CONFIG FILE --save-state DIR` or with a copy of "
    "another worker's snapshot, or pass --cold-start to go on without them"
)


@dataclass
class Recovery:
    config: Config
    routes: Routes
    inputs: Inputs
    decoder: Decoder
    cold_start: bool
    lost: Counter[str]
    """For each topic, the offsets that Kafka dropped before they were read."""

    async def follow(
        self,
        store: Store,
        counts: Mapping[str, int],
        owned: Collection[TopicPartition],
        committed: Mapping[TopicPartition, int],
        delivered: Mapping[TopicPartition, Cursor],
    ) -> list[Feed]:
        """Start a feed for each partition that a shard reads or that this worker replies for."""
        feeding = {
            shard: self.routes.feeding(shard.number, owned, counts)
            for shard in store.shards.values()
        }
        wanted = set(owned).union(*feeding.values())
        bounds = await self.inputs.survey(
            [p for p in self.routes.partitions(counts) if p in wanted]
        )
        for shard, partitions in feeding.items():
            if shard.is_cold and not self.cold_start:
                own = {partition: bounds[partition] for partition in partitions}
                await self._refuse_amnesia(own, store.was_damaged(shard))
            for partition in shard.cursors.keys() - wanted:
                if partition.topic in counts and self.routes.only_asks(partition.topic):
                    del shard.cursors[partition]
        feeds = [
            await self._resume(
                partition,
                bounds[partition],
                [shard for shard, partitions in feeding.items() if partition in partitions],
                committed.get(partition),
                delivered.get(partition),
                partition in owned,
            )
            for partition in bounds
        ]
        for shard in feeding:
            shard.is_cold = False
        self.inputs.follow(feeds)
        return feeds

    async def _refuse_amnesia(self, bounds: Mapping[TopicPartition, Bounds], damaged: bool) -> None:
        """Raise unless a shard with no snapshot can be rebuilt from these partitions."""
        cut = [each for each in bounds if bounds[each].begin > 0]
        cut = [each for each in cut if not self.routes.only_asks(each.topic)]
        if cut and damaged:
            raise UserError(
                f"no snapshot is usable, and {_name(cut[0])} has dropped its first messages, so "
                f"what was learned from them would be lost. {_REMEDY}"
            )
        queries = [each for each in bounds if QUERY in self.routes.roles[each.topic]]
        if self.config.joins and set(cut) & set(queries):
            lasts = [await self._times(each, bounds[each], -_PEEK) for each in queries]
            oldest_waiting = np.concatenate(lasts).max(initial=-np.inf) - self.config.join.max_age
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

    async def _resume(
        self,
        partition: TopicPartition,
        bounds: Bounds,
        shards: list[Shard],
        committed: int | None,
        answered: Cursor | None,
        owned: bool,
    ) -> Feed:
        """Bring the cursors of a partition within its bounds, and start a feed at the lowest.

        `answered` is how far this worker has replied, which may be past what it has committed.
        """
        begin, end = bounds
        saved = [shard.cursors[partition] for shard in shards if partition in shard.cursors]
        known = {*saved, *filter(None, [answered])}
        void = {each for each in known if await self._is_void(partition, each, bounds)}
        rebirths = max((each.rebirths + (each in void) for each in known), default=0)
        if void or (committed or 0) > end:
            log.warning(
                "%s is not the partition that was read before: the topic was recreated or cut "
                "back. What was not read is lost; reading it again from the beginning",
                _name(partition),
            )
        replied = [committed] if committed is not None and committed <= end else []
        replied += [answered.offset] if answered and answered not in void else []
        needed = [max(replied)] if replied and owned else []
        if not self.routes.only_asks(partition.topic):
            needed += [each.offset for each in saved if each not in void]
        self._report_loss(partition, begin - min(needed, default=begin))
        answer_from = max([begin, *replied]) if owned else NEVER

        for shard in shards:
            cursor = shard.cursors.get(partition)
            if cursor is None or cursor in void:
                # Queries that are not held matter only to rebuild a shard just as it was.
                skips = self.routes.only_asks(partition.topic) and not shard.is_cold
                cursor = Cursor(answer_from if skips else begin)
            shard.cursors[partition] = Cursor(max(begin, cursor.offset), cursor.mark, rebirths)
        cursors = [shard.cursors[partition] for shard in shards]
        start = min([Cursor(answer_from, None, rebirths), *cursors], key=lambda each: each.offset)
        return Feed(partition, start, answer_from, fetched_to=start.offset, end=end)

    async def _is_void(self, partition: TopicPartition, cursor: Cursor, bounds: Bounds) -> bool:
        """Whether a cursor belongs to an earlier topic of this name, even one since outgrown."""
        if cursor.offset > bounds.end:
            return True
        if cursor.mark is None or cursor.mark[0] < bounds.begin:
            return False
        offset, timestamp = cursor.mark
        found = await self.inputs.peek(partition, offset, bounds.end, 1)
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
