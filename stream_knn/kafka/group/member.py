"""Membership of the consumer group, which says only who replies for which partition.

This consumer fetches nothing. Its committed offsets are the replying cursors.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from math import inf
from typing import Final

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError

from stream_knn.kafka.connection import RETRY_SECONDS, Options, finish_within
from stream_knn.kafka.cursors import Cursors
from stream_knn.kafka.group.assignor import ShardAssignor
from stream_knn.kafka.offsets import as_commit

log = logging.getLogger(__name__)

# The least that brokers allow by default: a crashed worker's queries wait this long.
SESSION_MS: Final = 6000
HEARTBEAT_MS: Final = 500
METADATA_MS: Final = 5000  # how soon added partitions are handed out
# Time to finish and commit what is under way, which spares the next owner from repeating it.
_REVOKE_SECONDS: Final = 2.0


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """`flush` commits what is under way, and `prepare` runs before each time that it joins."""

    def __init__(
        self,
        name: str,
        options: Options,
        assignor: ShardAssignor,
        flush: Callable[[], Awaitable[None]],
        prepare: Callable[[], Awaitable[None]],
    ) -> None:
        self._consumer = AIOKafkaConsumer(
            **options,
            group_id=name,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            partition_assignment_strategy=(assignor,),
            session_timeout_ms=SESSION_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
            metadata_max_age_ms=METADATA_MS,
        )
        self._flush_and_commit, self._prepare = flush, prepare
        self._owned: set[TopicPartition] = set()
        self._committed: dict[TopicPartition, OffsetAndMetadata] = {}
        self._assigned = asyncio.Event()
        self.rebalances = 0
        self.rebalancing_since: float | None = None

    async def start(self, topics: Collection[str]) -> None:
        self.rebalancing_since = time.monotonic()
        await self._consumer.start()
        self._consumer.subscribe(list(topics), listener=self)

    def rejoin(self) -> None:
        """Have the partitions assigned afresh, unless that is happening already."""
        if self.rebalancing_since is None:
            self._assigned.clear()
            self.rebalancing_since = time.monotonic()
            self._consumer.subscribe(list(self._consumer.subscription()), listener=self)

    def stalled(self, seconds: float) -> str | None:
        """The cause, if a rebalance has been under way for so long."""
        waited = time.monotonic() - (self.rebalancing_since or inf)
        return "no partitions were assigned" if waited > seconds else None

    async def run(self) -> None:
        """Poll, which keeps the membership alive and brings the coordinator's errors to light."""
        while True:
            try:
                await self._consumer.getmany(timeout_ms=1000)
            except KafkaError as error:
                if not error.retriable:
                    raise
                await asyncio.sleep(RETRY_SECONDS)

    async def stop(self) -> None:
        await self._consumer.stop()

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._assigned.clear()
        self.rebalancing_since = self.rebalancing_since or time.monotonic()
        if revoked:
            await finish_within(_REVOKE_SECONDS, self._flush_and_commit())
        await self._prepare()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # Heartbeats stop in here and errors are swallowed, so the worker does the rest outside.
        self._consumer.pause(*assigned)
        self._owned, self._committed = set(assigned), {}
        self.rebalances += 1
        self.rebalancing_since = None
        self._assigned.set()

    async def assignment(self) -> set[TopicPartition]:
        """This worker's partitions, once no rebalance is under way."""
        while not self._assigned.is_set():
            await self._assigned.wait()
        return self._owned

    async def commit(self, cursors: Cursors, marks: Mapping[TopicPartition, str]) -> None:
        committed, owned = self._committed, self._owned & cursors.keys()
        commits = {each: as_commit(cursors[each], marks.get(each, "")) for each in owned}
        moved = {each: commit for each, commit in commits.items() if committed.get(each) != commit}
        if not moved:
            return
        try:
            await self._consumer.commit(moved)
        except CommitFailedError, IllegalStateError:
            log.debug("a rebalance overtook a commit; the next owner answers those queries again")
        else:
            committed.update(moved)
