"""What the cluster says about its topics, and whether it still answers."""

import asyncio
from collections.abc import Collection
from typing import Final

from aiokafka import AIOKafkaClient

from stream_knn.errors import UserError
from stream_knn.kafka.connection import CONNECT_SECONDS, BrokerError, Options, reach
from stream_knn.kafka.topology import Counts

# A broker that creates topics on first use needs a moment before it lists them.
_CREATION_TRIES: Final = 15
CREATION_SECONDS: Final = 3.0


class Cluster:
    def __init__(self, options: Options, topics: Collection[str]) -> None:
        self._client, self._options, self._topics = AIOKafkaClient(**options), options, topics
        self.counts: Counts = {}

    async def start(self, required: Collection[str], patience: float = 0) -> None:
        await reach(self._options, patience)
        await self._client.bootstrap()
        self._client.set_topics(self._topics)
        for _ in range(_CREATION_TRIES):
            answered = await self.refresh()
            if barred := self._client.cluster.unauthorized_topics & set(required):
                raise UserError(f"this login may not use the topic {', '.join(sorted(barred))}")
            if not (missing := self.missing(required)):
                return
            if not answered:
                addresses = ", ".join(f"{b.host}:{b.port}" for b in self._client.cluster.brokers())
                raise BrokerError(
                    "the bootstrap server answers, but no broker at the addresses that it gives "
                    f"({addresses}); check the brokers' advertised.listeners"
                )
            await asyncio.sleep(CREATION_SECONDS / _CREATION_TRIES)
        raise UserError(f"no such topic: {missing}; `stream-knn topics` creates them")

    async def refresh(self) -> bool:
        """Ask again. False if no broker answered."""
        try:
            if not await asyncio.wait_for(self._client.force_metadata_update(), CONNECT_SECONDS):
                return False
        except TimeoutError:
            return False
        found = {topic: self._client.cluster.partitions_for_topic(topic) for topic in self._topics}
        self.counts = {topic: len(numbers) for topic, numbers in found.items() if numbers}
        return True

    def missing(self, topics: Collection[str]) -> str:
        return ", ".join(topic for topic in topics if topic not in self.counts)

    async def stop(self) -> None:
        await self._client.close()
