"""Asks the brokers for offsets: where partitions begin and end, and what the group has committed.

aiokafka's own `committed` ignores an error that concerns the whole group, such as a coordinator
that is still loading, and reports that there are no offsets. So that request is made here.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Final

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition
from aiokafka.client import CoordinationType
from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.structs import OffsetAndMetadata

from stream_knn.kafka.connection import REQUEST_SECONDS, Options
from stream_knn.kafka.feed import Cursor

_BACKOFF_SECONDS: Final = 0.1  # A coordinator usually moves or loads in well under a second.
_MARK: Final = re.compile(r"(\d{1,18})@(-?\d{1,18})")  # A commit's metadata: offset@timestamp.


class Offsets:
    def __init__(self, group: str, options: Options) -> None:
        self._group = group
        self._client = AIOKafkaClient(**options)
        self._consumer = AIOKafkaConsumer(**options, isolation_level="read_uncommitted")

    async def start(self) -> None:
        await asyncio.gather(self._client.bootstrap(), self._consumer.start())

    async def stop(self) -> None:
        await asyncio.gather(self._client.close(), self._consumer.stop())

    async def beginnings(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._consumer.beginning_offsets(partitions))

    async def high_watermarks(
        self, partitions: Collection[TopicPartition]
    ) -> dict[TopicPartition, int]:
        """Where the partitions end, counting the messages of transactions that are still open."""
        return dict(await self._consumer.end_offsets(partitions))

    async def committed(
        self, partitions: Collection[TopicPartition]
    ) -> dict[TopicPartition, Cursor]:
        """A partition is left out only if the coordinator says that it has no offset."""
        async with asyncio.timeout(REQUEST_SECONDS):
            while True:
                try:
                    return await self._fetch_committed(partitions)
                except KafkaError as error:
                    if not error.retriable:
                        raise
                await asyncio.sleep(_BACKOFF_SECONDS)
                await self._client.force_metadata_update()

    async def _fetch_committed(
        self, partitions: Collection[TopicPartition]
    ) -> dict[TopicPartition, Cursor]:
        topics = defaultdict(list)
        for topic, number in partitions:
            topics[topic].append(number)
        node = await self._client.coordinator_lookup(CoordinationType.GROUP, self._group)
        response = await self._client.send(node, OffsetFetchRequest(self._group, [*topics.items()]))
        # Before version 2, the group's error is repeated for each partition instead.
        if code := getattr(response, "error_code", 0):
            raise for_code(code)(self._group)
        cursors = {}
        for topic, entries in response.topics:
            for number, offset, metadata, code in entries:
                if code and for_code(code) is not UnknownTopicOrPartitionError:
                    raise for_code(code)(topic)
                if not code and offset >= 0:
                    cursors[TopicPartition(topic, number)] = Cursor(offset, _mark_in(metadata))
        return cursors


def as_commit(cursor: Cursor) -> OffsetAndMetadata:
    """The mark goes along, so that a worker that only hears of the offset can check its topic."""
    return OffsetAndMetadata(cursor.offset, "{}@{}".format(*cursor.mark) if cursor.mark else "")


def _mark_in(metadata: str | None) -> tuple[int, int] | None:
    found = _MARK.fullmatch(metadata or "")
    return (int(found[1]), int(found[2])) if found else None
