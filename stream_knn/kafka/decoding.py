"""Turns a feed's fetched messages into rows that are ready to merge."""

import time
from collections.abc import Sequence

import numpy as np
from aiokafka import ConsumerRecord

from stream_knn.batch import ASK, Array
from stream_knn.config import Config
from stream_knn.kafka.claims import Claims
from stream_knn.kafka.feed import Failure, Feed, Rows, merge_order
from stream_knn.kafka.health import Health, with_codec
from stream_knn.kafka.routes import Routes
from stream_knn.records.messages import Decoded, MessageReader


class Decoder:
    def __init__(self, config: Config, routes: Routes, health: Health) -> None:
        self._config, self._routes, self._health = config, routes, health
        self._reader = MessageReader(config)
        self.claims: Claims | None = None
        self.skipped = 0

    async def read(
        self, records: Sequence[ConsumerRecord], rebirths: int = 0
    ) -> tuple[Decoded, Array]:
        """Decode messages of one partition. Also returns their timestamps, in seconds."""
        topic, partition = records[0].topic, records[0].partition
        timestamps = np.array([record.timestamp for record in records]) / 1000
        suffix = f"#{rebirths}" if rebirths else ""
        decoded = await with_codec(
            self._config,
            self._health,
            lambda: self._reader.read(
                [record.value for record in records],
                [record.key for record in records],
                timestamps,
                self._routes.roles[topic],
                lambda at: f"{topic}:{partition}:{records[at].offset}{suffix}",
                time.time(),
            ),
        )
        return decoded, timestamps

    async def refill(self, feed: Feed) -> None:
        """Decode the next chunk of a feed that has no rows left."""
        records = feed.next_chunk()
        decoded, timestamps = await self.read(records, feed.cursor.rebirths)
        self.skipped += decoded.skipped
        failures = [Failure(records[each.position], *each[1:]) for each in decoded.rejected]
        at = decoded.positions
        offsets = np.array([record.offset for record in records])[at]
        rows = Rows(
            decoded.batch,
            np.fromiter(records, object, len(records))[at],
            offsets,
            merge_order(decoded.batch, timestamps[at]),
            offsets >= feed.answer_from,
        )
        claims = self.claims
        if claims and (strays := await claims.strays(rows.batch, feed.partition.partition)):
            failures += [failure_of(rows, row, cause) for row, cause in strays.items()]
            failures.sort(key=lambda failure: failure.record.offset)
            rows = rows.take(np.delete(np.arange(len(rows)), list(strays)))
        feed.failures += [each for each in failures if each.record.offset >= feed.answer_from]
        feed.accept(rows)


def failure_of(rows: Rows, row: int, cause: str) -> Failure:
    return Failure(rows.records[row], cause, rows.batch.ids[row], rows.batch.roles[row] <= ASK)
