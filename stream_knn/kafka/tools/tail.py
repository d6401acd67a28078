"""Reads the predictions topic, or the alerts."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import BinaryIO, Final

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRecord

from stream_knn.config import Config
from stream_knn.kafka.cluster import Cluster
from stream_knn.kafka.connection import BrokerError, client_options, stop_clients
from stream_knn.kafka.health import Health
from stream_knn.records.serde.codecs import UNDECODABLE, decoder

log = logging.getLogger(__name__)

POLL_MS: Final = 1000
_LOST_POLLS: Final = 30  # a broker's restart may take this long


async def copy_topic(
    config: Config, topic: str, out: BinaryIO, from_start: bool, follow: bool
) -> None:
    """Write the predictions or the alerts as JSON Lines."""
    decode, health = decoder(config), Health(config)

    def as_lines(records: list[ConsumerRecord]) -> bytes:
        lines = []
        for record in records:
            try:
                lines.append(msgspec.json.encode(decode(record.value)) + b"\n")
            except UNDECODABLE:
                origin = f"partition {record.partition} offset {record.offset}"
                log.warning("skipping %s, which is not %s", origin, config.kafka.format)
        return b"".join(lines)

    async with aclosing(read_topic(config, topic, from_start, follow)) as stream:
        async for records in stream:
            out.write(await health.run_codec(partial(as_lines, records)))
            out.flush()


def read_predictions(config: Config) -> AsyncGenerator[list[ConsumerRecord]]:
    return read_topic(config, config.kafka.topics.predictions)


async def read_topic(
    config: Config, topic: str, from_start: bool = True, follow: bool = True
) -> AsyncGenerator[list[ConsumerRecord]]:
    """Yield messages as they come. Without `follow`, end at what was the end at the start."""
    options = client_options(config.kafka)
    cluster = Cluster(options, [topic])
    consumer = AIOKafkaConsumer(
        topic,
        **options,
        auto_offset_reset="earliest" if from_start else "latest",
        isolation_level="read_committed",
        fetch_max_wait_ms=POLL_MS // 10,
    )
    try:
        await cluster.start([topic])
        await consumer.start()
        ends = await consumer.end_offsets(list(consumer.assignment()))
        silent = 0
        while follow or any([await consumer.position(each) < end for each, end in ends.items()]):
            fetched = await consumer.getmany(timeout_ms=POLL_MS)
            for records in fetched.values():
                yield records
            silent = 0 if fetched or await cluster.refresh() else silent + 1
            if silent > _LOST_POLLS:
                raise BrokerError(f"lost the connection to Kafka at {config.kafka.bootstrap}")
    finally:
        await stop_clients(consumer, cluster)
