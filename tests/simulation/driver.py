"""Plays a scenario through the worker's own decoding, merge and shard, with no broker."""

import asyncio
import random
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import msgpack
from aiokafka import TopicPartition

from stream_knn.config import load_config
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import Cursor, Feed, take_step
from stream_knn.kafka.health import Health
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.rows import Rows
from stream_knn.kafka.shard import Shard
from tests.simulation.scenario import Message


class Record(NamedTuple):
    """A message as a broker would give it, and what it was made from."""

    offset: int
    timestamp: int
    key: bytes
    value: bytes | None
    headers: tuple
    message: Message


class Driver:
    """`watcher` is told of each step and each snapshot; see `checks.Watcher`."""

    def __init__(self, scenario, messages, watcher, **model):
        self._scenario, self._watcher = scenario, watcher
        self._config = config = load_config(scenario.table | {"model": model})
        routes = Routes(config)
        self._decoder = Decoder(config, routes, Health())
        partitions = routes.partitions(dict.fromkeys(routes.roles, scenario.partitions))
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
        self._shard = shard = Shard(self._config, None, saved)
        self._feeds = []
        for partition, replied in self._replied.items():
            cursor = shard.cursors.setdefault(partition, Cursor(0))
            self._feeds.append(Feed(partition, cursor, replied, cursor.offset, cursor.offset))
        self._watcher.on_start({each: cursor.offset for each, cursor in shard.cursors.items()})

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
        while is_first or any(feed.cursor.offset < feed.end for feed in self._feeds):
            for feed in self._feeds:
                if is_first or self._chance.random() < 0.8:
                    stable, high = self.ends(feed.partition)
                    stop = min(stable, feed.fetched_to + self._chance.choice([9, 200, 5000, 5000]))
                    records = self.logs[feed.partition][feed.fetched_to : stop]
                    feed.receive(records, max(stop, feed.fetched_to), stable, high)
            await self._decoder.refill(self._feeds)
            is_first = False
            if step := take_step(self._feeds):
                self._apply(step)

    def _apply(self, step):
        parts = [piece.rows for piece in step if piece.rows is not None]
        records = Rows.merge(parts).records.tolist() if parts else []
        with self._watcher.watching(self):
            answers, _ = self._shard.apply(step)
        replies = (
            zip(answers.queries, answers.predictions.to_list(), strict=True) if answers else ()
        )
        self._watcher.on_step(
            records, {(query.message.partition, query.offset): reply for query, reply in replies}
        )
        for piece in step:
            self._replied[piece.partition] = max(
                self._replied[piece.partition], piece.cursor.offset
            )


def _written(record):
    return record.message.written
