"""Which partition each value of `fields.key` belongs to.

Producers need not agree on a partitioner, and a worker sees only its own partitions, so none could
notice alone that a key has two models. Workers therefore claim each new key on a topic of their
own. Claims of one key share a partition there, so all see the same one first, and that one stands.
"""

import asyncio
from contextlib import suppress

import numpy as np
from aiokafka import AIOKafkaConsumer

from stream_knn.batch import SAMPLE, Batch
from stream_knn.config import Config
from stream_knn.kafka.connection import RETRY_SECONDS, Options
from stream_knn.kafka.publisher import Publisher


class Claims:
    def __init__(self, config: Config, options: Options, publisher: Publisher, shards: int) -> None:
        self._topic, self._field = config.kafka.topics.keys, config.fields.key
        self._limit = config.model.max_keys * shards
        self._publisher = publisher
        self._consumer = AIOKafkaConsumer(
            self._topic, **options, auto_offset_reset="earliest", fetch_max_wait_ms=200
        )
        self._homes: dict[str, int] = {}
        self._heard = asyncio.Event()

    async def start(self) -> None:
        await self._consumer.start()
        ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        for partition, end in ends.items():
            while await self._consumer.position(partition) < end:
                await self._listen()

    async def run(self) -> None:
        while True:
            await self._listen()

    async def stop(self) -> None:
        await self._consumer.stop()

    async def strays(self, batch: Batch, partition: int) -> dict[int, str]:
        """Claim the batch's new keys, and return the rows that belong elsewhere, with the cause."""
        assert batch.keys is not None
        keyed = np.flatnonzero(batch.roles <= SAMPLE)
        keys = dict.fromkeys(batch.keys[keyed].tolist())
        new = [key for key in keys if key not in self._homes]
        await self._claim(new[: max(0, self._limit - len(self._homes))], partition)
        causes = {
            key: self._cause(key, partition) for key in keys if self._homes.get(key) != partition
        }
        if not causes:
            return {}
        return {row: causes[key] for row in keyed.tolist() if (key := batch.keys[row]) in causes}

    async def _claim(self, keys: list[str], partition: int) -> None:
        if keys:
            claims = [(key.encode(), b"%d" % partition, ()) for key in keys]
            await self._publisher.put({self._topic: list(claims)})
        while not all(key in self._homes for key in keys):
            self._heard.clear()
            await self._heard.wait()

    async def _listen(self) -> None:
        fetched = await self._consumer.getmany(timeout_ms=RETRY_SECONDS * 1000)
        for records in fetched.values():
            for record in records:
                with suppress(AttributeError, TypeError, ValueError):  # not a worker's message
                    self._homes.setdefault(record.key.decode(), int(record.value))
        self._heard.set()

    def _cause(self, key: str, partition: int) -> str:
        if key not in self._homes:
            return f"{self._field}: there are {self._limit:,} keys already; raise model.max_keys"
        return (
            f"{self._field}: the key {key[:80]!r} has its model on partition {self._homes[key]}, "
            f"but arrived on partition {partition}; partition samples and queries by this field, "
            "with one partitioner"
        )
