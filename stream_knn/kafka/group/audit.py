"""Sees that each item which the alerts topic lists gets its `closed`, whoever listed it.

Replicas differ a little in risk, so the last speaker may have called an item at risk which this
worker's engine never did, and would never close. A worker therefore follows the alerts topic, and
keeps the items that it *lists*: those whose last alert is `at_risk` or `overdue`. Whenever one of
its own is newly listed or may have closed, it makes sure in this order:

1. It applies all that the input topics held, and so knows as much as any earlier speaker did.
2. It asks the engine whether the item is still open.
3. It waits for its own alerts to be delivered, and reads the alerts topic to its end.
4. For an item that is not open and is still listed, it sends `closed`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import batched
from typing import Final, NamedTuple

import msgspec
import numpy as np
from aiokafka import AIOKafkaConsumer, ConsumerRecord
from aiokafka.errors import KafkaError

from stream_knn.alert import CLOSED, AlertEntry, Alerts
from stream_knn.batch import ASK, Batch
from stream_knn.config import Config
from stream_knn.kafka.connection import REQUEST_SECONDS, Options
from stream_knn.kafka.health import Health, is_transient
from stream_knn.kafka.marks import Duty
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.shard import Shard, StepResult
from stream_knn.kafka.sink.partitioner import partitions_of_texts
from stream_knn.kafka.sink.serializer import SHARD_HEADER, ShardAlerts
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.prediction import BY_UPDATE
from stream_knn.records.serde.codecs import UNDECODABLE, decoder

log = logging.getLogger(__name__)

ROUND_SECONDS: Final = 1.0  # far longer than a fetch takes to tell where its partitions end
SPAN: Final = 1_000_000  # the newest alerts, which a worker reads as it starts
_AT_ONCE: Final = 128  # alerts to decode or items to ask about, in a millisecond or two
_POLL_MS: Final = 100


class _Heard(msgspec.Struct):
    id: str
    change: str
    revision: int


class _Listing(NamedTuple):
    revision: int
    shard: int | None


class Round(NamedTuple):
    """What a round needs of the worker, for as long as its assignment lasts."""

    duty: Duty
    buffers: Sequence[PartitionBuffer]
    flush: Callable[[], Awaitable[None]]
    publish: Callable[[StepResult], Awaitable[None]]


class Audit:
    def __init__(
        self, config: Config, options: Options, health: Health, manager: ShardManager
    ) -> None:
        self._config, self._health, self._manager = config, health, manager
        self._decode = decoder(config)
        self._consumer = AIOKafkaConsumer(
            config.kafka.topics.alerts,
            **options,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=_POLL_MS,
        )
        self._has_begun = False
        self._listed: dict[str, _Listing] = {}
        self._doubtful: set[str] = set()

    async def start(self) -> None:
        await self._consumer.start()

    async def stop(self) -> None:
        await self._consumer.stop()

    def note_closings(self, ids: Collection[str]) -> None:
        self._doubtful.update(filter(self._listed.__contains__, ids))

    async def run(self, worker: Round) -> None:
        """Cancel it when the assignment changes."""
        self._doubtful.update(self._listed)
        while True:
            try:
                await self._read_to_end()
                await self._check(worker)
            except (KafkaError, TimeoutError) as error:
                if not is_transient(error):
                    raise
                log.debug("the alerts topic waits for the next round: %r", error)
                self._doubtful.update(self._listed)
                await asyncio.sleep(ROUND_SECONDS)

    async def _check(self, worker: Round) -> None:
        doubted, self._doubtful = self._own(self._doubtful, worker.duty), set()
        await asyncio.sleep(ROUND_SECONDS)
        if not doubted:
            return
        for buffer, end in [(each, each.end) for each in worker.buffers]:
            while buffer.cursor.offset < end:
                await asyncio.sleep(ROUND_SECONDS / 10)
        gone: dict[str, _Listing] = {}
        for number, shard in self._manager.shards.items():
            ids = [id for id, each in doubted.items() if each.shard == number]
            for some in batched(ids, _AT_ONCE, strict=False):
                closed = await self._manager.on_engine_thread(_not_open, shard, some)
                gone |= {id: doubted[id] for id in closed}
        if gone:
            await worker.flush()
            await self._read_to_end()
            await self._close(
                {id: e for id, e in gone.items() if self._listed.get(id) is e}, worker
            )

    def _own(self, ids: Collection[str], duty: Duty) -> dict[str, _Listing]:
        listed = {id: self._listed[id] for id in self._listed.keys() & ids}
        if self._config.fields.key is not None:
            return {id: each for id, each in listed.items() if each.shard in duty.marks}
        numbers = zip(
            listed.items(), partitions_of_texts(listed, duty.partitions).tolist(), strict=True
        )
        return {id: each for (id, each), number in numbers if number in duty.marks}

    async def _close(self, listed: dict[str, _Listing], worker: Round) -> None:
        result = StepResult.empty()
        for number, shard in list(self._manager.shards.items()):
            if ids := [id for id, each in listed.items() if each.shard == number]:
                clock = (await self._manager.on_engine_thread(shard.engine.stats)).clock
                entries = AlertEntry.new(len(ids), trigger=BY_UPDATE, change=CLOSED, risk=np.nan)
                entries["time"] = np.nan if clock is None else clock
                entries["revision"] = [listed[id].revision + 1 for id in ids]
                statuses = np.empty(len(ids), object) if self._config.has_stages else None
                result.add(ShardAlerts(Alerts(np.array(ids, object), statuses, entries), number))
        if result.alerts:
            log.info("closing %d items that the alerts topic still lists", len(listed))
            await worker.publish(result)
            await worker.flush()

    async def _read_to_end(self) -> None:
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
            if alert.change in ("at_risk", "overdue"):
                self._listed[alert.id] = _Listing(alert.revision, shard)
                self._doubtful.add(alert.id)
            else:
                self._listed.pop(alert.id, None)
                self._doubtful.discard(alert.id)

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


def _not_open(shard: Shard, ids: Sequence[str]) -> set[str]:
    asks = Batch.blank(shard.engine.config, len(ids), ASK)
    asks.ids[:] = ids
    return set(ids) - set(shard.engine.process(asks).ids.tolist())
