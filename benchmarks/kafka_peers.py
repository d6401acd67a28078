"""The workers that the Kafka benchmarks run beside ours, each in a process of its own.

    python -m benchmarks.kafka_peers batched|per_message|echo CONFIG

They deliver at least once, as ours does. The kNN peers get every advantage: their input is already
scaled and clean, they keep no order between the topics, and hnswlib uses every core, with a small
graph and a narrow search.
"""

import asyncio
import gc
import sys
import time
from itertools import repeat
from operator import attrgetter

import hnswlib
import msgpack
import msgspec
import numpy as np
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from stream_knn.config import load_config

BATCH = 4096
GRAPH = {"M": 12, "ef_construction": 64}
EF = 24


class Window:
    """A ring of samples. A new one takes over the oldest one's node in the graph."""

    def __init__(self, config):
        self.size, self.k, self.learned = config.window.size, config.model.k, 0
        self.ids, self.labels = np.empty(self.size, object), np.zeros(self.size, np.int64)
        self.graph = hnswlib.Index("l2", len(config.features))
        self.graph.init_index(self.size, **GRAPH)
        self.graph.set_ef(EF)

    def learn(self, ids, vectors, labels):
        slots = np.arange(self.learned, self.learned + len(ids)) % self.size
        self.graph.add_items(vectors, slots)
        self.ids[slots], self.labels[slots] = ids, labels
        self.learned += len(ids)

    def predict(self, ids, vectors):
        if self.learned < self.k:
            return list(map(Answer, ids, *[repeat(None)] * 4, strict=False))
        slots, squares = self.graph.knn_query(vectors, self.k)
        labels = self.labels[slots]
        columns = (labels.mean(axis=1), self.ids[slots], np.sqrt(squares), labels)
        return list(map(Answer, ids, *(column.tolist() for column in columns), strict=False))


class Answer(msgspec.Struct, gc=False):
    id: str
    late: float
    neighbors: list
    distances: list
    labels: list


async def publish(producer, topic, keys, values):
    """Send in as few batches as will hold them. Returns the acknowledgements to wait for."""
    acknowledgements, batch = [], producer.create_batch()
    for key, value in zip(keys, values, strict=True):
        while not batch.append(timestamp=None, key=key, value=value):
            acknowledgements.append(await producer.send_batch(batch, topic, partition=0))
            batch = producer.create_batch()
    return [*acknowledgements, await producer.send_batch(batch, topic, partition=0)]


async def batched(config, consumer, producer):
    topics, window = config.kafka.topics, Window(config)
    samples, queries = TopicPartition(topics.samples, 0), TopicPartition(topics.queries, 0)
    consumer.assign([samples, queries])
    fields = [("id", str), *((name, float) for name in config.features), ("late", int, 0)]
    decode = msgspec.msgpack.Decoder(msgspec.defstruct("Record", fields, gc=False)).decode
    encode, vector_of = msgspec.msgpack.Encoder().encode, attrgetter(*config.features)

    async def fetch(partition):
        fetched = await consumer.getmany(partition, timeout_ms=100, max_records=BATCH)
        messages = fetched.get(partition, [])
        records = [decode(message.value) for message in messages]
        vectors = np.array(list(map(vector_of, records)), np.float32)
        return messages, records, [record.id for record in records], vectors

    async def work():
        """Learn and answer on another thread, while the next batch is fetched and decoded."""
        if new_ids:
            await asyncio.to_thread(window.learn, new_ids, new_vectors, [r.late for r in new])
        if asked:
            answers = await asyncio.to_thread(window.predict, ids, vectors)
            keys = [message.key for message in asked]
            sent = await publish(producer, topics.predictions, keys, map(encode, answers))
            await asyncio.gather(*sent)
            await consumer.commit({queries: asked[-1].offset + 1})

    async def fetch_both():
        return await fetch(samples), await fetch(queries)

    ready = await fetch_both()
    while True:
        (_, new, new_ids, new_vectors), (asked, _, ids, vectors) = ready
        _, ready = await asyncio.gather(work(), fetch_both())


async def per_message(config, consumer, producer):
    """The worker that most people write first."""
    topics, window = config.kafka.topics, Window(config)
    partitions = [TopicPartition(topics.samples, 0), TopicPartition(topics.queries, 0)]
    consumer.assign(partitions)
    while True:
        for partition in partitions:
            message = await consumer.getone(partition)
            record = msgpack.unpackb(message.value)
            vector = [[record[name] for name in config.features]]
            if message.topic == topics.samples:
                window.learn([record["id"]], vector, [record["late"]])
            else:
                answer = msgspec.msgpack.encode(window.predict([record["id"]], vector)[0])
                await producer.send_and_wait(topics.predictions, answer, message.key)


async def echo(config, consumer, producer):
    topics, committed = config.kafka.topics, time.monotonic()
    consumer.assign([TopicPartition(topics.queries, 0)])
    while True:
        for messages in (await consumer.getmany(timeout_ms=100)).values():
            keys, values = zip(*((each.key, each.value) for each in messages), strict=True)
            sent = await publish(producer, topics.predictions, keys, values)
            if time.monotonic() - committed > 5:
                await asyncio.gather(*sent)
                await consumer.commit()
                committed = time.monotonic()


async def serve(kind, config):
    address = {"bootstrap_servers": config.kafka.bootstrap}
    group = {"group_id": config.name, "enable_auto_commit": kind == "per_message"}
    async with (
        AIOKafkaConsumer(
            **address, **group, auto_offset_reset="earliest", fetch_max_wait_ms=50
        ) as consumer,
        AIOKafkaProducer(**address, enable_idempotence=True, max_batch_size=1 << 19) as producer,
    ):
        worker = {"batched": batched, "per_message": per_message, "echo": echo}[kind]
        await worker(config, consumer, producer)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(200_000)
    asyncio.run(serve(sys.argv[1], load_config(sys.argv[2])))
