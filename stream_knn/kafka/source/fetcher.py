"""Fetches the input partitions into their buffers. It is in no group: the worker assigns them.

Each broker has at most one fetch in flight, for those of its partitions that have room for more.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Final

from aiokafka import AIOKafkaClient

from stream_knn.kafka.aiokafka_internals import fetch
from stream_knn.kafka.connection import BACKOFF_SECONDS, REQUEST_SECONDS, Options
from stream_knn.kafka.cursors import NEVER, Cursor
from stream_knn.kafka.messages import KafkaRecord
from stream_knn.kafka.offsets import Extent
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.kafka.source.record_batches import RecordBatches

_POLL_SECONDS: Final = 0.1  # so that a rebalance is noticed even if no broker answers
# Kafka's own default. A larger batch still comes whole, when it is the first in a response.
_PARTITION_BYTES: Final = 1 << 20
_RESPONSES_AHEAD: Final = 6  # to keep the engine busy: over all partitions, and at least two each
# With many partitions, each asks for no more than this part of its share of memory at a time.
_FETCHES_IN_SHARE: Final = 4
# A partition's end is in doubt once another's was asked for this much later. It is far longer than
# a healthy broker takes, and far shorter than a request takes to time out.
_FRESH_SECONDS: Final = 2.0


class Fetcher:
    def __init__(self, options: Options, topics: Collection[str]) -> None:
        self._client, self._topics = AIOKafkaClient(**options), topics
        self.buffers: Sequence[PartitionBuffer] = []
        self._fetches: dict[int | None, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    async def start(self) -> None:
        await self._client.bootstrap()
        self._client.set_topics(self._topics)

    async def stop(self) -> None:
        self.assign([])
        await self._client.close()

    def assign(self, buffers: Sequence[PartitionBuffer]) -> None:
        """Fetch for these buffers from now on, and for no others."""
        for task in self._fetches.values():
            task.cancel()
        self.buffers, self._fetches = buffers, {}
        for buffer in buffers:
            buffer.read_ahead.share_among(len(buffers))

    async def peek(self, extent: Extent, start: int, count: int) -> list[KafkaRecord]:
        """Up to `count` messages from `start` on, of a partition that need not be assigned."""
        buffer = PartitionBuffer(extent.partition, Cursor(start), NEVER, extent.end)
        async with asyncio.timeout(REQUEST_SECONDS):
            while not (records := buffer.read_ahead.next_chunk()) and buffer.has_unread:
                leader = self._client.cluster.leader_for_partition(extent.partition)
                await self._fetch(leader, [buffer])
        return records[:count]

    async def poll(self, *, wait: bool) -> None:
        """Keep the fetches going, and raise what they raised. May `wait` briefly for one to end."""
        await asyncio.sleep(0)  # Replies go first, and a backlog must not starve the heartbeats.
        self._start_fetches()
        if wait and not self._news.is_set():
            alarm = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._news.set)
            await self._news.wait()
            alarm.cancel()
        self._news.clear()
        for buffer in self.buffers:
            if buffer.is_starved:
                buffer.starved_since = min(buffer.starved_since, time.monotonic())

    def stalled(self, seconds: float) -> str | None:
        """The cause, if the merge has waited so long for a partition's messages."""
        starved = [each for each in self.buffers if each.starved_since < time.monotonic() - seconds]
        return f"nothing comes from {starved[0].partition.topic}" if starved else None

    def _start_fetches(self) -> None:
        """Leave out the buffers that are far enough ahead, which bounds memory."""
        for node in [node for node, task in self._fetches.items() if task.done()]:
            self._fetches.pop(node).result()
        depth, wanting = max(2, _RESPONSES_AHEAD // max(1, len(self.buffers))), defaultdict(list)
        for buffer in self.buffers:
            if buffer.read_ahead.has_fetched_enough(depth):
                buffer.is_paused = True
            else:
                wanting[self._client.cluster.leader_for_partition(buffer.partition)].append(buffer)
        for node in wanting.keys() - self._fetches.keys():
            self._fetches[node] = asyncio.create_task(self._fetch(node, wanting[node]))

    async def _fetch(self, node: int | None, buffers: list[PartitionBuffer]) -> None:
        """Fetch once from the partitions' leader. If it is gone or leads no more, find who does."""
        random.shuffle(buffers)  # A response may fill up, so each must sometimes come first.
        starts = {each.partition: each.fetched_to for each in buffers}
        size = min(_PARTITION_BYTES, buffers[0].read_ahead.share // _FETCHES_IN_SHARE)
        asked_at = time.monotonic()
        try:
            served = await fetch(self._client, node, starts, size)
            for buffer in buffers:
                start = starts[buffer.partition]
                if (part := served.get(buffer.partition)) is None:
                    buffer.doubt_end()
                elif buffer.fetched_to == start:  # After a change of leader, two may be asked.
                    batches = RecordBatches(part.data, start, part.aborted)
                    buffer.receive(batches, part.last_stable_offset, part.high_watermark)
                    buffer.asked_at = asked_at
                    if batches.position > max(start, buffer.first_end):
                        buffer.grew_at = time.monotonic()
            doubt_old_ends(self.buffers)
            if len(served) < len(buffers):
                self._client.force_metadata_update()
                await asyncio.sleep(BACKOFF_SECONDS)
        finally:
            self._news.set()


def doubt_old_ends(buffers: Sequence[PartitionBuffer]) -> None:
    """Notice a broker that has fallen silent while others answer.

    Ends are compared with each other and not with the clock, so a slow engine changes nothing.
    """
    oldest_fresh = max((each.asked_at for each in buffers), default=0.0) - _FRESH_SECONDS
    for buffer in buffers:
        # A partition whose fetches are paused is not silent, and the merge waits for it.
        if buffer.asked_at < oldest_fresh and not buffer.is_paused:
            buffer.doubt_end()
