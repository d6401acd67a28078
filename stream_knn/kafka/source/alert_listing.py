"""Follows the alerts topic, and keeps the items that it *lists*: those at risk or overdue."""

import asyncio
from functools import partial
from typing import Final, NamedTuple

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRecord

from stream_knn.alert import AT_RISK, CHANGES, OVERDUE
from stream_knn.config import Config
from stream_knn.kafka.connection import REQUEST_SECONDS, Options
from stream_knn.kafka.health import Health
from stream_knn.kafka.sink.serializer import SHARD_HEADER
from stream_knn.records.serde.codecs import UNDECODABLE, decoder

SPAN: Final = 1_000_000  # the newest alerts, which a worker reads as it starts
_AT_ONCE: Final = 256  # alerts to decode in about a millisecond
_POLL_MS: Final = 100
_LISTING: Final = {CHANGES[change]: change for change in (AT_RISK, OVERDUE)}


class _Heard(msgspec.Struct):
    id: str
    change: str
    revision: int
    time: str | None = None


class Listed(NamedTuple):
    change: int
    revision: int
    shard: int | None


class AlertListing:
    def __init__(self, config: Config, options: Options, health: Health) -> None:
        self._health, self._decode = health, decoder(config)
        self._consumer = AIOKafkaConsumer(
            config.kafka.topics.alerts,
            **options,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=_POLL_MS,
        )
        self._has_begun = False
        self.items: dict[str, Listed] = {}
        self.fresh: set[str] = set()
        """The ids that were listed since this was last emptied."""
        self.earliest: str | None = None
        """The earliest time of any alert that was read."""

    async def start(self) -> None:
        await self._consumer.start()

    async def stop(self) -> None:
        await self._consumer.stop()

    async def read_to_end(self) -> None:
        consumer = self._consumer
        async with asyncio.timeout(REQUEST_SECONDS):
            ends = await consumer.end_offsets(list(consumer.assignment()))
            if not self._has_begun:
                for partition, begin in (await consumer.beginning_offsets(list(ends))).items():
                    consumer.seek(partition, max(begin, ends[partition] - SPAN // len(ends)))
                self._has_begun = bool(ends)
        for partition, end in ends.items():
            while partition in consumer.assignment() and await consumer.position(partition) < end:
                fetched = await consumer.getmany(timeout_ms=_POLL_MS, max_records=_AT_ONCE)
                records = [record for each in fetched.values() for record in each]
                # Shielded, since the consumer would not give these again.
                await asyncio.shield(self._take_in(records))

    async def _take_in(self, records: list[ConsumerRecord]) -> None:
        for alert, shard in await self._health.run_codec(partial(self._decoded, records)):
            self.earliest = min(filter(None, [self.earliest, alert.time]), default=None)
            if alert.change in _LISTING:
                self.items[alert.id] = Listed(_LISTING[alert.change], alert.revision, shard)
                self.fresh.add(alert.id)
            else:
                self.items.pop(alert.id, None)
                self.fresh.discard(alert.id)

    def _decoded(self, records: list[ConsumerRecord]) -> list[tuple[_Heard, int | None]]:
        """Whatever else the topic holds is passed over."""
        heard = []
        for record in records:
            try:
                shard = dict(record.headers).get(SHARD_HEADER)
                alert = msgspec.convert(self._decode(record.value), _Heard)
                heard.append((alert, None if shard is None else int(shard)))
            except UNDECODABLE:
                continue
        return heard
