"""Plays a scenario through the worker's own decoding, merge and shard, with no broker."""

import asyncio
import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import NamedTuple

import msgpack
from aiokafka import TopicPartition

from stream_knn.config import load_config
from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.health import Health
from stream_knn.kafka.shards.manager import apply_step
from stream_knn.kafka.shards.shard import Shard
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.merge import merge_ready
from stream_knn.kafka.topology import Topology
from tests.kafka.source.reading import Listed, merged
from tests.simulation.scenario import Message


class Record(NamedTuple):
    """A message as a broker would give it, and what it was made from."""

    offset: int
    timestamp: int
    key: bytes
    value: bytes | None
    headers: tuple
    message: Message

    @property
    def place(self):
        return self.message.topic, self.message.partition, self.offset


class Driver:
    """`watcher` is told of each step and each snapshot; see `checks.Watcher`."""

    def __init__(self, scenario, messages, watcher, **model):
        self._scenario, self._watcher = scenario, watcher
        self.config = config = load_config(scenario.table | {"model": model})
        self._topology = topology = Topology(config)
        self._deserializer = Deserializer(config, Health(config))
        partitions = topology.partitions(dict.fromkeys(topology.roles, scenario.partitions))
        self.logs = {partition: [] for partition in partitions}
        for message in messages:
            log, value = self.logs[TopicPartition(message.topic, message.partition)], message.value
            value = msgpack.packb(value) if isinstance(value, dict) else value
            timestamp = int(message.written * 1000)
            log.append(Record(len(log), timestamp, message.key.encode(), value, (), message))
        self._replied = dict.fromkeys(partitions, 0)
        self._chance = random.Random(scenario.seed)
        self.now = None

    def run(self):
        asyncio.run(self._run())

    async def _run(self):
        saved = None
        self._start(saved)
        for tick in self._scenario.ticks:
            self.now, fault = tick, self._scenario.faults.get(tick)
            if fault != "down":
                await self._catch_up()
            if fault in ("save", "restart"):
                saved = self._save()
            if fault in ("restart", "crash", "rebuild"):
                self._start(None if fault == "rebuild" else saved)
        self._save()

    def _save(self):
        self._watcher.on_snapshot(state := self._shard.state())
        return state

    def _start(self, saved):
        self._shard = shard = Shard(self.config, None, saved)
        self._buffers = []
        for partition, replied in self._replied.items():
            cursor = shard.cursors.setdefault(partition, Cursor(0))
            contents = self._topology.contents(partition.topic)
            self._buffers.append(
                PartitionBuffer(partition, cursor, replied, cursor.offset, contents)
            )
        offsets = {each: cursor.offset for each, cursor in shard.cursors.items()}
        self._watcher.on_start(offsets, is_restored=saved is not None)

    def ends(self, partition):
        """The last stable offset and the high watermark."""
        log = self.logs[partition]
        high = stable = bisect_right(log, self.now, key=_written)
        for topic, number, begins, ends in self._scenario.transactions:
            if (topic, number) == partition and begins <= self.now < ends:
                stable = min(stable, bisect_left(log, begins, key=_written))
        return stable, high

    async def _catch_up(self):
        """Fetch in pieces of any size, each partition at its own pace, until nothing is left."""
        is_first = True
        while is_first or any(buffer.cursor.offset < buffer.end for buffer in self._buffers):
            for buffer in self._buffers:
                if is_first or self._chance.random() < 0.8:
                    stable, high = self.ends(buffer.partition)
                    stop = min(
                        stable, buffer.fetched_to + self._chance.choice([9, 200, 5000, 5000])
                    )
                    records = self.logs[buffer.partition][buffer.fetched_to : stop]
                    buffer.receive(Listed(records, stop), stable, high)
            await self._deserializer.refill(self._buffers)
            is_first = False
            if step := merge_ready(self._buffers):
                self._apply(step)

    def _apply(self, step):
        records = both[0].records.tolist() if (both := merged(step)) else []
        with self._watcher.watching(self):
            result = apply_step([self._shard], step)
        replies = defaultdict(list)  # Timers answer no record, and are listed under None.
        for predictions, causes in result.outputs:
            for record, reply in zip(causes, predictions.to_list(), strict=True):
                replies[record and record.place].append(reply)
        alerts = [alert for each in result.alerts for alert in each.alerts.to_list()]
        self._watcher.on_step(records, replies, alerts)
        self._watcher.on_dead_letters(result.failures)
        for part in step.slices:
            self._replied[part.partition] = max(self._replied[part.partition], part.cursor.offset)


def _written(record):
    return record.message.written
