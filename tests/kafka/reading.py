"""Drives the worker's reading side with no broker."""

from dataclasses import dataclass, field

import msgpack
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from stream_knn.config import load_config
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import Cursor, Feed, take_step, transit_of
from stream_knn.kafka.health import Health
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.rows import Rows
from tests.kafka.configs import START

TOPICS = {"kafka": {"topics": {role: role for role in ("samples", "queries", "outcomes")}}}
CLASSES = {"features": {"x": "number"}, "targets": {"y": "class"}} | TOPICS
DEADLINES = {"features": {"x": "number"}, "targets": {"late": "deadline"}} | TOPICS
WRITTEN = START + 10**7  # when a backlog was sent, long after its events


@dataclass
class Message:
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list = field(default_factory=list)


def query(id, time):
    return {"id": id, "time": START + time, "due_time": START + time + 100, "x": 1}


def outcome(id, time):
    return {"id": id, "label_time": START + time, "y": "a"}


def messages(events, first=0, written=WRITTEN):
    """A map is a message, and a string a tombstone. A pair gives its own time of writing."""
    made = []
    for offset, event in enumerate(events, first):
        event, seconds = event if isinstance(event, tuple) else (event, written)
        key, value = (event, None) if isinstance(event, str) else ("k", msgpack.packb(event))
        made.append(Message(offset, round(seconds * 1000), key.encode(), value))
    return made


def record_batch(batch, codec):
    """Consecutive messages, as a broker stores them."""
    builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 1 << 30)
    for delta, each in enumerate(batch):
        builder.append(delta, each.timestamp, each.key, each.value, each.headers)
    return batch[0].offset.to_bytes(8, "big") + bytes(builder.build()[8:])


class Reading:
    """`ends` has the end offset of each topic and partition, as a worker finds at its start."""

    def __init__(self, table, ends):
        config = load_config(table)
        self._decoder = Decoder(config, Routes(config), Health())
        self.feeds = [
            Feed(TopicPartition(*partition), Cursor(0), 0, fetched_to=0, end=end)
            for partition, end in ends.items()
        ]

    async def decode(self):
        await self._decoder.refill(self.feeds)

    async def step(self):
        await self.decode()
        return take_step(self.feeds)

    async def drain(self):
        """The merged rows and the transit of each step, until the merge waits for a fetch."""
        applied = []
        while step := await self.step():
            if parts := [piece.rows for piece in step if piece.rows]:
                applied.append((rows := Rows.merge(parts), transit_of(step, rows)))
        return applied

    async def work_off(self, partitions, chance, most):
        """Fetch a backlog in random parts of up to `most` messages, and apply it."""
        applied = []
        while behind := [at for at, feed in enumerate(self.feeds) if feed.fetched_to < feed.end]:
            feed = self.feeds[at := chance.choice(behind)]
            part = partitions[at][feed.fetched_to :][: chance.randint(1, most)]
            feed.receive(part, feed.fetched_to + len(part), feed.end, feed.end)
            applied += await self.drain()
        return applied


def deliver(feed, part, open_offsets=0):
    """A fetch that reaches the last stable offset. An open transaction may have more."""
    end = part[-1].offset + 1 if part else feed.fetched_to
    feed.receive(part, end, end, end + open_offsets)


def ids_of(applied):
    return [id for rows, _ in applied for id in rows.batch.ids]
