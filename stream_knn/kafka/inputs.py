"""Fetches the input partitions. The consumer is in no group: the worker says where it reads."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from stream_knn.kafka.connection import REQUEST_SECONDS, BrokerError, Options
from stream_knn.kafka.feed import Feed

# A broker answers as soon as it has data. This bounds only how long an idle partition's fetch can
# hold up one that was just resumed, since a connection has one fetch in flight.
FETCH_WAIT_MS: Final = 50
POLL_MS: Final = 100
# Responses (of about 1 MB) to keep ahead of the engine, over all partitions; at least two for each.
READ_AHEAD: Final = 12


class Bounds(NamedTuple):
    begin: int
    end: int


class Inputs:
    def __init__(self, options: Options) -> None:
        self._consumer = AIOKafkaConsumer(
            **options,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=FETCH_WAIT_MS,
        )
        self.feeds: list[Feed] = []
        self._paused: set[TopicPartition] = set()
        self._last_heard: dict[TopicPartition, int | None] = {}
        self._starved_since: dict[TopicPartition, float] = {}

    async def start(self) -> None:
        await self._consumer.start()

    async def stop(self) -> None:
        await self._consumer.stop()

    async def survey(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Bounds]:
        """Drop the feeds, and find where `partitions` begin and end."""
        self.feeds, self._paused, self._starved_since = [], set(partitions), {}
        self._consumer.assign(list(partitions))
        for partition in partitions:
            self._park(partition)
        begins = await self._consumer.beginning_offsets(partitions)
        ends = await self._consumer.end_offsets(partitions)
        return {partition: Bounds(begins[partition], ends[partition]) for partition in partitions}

    async def peek(
        self, partition: TopicPartition, start: int, end: int, count: int
    ) -> list[ConsumerRecord]:
        """Up to `count` messages from `start` on. For use between `survey` and `follow`."""
        consumer = self._consumer
        records: list[ConsumerRecord] = []
        consumer.seek(partition, start)
        consumer.resume(partition)
        async with asyncio.timeout(REQUEST_SECONDS):
            while not records and await consumer.position(partition) < end:
                fetched = await consumer.getmany(partition, timeout_ms=POLL_MS, max_records=count)
                records = fetched.get(partition, [])
        self._park(partition)
        return records

    def follow(self, feeds: Sequence[Feed]) -> None:
        self.feeds = list(feeds)
        for feed in feeds:
            self._consumer.seek(feed.partition, feed.fetched_to)
        self._throttle()

    async def poll(self, *, wait: bool) -> None:
        """Move what has been fetched into the feeds."""
        consumer = self._consumer
        self._throttle()
        await asyncio.sleep(0)  # `getmany` never yields while it has data
        try:
            fetched = await consumer.getmany(timeout_ms=POLL_MS if wait else 0)
        except UnicodeDecodeError:
            raise BrokerError(
                "an input message has a header whose name is not UTF-8, which the protocol "
                "forbids; its batch cannot be read until it is deleted from the topic"
            ) from None
        for feed in self.feeds:
            partition = feed.partition
            feed.end = max(feed.end, consumer.last_stable_offset(partition) or 0)
            heard = consumer.last_poll_timestamp(partition)
            if partition in self._paused:
                feed.is_stale, self._last_heard[partition] = True, heard
            elif feed.is_stale and heard != self._last_heard[partition]:
                feed.is_stale = False
            if records := fetched.get(partition):
                feed.fetched.append(records)
            if records or feed.fetched_to < feed.end:
                position = await consumer.position(partition)
                if position != feed.fetched_to:
                    feed.fetched_to = position
                    self._starved_since.pop(partition, None)
                elif feed.is_starved:
                    self._starved_since.setdefault(partition, time.monotonic())
        self._throttle()

    def starved(self, seconds: float) -> list[TopicPartition]:
        """The partitions that the merge has awaited in vain for so long."""
        before = time.monotonic() - seconds
        return [partition for partition, since in self._starved_since.items() if since < before]

    def _throttle(self) -> None:
        """Pause the partitions that are far enough ahead, which bounds memory."""
        depth = max(2, READ_AHEAD // max(1, len(self.feeds)))
        full = {feed.partition for feed in self.feeds if len(feed.fetched) >= depth}
        if full != self._paused:
            self._consumer.pause(*full - self._paused)
            self._consumer.resume(*self._paused - full)
            self._paused = full

    def _park(self, partition: TopicPartition) -> None:
        self._consumer.pause(partition)
        self._consumer.seek(partition, 0)  # drops what was fetched, which would block other fetches
