"""Publishes records to the topic of one role."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.kafka.cluster import Cluster
from stream_knn.kafka.connection import BrokerError, client_options, stop_clients
from stream_knn.kafka.health import Health
from stream_knn.kafka.messages import Message
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.topology import Topology
from stream_knn.records.files.outbox import Outbox, Outgoing
from stream_knn.records.serde.codecs import encoder

DELIVERY_SECONDS: Final = 60.0


def topic_for(config: Config, role: str) -> str:
    topic: str | None = getattr(config.kafka.topics, role)
    if topic is None:
        raise UserError("the config has no topic of outcomes; name one in kafka.topics.outcomes")
    if len(Topology(config).roles[topic]) > 1:
        raise UserError(
            f"{topic} serves more than one role, so its events must be interleaved, and `send` "
            "publishes one role at a time; give each role its own topic, or use a Kafka producer"
        )
    return topic


@asynccontextmanager
async def publishing(config: Config, topics: list[str]) -> AsyncIterator[Producer]:
    options = client_options(config.kafka)
    cluster, producer = Cluster(options, topics), Producer(config.kafka, options)
    try:
        await cluster.start(topics)
        yield producer
    finally:
        await stop_clients(producer, cluster)


async def send_outbox(config: Config, role: str, outbox: Outbox) -> int:
    """Publish a file's records in order, and return their number."""
    topic, encode = topic_for(config, role), encoder(config, role)
    health = Health(config, DELIVERY_SECONDS)

    def as_messages(chunk: list[Outgoing]) -> list[Message]:
        # With `fields.key`, a key's samples and queries must meet on one partition.
        return [((key or id).encode(), encode(record), ()) for id, key, record in chunk]

    sent = 0
    async with publishing(config, [topic]) as producer:
        for chunk in outbox:
            messages = await health.run_codec(partial(as_messages, chunk))
            try:
                await asyncio.wait_for(producer.deliver({topic: messages}), DELIVERY_SECONDS)
            except TimeoutError:
                cause = producer.stalled(0)
                raise BrokerError(f"gave up after {sent:,} messages: {cause}") from None
            sent += len(chunk)
    return sent
