"""Turns a feed's fetched messages into rows that are ready to merge."""

import time
from collections.abc import Sequence

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.batch import ASK, QUERY
from stream_knn.config import Config
from stream_knn.kafka.claims import Claims
from stream_knn.kafka.feed import Contents, Failure, Feed
from stream_knn.kafka.health import Health, with_codec
from stream_knn.kafka.read_ahead import MESSAGE_OVERHEAD_BYTES
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.rows import Rows, timestamps_of
from stream_knn.kafka.unpacking import Record
from stream_knn.records.messages import Decoded, MessageReader


class Decoder:
    def __init__(self, config: Config, routes: Routes, health: Health) -> None:
        self._config, self._routes, self._health = config, routes, health
        self._reader = MessageReader(config)
        self.claims: Claims | None = None
        self.skipped = 0

    async def read(
        self, partition: TopicPartition, records: Sequence[Record], rebirths: int = 0
    ) -> tuple[Decoded, Array]:
        """Decode messages of one partition. Also returns their timestamps, in seconds."""
        topic, number = partition
        timestamps = timestamps_of(records)
        suffix = f"#{rebirths}" if rebirths else ""
        decoded = await with_codec(
            self._config,
            self._health,
            lambda: self._reader.read(
                [record.value for record in records],
                lambda at: records[at].key,
                timestamps,
                self._routes.roles[topic],
                lambda at: f"{topic}:{number}:{records[at].offset}{suffix}",
                time.time(),
            ),
        )
        return decoded, timestamps

    async def refill(self, feeds: Sequence[Feed]) -> None:
        """Decode until each feed has enough rows ready, nothing more fetched, or no more room."""
        for feed in feeds:
            if feed.contents is None:
                self._introduce(feed)
            while feed.wants_decoding:
                if records := feed.read_ahead.next_chunk():
                    await self._decode_chunk(feed, records)

    def _introduce(self, feed: Feed) -> None:
        config = self._config
        labels = self._routes.roles[feed.partition.topic] != {QUERY}
        has_deadline = any(target.kind == "deadline" for target in config.targets.values())
        feed.contents = Contents(labels, deadline_labels=labels and has_deadline)
        # Every row has a float for each feature, even an outcome or a tombstone.
        feed.read_ahead.overhead = MESSAGE_OVERHEAD_BYTES + config.width * np.float64().itemsize

    async def _decode_chunk(self, feed: Feed, records: list[Record]) -> None:
        partition = feed.partition
        decoded, timestamps = await self.read(partition, records, feed.cursor.rebirths)
        self.skipped += decoded.skipped
        failures = [
            Failure(partition, records[each.position], *each[1:]) for each in decoded.rejected
        ]
        at = decoded.positions
        offsets = _offsets(records, at)
        rows = Rows(
            decoded.batch,
            np.fromiter(records, object, len(records))[at],
            offsets,
            timestamps[at],
            order=np.zeros(len(at), np.int64),  # The feed places them among its other rows.
            owed=offsets >= feed.answer_from,
        )
        claims = self.claims
        if claims and (strays := await claims.strays(rows.batch, partition.partition)):
            failures += [failure_of(partition, rows, row, cause) for row, cause in strays.items()]
            failures.sort(key=lambda failure: failure.record.offset)
            rows = rows.take(np.delete(np.arange(len(rows)), list(strays)))
        feed.failures += [each for each in failures if each.record.offset >= feed.answer_from]
        feed.accept(rows)


def _offsets(records: Sequence[Record], positions: Array) -> Array:
    if records[-1].offset - records[0].offset == len(records) - 1:  # No gaps, as is usual.
        return positions + records[0].offset
    return np.array([record.offset for record in records]).take(positions)


def failure_of(partition: TopicPartition, rows: Rows, row: int, cause: str) -> Failure:
    batch = rows.batch
    return Failure(partition, rows.records[row], cause, batch.ids[row], batch.roles[row] <= ASK)
