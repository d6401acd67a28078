"""Fetches the input partitions. It is in no group: the worker says where it reads.

Each broker has at most one fetch in flight, for those of its feeds that have room for more.
"""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import READ_COMMITTED
from aiokafka.errors import (
    KafkaError,
    OffsetOutOfRangeError,
    TopicAuthorizationFailedError,
    for_code,
)
from aiokafka.protocol.fetch import FetchRequest

from stream_knn.kafka.connection import REQUEST_SECONDS, Options
from stream_knn.kafka.feed import NEVER, Cursor, Feed
from stream_knn.kafka.read_ahead import share_of
from stream_knn.kafka.unpacking import Packed, Record

log = logging.getLogger(__name__)

# A broker answers as soon as it has data. This bounds only how long an idle partition's fetch can
# hold up one that has just got room.
FETCH_WAIT_MS: Final = 50
POLL_SECONDS: Final = 0.1
BACKOFF_SECONDS: Final = 0.1
# Kafka's own defaults. A larger batch still comes whole, when it is the first in a response.
PARTITION_BYTES: Final = 1 << 20
RESPONSE_BYTES: Final = 50 << 20
# Responses to keep ahead of the engine, over all partitions; at least two for each.
READ_AHEAD: Final = 6
# With many partitions, each asks for no more than this part of its share of memory at a time.
_FETCHES_IN_SHARE: Final = 4
# A partition's end is in doubt once another's was asked for this much later. It is far longer than
# a healthy broker takes, and far shorter than a request takes to time out.
FRESH_SECONDS: Final = 2.0


class Bounds(NamedTuple):
    begin: int
    end: int


