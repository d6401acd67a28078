"""Asks the brokers for offsets: where partitions begin and end, and what the group committed."""

import asyncio
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Final, NamedTuple

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.errors import KafkaError

from stream_knn.kafka.aiokafka_internals import fetch_commits
from stream_knn.kafka.connection import BACKOFF_SECONDS, REQUEST_SECONDS, Options
from stream_knn.kafka.cursors import Cursor, Cursors

# A commit's metadata is a fingerprint, then a space and a mark. Either may be absent.
_FINGERPRINT: Final = re.compile(r"(\d{1,18})@(-?\d{1,18})")
MAX_MARK_LENGTH: Final = 4000  # By default, brokers refuse metadata of over 4,096 bytes.


class Commits(NamedTuple):
    cursors: Cursors
    marks: dict[TopicPartition, str]
    """As `spell_mark` wrote them."""


class Extent(NamedTuple):
    partition: TopicPartition
    begin: int
    end: int
    """The last stable offset, where reading stops while a transaction is open."""
    high_watermark: int
    """The end, counting the messages of open transactions."""


class Offsets:
    def __init__(self, group: str, options: Options) -> None:
        self._group = group
        self._client = AIOKafkaClient(**options)
        # A consumer meets topics one by one, and waits out its backoff after each.
        consumer = partial(AIOKafkaConsumer, **options, retry_backoff_ms=20)
        self._stable = consumer(isolation_level="read_committed")
        self._unstable = consumer(isolation_level="read_uncommitted")

    async def start(self) -> None:
        await asyncio.gather(self._client.bootstrap(), self._stable.start(), self._unstable.start())

    async def stop(self) -> None:
        await asyncio.gather(self._client.close(), self._stable.stop(), self._unstable.stop())

    async def beginnings(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._stable.beginning_offsets(partitions))

    async def extents(self, partitions: Collection[TopicPartition]) -> list[Extent]:
        begins = await self.beginnings(partitions)
        ends = await self._stable.end_offsets(partitions)
        highs = await self._unstable.end_offsets(partitions)
        return [Extent(each, begins[each], ends[each], highs[each]) for each in partitions]

    async def committed(self, partitions: Collection[TopicPartition]) -> Commits:
        """A partition is left out only if the coordinator says that it has no offset."""
        async with asyncio.timeout(REQUEST_SECONDS):
            while True:
                try:
                    commits = await fetch_commits(self._client, self._group, partitions)
                    return _read_commits(commits)
                except KafkaError as error:
                    if not error.retriable:
                        raise
                await asyncio.sleep(BACKOFF_SECONDS)
                await self._client.force_metadata_update()


def as_commit(cursor: Cursor, mark: str) -> OffsetAndMetadata:
    """The fingerprint goes along, so that other workers can recognize the offset's topic."""
    metadata = "{}@{}".format(*cursor.fingerprint) if cursor.fingerprint else ""
    if 0 < len(mark) <= MAX_MARK_LENGTH:
        metadata += f" {mark}"
    return OffsetAndMetadata(cursor.offset, metadata)


def _read_commits(commits: Mapping[TopicPartition, tuple[int, str | None]]) -> Commits:
    read = Commits({}, {})
    for partition, (offset, metadata) in commits.items():
        fingerprint, _, read.marks[partition] = (metadata or "").partition(" ")
        found = _FINGERPRINT.fullmatch(fingerprint)
        read.cursors[partition] = Cursor(offset, (int(found[1]), int(found[2])) if found else None)
    return read
