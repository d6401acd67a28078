"""A worker's part in following items: its marks, its shards' duties, and the audit of its alerts.

`marks.py` says who speaks for an item, and `shards/speaker.py` what a shard then publishes.
"""

from collections.abc import Sequence
from functools import partial

from stream_knn.kafka.connection import Options
from stream_knn.kafka.group.audit import Audit, Tenure
from stream_knn.kafka.group.duties import Duties
from stream_knn.kafka.health import Health
from stream_knn.kafka.pipeline import Pipeline
from stream_knn.kafka.shards.manager import ShardManager, assume_duties
from stream_knn.kafka.source.alert_listing import AlertListing
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.kafka.topology import Topology


class Speaking:
    """It does nothing for a config that follows no items."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        health: Health,
        manager: ShardManager,
        pipeline: Pipeline,
    ) -> None:
        self._follows_items, self._manager, self._pipeline = (
            topology.follows_items,
            manager,
            pipeline,
        )
        self.duties = Duties(topology)
        self._listing: AlertListing | None = None
        self._audit: Audit | None = None
        if topology.config.watch is not None:
            self._listing = AlertListing(topology.config, options, health)
            self._audit = Audit(self._listing, manager)
            pipeline.on_closings = self._audit.note_closings

    async def start(self) -> None:
        if self._listing:
            await self._listing.start()

    async def stop(self) -> None:
        if self._listing:
            await self._listing.stop()

    async def take_up_duties(self, buffers: Sequence[PartitionBuffer]) -> None:
        """Have each shard speak for its items, beginning with what is still owed for them."""
        if self._follows_items:
            reply_from = {each.partition: each.reply_from for each in buffers}
            duties = {shard: self.duties.of_shard(n) for n, shard in self._manager.shards.items()}
            await self._pipeline.publish(partial(assume_duties, duties, reply_from), buffers)

    async def audit(self, buffers: Sequence[PartitionBuffer]) -> None:
        """Cancel it when the assignment changes."""
        if self._audit:
            duty, flush = self.duties.of_shard(None), partial(self._pipeline.flush, timers=False)
            await self._audit.run(Tenure(duty, buffers, flush, self._pipeline.publish))

    def advance_marks(self) -> None:
        """Take in what has been delivered, and let the shards drop what nobody owes any more."""
        if self._follows_items:
            self.duties.advance(self._pipeline.spoken)
        for number, shard in self._manager.shards.items():
            if shard.speaker:
                shard.speaker.delivered = self.duties.delivered(number)