class Inputs:
    def __init__(self, options: Options) -> None:
        self._client = AIOKafkaClient(**options)
        self._surveyor = AIOKafkaConsumer(**options, isolation_level="read_committed")
        self.feeds: list[Feed] = []
        self._fetches: dict[int | None, asyncio.Task[None]] = {}
        self._news = asyncio.Event()
        self._starved_since: dict[TopicPartition, float] = {}
        self._first_ends: dict[TopicPartition, int] = {}

    async def start(self) -> None:
        await asyncio.gather(self._client.bootstrap(), self._surveyor.start())

    async def stop(self) -> None:
        self._drop_feeds()
        await asyncio.gather(self._client.close(), self._surveyor.stop())

    async def survey(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Bounds]:
        """Drop the feeds, and find where `partitions` begin and end."""
        self._drop_feeds()
        self._client.set_topics([partition.topic for partition in partitions])
        begins = await self._surveyor.beginning_offsets(partitions)
        ends = await self._surveyor.end_offsets(partitions)
        return {partition: Bounds(begins[partition], ends[partition]) for partition in partitions}

    async def peek(
        self, partition: TopicPartition, start: int, end: int, count: int
    ) -> list[Record]:
        """Up to `count` messages from `start` on. For use between `survey` and `follow`."""
        feed = Feed(partition, Cursor(start), NEVER, fetched_to=start, end=end)
        async with asyncio.timeout(REQUEST_SECONDS):
            while not (records := feed.read_ahead.next_chunk()) and feed.fetched_to < end:
                await self._fetch(self._client.cluster.leader_for_partition(partition), [feed])
        return records[:count]

    def follow(self, feeds: Sequence[Feed]) -> None:
        self.feeds, self._first_ends = list(feeds), {feed.partition: feed.end for feed in feeds}
        for feed in feeds:
            feed.read_ahead.share = share_of(len(feeds))

    async def poll(self, *, wait: bool) -> None:
        """Keep the fetches going, and raise what they raised. May `wait` briefly for one to end."""
        await asyncio.sleep(0)  # Replies go first, and a backlog must not starve the heartbeats.
        self._start_fetches()
        if wait and not self._news.is_set():
            alarm = asyncio.get_running_loop().call_later(POLL_SECONDS, self._news.set)
            await self._news.wait()
            alarm.cancel()
        self._news.clear()
        for feed in self.feeds:
            if feed.fetched_to < feed.end and feed.is_starved:
                self._starved_since.setdefault(feed.partition, time.monotonic())

    def starved(self, seconds: float) -> list[TopicPartition]:
        """The partitions that the merge has awaited in vain for so long."""
        before = time.monotonic() - seconds
        return [partition for partition, since in self._starved_since.items() if since < before]

    def _drop_feeds(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
        self.feeds, self._fetches, self._starved_since = [], {}, {}

    def _start_fetches(self) -> None:
        """Leave out the feeds that are far enough ahead, which bounds memory."""
        for node in [node for node, fetch in self._fetches.items() if fetch.done()]:
            self._fetches.pop(node).result()
        depth, wanting = max(2, READ_AHEAD // max(1, len(self.feeds))), defaultdict(list)
        for feed in self.feeds:
            if len(feed.fetched) >= depth or feed.read_ahead.packed_bytes >= feed.read_ahead.share:
                feed.is_stale = True
            else:
                wanting[self._client.cluster.leader_for_partition(feed.partition)].append(feed)
        for node in wanting.keys() - self._fetches.keys():
            self._fetches[node] = asyncio.create_task(self._fetch(node, wanting[node]))

    async def _fetch(self, node: int | None, feeds: list[Feed]) -> None:
        """Fetch once from the leader of `feeds`. If it is not, or is gone, look up who is."""
        try:
            unserved = feeds if node is None or node < 0 else await self._try_fetch(node, feeds)
            for feed in unserved:
                feed.lose_touch()
            if unserved:
                self._client.force_metadata_update()
                await asyncio.sleep(BACKOFF_SECONDS)
        finally:
            self._news.set()

    async def _try_fetch(self, node: int, feeds: list[Feed]) -> list[Feed]:
        """Returns the feeds that the broker did not serve."""
        random.shuffle(feeds)  # A response may fill up, so each must sometimes come first.
        asked = {feed.partition: (feed, feed.fetched_to) for feed in feeds}
        topics = defaultdict(list)
        for (topic, number), (feed, start) in asked.items():
            size = min(PARTITION_BYTES, feed.read_ahead.share // _FETCHES_IN_SHARE)
            topics[topic].append((number, start, size))
        request = FetchRequest(FETCH_WAIT_MS, 1, RESPONSE_BYTES, READ_COMMITTED, [*topics.items()])
        asked_at = time.monotonic()
        try:
            response = await self._client.send(node, request)
        except KafkaError as error:
            log.debug("cannot fetch from broker %d: %r", node, error)
            return feeds
        for topic, partitions in response.topics:
            for number, code, high_watermark, end, *details, data in partitions:
                feed, start = asked[topic, number]
                if code:
                    _raise_if_lasting(code, feed)
                    continue
                del asked[topic, number]
                if feed.fetched_to == start:  # After a change of leader, two may have been asked.
                    # From version 11 on, a preferred replica follows the aborted transactions.
                    aborted = details[-2 if response.API_VERSION >= 11 else -1]
                    if packed := Packed(data or b"", start, aborted or ()):
                        self._starved_since.pop(feed.partition, None)
                    feed.receive(packed, packed.position, end, high_watermark)
                    feed.asked_at = asked_at
                    if packed and packed.position > self._first_ends.get(feed.partition, 0):
                        feed.grew_at = time.monotonic()
        doubt_old_ends(self.feeds)
        return [feed for feed, _ in asked.values()]


def doubt_old_ends(feeds: Sequence[Feed]) -> None:
    """Notice a broker that has fallen silent while others answer.

    Ends are compared with each other and not with the clock, so a slow engine changes nothing.
    """
    oldest_fresh = max((feed.asked_at for feed in feeds), default=0.0) - FRESH_SECONDS
    for feed in feeds:
        # A feed whose fetches are paused is not silent, and the merge waits for it.
        if feed.asked_at < oldest_fresh and not feed.is_stale:
            feed.lose_touch()


def _raise_if_lasting(code: int, feed: Feed) -> None:
    """Raise a partition's error if fetching again cannot mend it."""
    error = for_code(code)
    if error is OffsetOutOfRangeError:
        raise OffsetOutOfRangeError({feed.partition: feed.fetched_to})
    if error is TopicAuthorizationFailedError:
        raise TopicAuthorizationFailedError(feed.partition.topic)
    log.debug("cannot fetch %s: %s", feed.partition, error.__name__)
