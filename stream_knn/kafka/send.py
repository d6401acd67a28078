"""Publishes records to the topic of one role."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.kafka.cluster import Cluster
from stream_knn.kafka.connection import (
    CLOSE_SECONDS,
    BrokerError,
    client_options,
    finish_within,
    reach,
)
from stream_knn.kafka.health import Health, with_codec
from stream_knn.kafka.limits import Message
from stream_knn.kafka.publisher import Publisher
from stream_knn.kafka.routes import Routes
from stream_knn.records.files.outbox import Outbox, Outgoing
from stream_knn.records.serde.codecs import encoder

DELIVERY_SECONDS: Final = 60.0


def topic_for(config: Config, role: str) -> str:
    topic: str | None = getattr(config.kafka.topics, role)
    if topic is None:
        raise UserError("the config has no topic of outcomes; name one in kafka.topics.outcomes")
    if len(Routes(config).roles[topic]) > 1:
        raise UserError(
            f"{topic} serves more than one role, so its events must be interleaved, and `send` "
            "publishes one role at a time; give each role its own topic, or use a Kafka producer"
        )
    return topic


@asynccontextmanager
async def publishing(config: Config, topics: list[str]) -> AsyncIterator[Publisher]:
    options = client_options(config.kafka)
    await reach(config.kafka, options)
    cluster, publisher = Cluster(options, topics), Publisher(config.kafka, options)
    try:
        await cluster.start(topics)
        yield publisher
    finally:
        await finish_within(CLOSE_SECONDS, publisher.stop(), cluster.stop())


async def send_outbox(config: Config, role: str, outbox: Outbox) -> int:
    """Publish a file's records in order, and return their number."""
    topic, encode, health = topic_for(config, role), encoder(config, role), Health(DELIVERY_SECONDS)

    def as_messages(chunk: list[Outgoing]) -> list[Message]:
        # With `fields.key`, a key's samples and queries must meet on one partition.
        return [((key or id).encode(), encode(record), ()) for id, key, record in chunk]

    sent = 0
    async with publishing(config, [topic]) as publisher:
        for chunk in outbox:
            messages = await with_codec(config, health, partial(as_messages, chunk))
            try:
                await asyncio.wait_for(publisher.deliver({topic: messages}), DELIVERY_SECONDS)
            except TimeoutError:
                cause = publisher.stalled(0)
                raise BrokerError(f"gave up after {sent:,} messages: {cause}") from None
            sent += len(chunk)
    return sent
