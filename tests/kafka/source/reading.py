"""Drives the worker's reading side with no broker."""

from dataclasses import dataclass, field

import msgpack
import numpy as np
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from stream_knn.config import load_config
from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.health import Health
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.merge import merge_ready
from stream_knn.kafka.topology import Topology
from tests.kafka.configs import START

TOPICS = {"kafka": {"topics": {role: role for role in ("samples", "queries", "outcomes")}}}
CLASSES = {"features": {"x": "number"}, "targets": {"y": "class"}} | TOPICS
DEADLINES = {"features": {"x": "number"}, "targets": {"late": "deadline"}} | TOPICS
CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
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


class Listed:
    """Stands in for `RecordBatches`, with messages that are objects already."""

    def __init__(self, records, position):
        self._records, self.position = records, position
        self._ends = np.cumsum([0, *(len(r.key or b"") + len(r.value or b"") for r in records)])
        self.size = int(self._ends[-1])

    def runs(self, max_count, max_bytes):
        ends, end = self._ends, 0
        while end < len(self._records):
            begin, filled = end, int(ends.searchsorted(ends[end] + max_bytes))
            end = min(filled, begin + max_count, len(self._records))
            yield list(self._records[begin:end]), int(ends[end] - ends[begin])


def merged(step):
    """All of a step's rows in order, with their transit."""
    parts = {each.partition: each.rows for each in step.slices if each.rows}
    return step.merge(parts) if parts else None


class Reading:
    """`ends` has the end offset of each topic and partition, as a worker finds at its start."""

    def __init__(self, table, ends):
        config = load_config(table)
        self._deserializer, contents = (
            Deserializer(config, Health(config)),
            Topology(config).contents,
        )
        self.buffers = [
            PartitionBuffer(TopicPartition(topic, number), Cursor(0), 0, end, contents(topic))
            for (topic, number), end in ends.items()
        ]

    async def decode(self):
        await self._deserializer.refill(self.buffers)

    async def step(self):
        await self.decode()
        return merge_ready(self.buffers)

    async def drain(self):
        """The merged rows and the transit of each step, until the merge waits for a fetch."""
        applied = []
        while step := await self.step():
            applied += filter(None, [merged(step)])
        return applied

    async def work_off(self, partitions, chance, most):
        """Fetch a backlog in random parts of up to `most` messages, and apply it."""
        applied = []
        while behind := [
            at for at, buffer in enumerate(self.buffers) if buffer.fetched_to < buffer.end
        ]:
            buffer = self.buffers[at := chance.choice(behind)]
            part = partitions[at][buffer.fetched_to :][: chance.randint(1, most)]
            buffer.receive(Listed(part, buffer.fetched_to + len(part)), buffer.end, buffer.end)
            applied += await self.drain()
        return applied


def deliver(buffer, part, open_offsets=0):
    """A fetch that reaches the last stable offset. An open transaction may have more."""
    end = part[-1].offset + 1 if part else buffer.fetched_to
    buffer.receive(Listed(part, end), end, end + open_offsets)


def ids_of(applied):
    return [id for rows, _ in applied for id in rows.batch.ids]
