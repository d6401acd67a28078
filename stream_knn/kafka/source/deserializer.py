"""Turns the buffers' fetched messages into rows that can be merged."""

import time
from collections.abc import Sequence

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.kafka.health import Health
from stream_knn.kafka.messages import Failure, KafkaRecord
from stream_knn.kafka.source.buffer import DecodedRecords, PartitionBuffer
from stream_knn.kafka.source.key_registry import KeyRegistry
from stream_knn.kafka.topology import Topology
from stream_knn.records.coercion import as_floats
from stream_knn.records.messages import Decoded, MessageReader


class Deserializer:
    def __init__(self, config: Config, health: Health) -> None:
        self._health = health
        self._reader, self._roles = MessageReader(config), Topology(config).roles
        self.category_names = self._reader.category_names
        self.key_registry: KeyRegistry | None = None
        self.skipped = 0

    async def refill(self, buffers: Sequence[PartitionBuffer]) -> None:
        """Decode until each buffer has enough rows ready, nothing more fetched, or no more room."""
        for buffer in buffers:
            while buffer.wants_decoding:
                if records := buffer.read_ahead.next_chunk():
                    await self._decode_chunk(buffer, records)

    async def decode(
        self, partition: TopicPartition, records: Sequence[KafkaRecord], topic_epoch: int = 0
    ) -> tuple[Decoded, Array]:
        """Decode messages of one partition. Also returns their timestamps, in seconds."""
        topic, number = partition
        timestamps = as_floats([record.timestamp for record in records]) / 1000
        timestamps[timestamps < 0] = np.nan
        suffix = f"#{topic_epoch}" if topic_epoch else ""

        def read() -> Decoded:
            return self._reader.read(
                [record.value for record in records],
                lambda at: records[at].key,
                timestamps,
                self._roles[topic],
                lambda at: f"{topic}:{number}:{records[at].offset}{suffix}",
                time.time(),
            )

        return await self._health.run_codec(read), timestamps

    async def _decode_chunk(self, buffer: PartitionBuffer, records: list[KafkaRecord]) -> None:
        partition = buffer.partition
        decoded, timestamps = await self.decode(partition, records, buffer.cursor.topic_epoch)
        self.skipped += decoded.skipped
        failures = [
            Failure(partition, records[each.position], *each[1:]) for each in decoded.rejected
        ]
        at = decoded.positions
        kept = np.fromiter(records, object, len(records))[at]
        order = np.zeros(len(at), np.int64)  # The buffer fills it in.
        rows = DecodedRecords(decoded.batch, kept, _offsets(records, at), timestamps[at], order)
        registry, number = self.key_registry, partition.partition
        if registry and (wrong := await registry.mispartitioned_rows(rows.batch, number)):
            last_rows = {rows.offsets[row]: row for row in wrong}  # one for each message
            failures += [rows.failure(partition, row, wrong[row]) for row in last_rows.values()]
            failures.sort(key=lambda failure: failure.record.offset)
            rows = rows.take(np.flatnonzero(~np.isin(rows.offsets, list(last_rows))))
        buffer.failures += [each for each in failures if each.record.offset >= buffer.reply_from]
        buffer.append(rows)


def _offsets(records: Sequence[KafkaRecord], positions: Array) -> Array:
    if records[-1].offset - records[0].offset == len(records) - 1:  # No gaps, as is usual.
        return positions + records[0].offset
    return np.array([record.offset for record in records]).take(positions)
