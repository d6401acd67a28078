"""Keeps this folder's copies of other workers' shards current, as Kafka Streams' standbys are.

A copy that follows the topics loses nothing to their retention, and meets every tombstone. To spare
memory the copies take turns: one is loaded, caught up and saved, and then the next. In a shared
folder each shard is locked by its owner, so there is nothing to do.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, TypeVar

from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from stream_knn.config import Config
from stream_knn.kafka.connection import Options
from stream_knn.kafka.copies import Summary
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import Cursor, take_step
from stream_knn.kafka.health import Health, is_passing
from stream_knn.kafka.inputs import Inputs
from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.recovery import Recovery
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.shard import Shard
from stream_knn.kafka.standing import Standing
from stream_knn.kafka.store import Store
from stream_knn.state.directory import SnapshotFiles

log = logging.getLogger(__name__)

T = TypeVar("T")

# A copy that is far behind is saved after so long, so that it does not keep the others waiting.
TURN_SECONDS: Final = 30.0


class Standby:
    def __init__(
        self,
        config: Config,
        options: Options,
        health: Health,
        offsets: Offsets,
        store: Store,
        standing: Standing,
    ) -> None:
        self._routes = routes = Routes(config)
        self._store, self._copies, self._standing = store, store.copies, standing
        self._inputs, self.decoder = Inputs(options), Decoder(config, routes, health)
        self._recovery = Recovery(config, routes, self._inputs, offsets, self.decoder, Counter())
        # A thread of its own, so that no query waits for a copy to be loaded.
        self._thread = ThreadPoolExecutor(1, "standby")

    async def start(self, shards: int) -> None:
        await self._inputs.start()
        await self._on_thread(self._copies.take_stock, shards)

    def close(self) -> None:
        """Wait for a write that is under way, and release the locks."""
        self._thread.shutdown()

    async def stop(self) -> None:
        await self._inputs.stop()

    async def refresh(self, counts: Mapping[str, int]) -> bool:
        """Give a turn to each shard that is not this worker's. False if any is still behind."""
        are_current = True
        for number in range(self._routes.shard_count(counts)):
            if number in self._store.shards:
                continue
            slot = self._copies.slot(number)
            try:
                if summary := await self._on_thread(self._copies.borrow, number, slot):
                    are_current &= await self._take_turn(number, slot, summary, counts)
            except (KafkaError, TimeoutError) as error:
                if not isinstance(error, OffsetOutOfRangeError) and not is_passing(error):
                    raise
                log.debug("the copy of %s waits for its next turn: %r", slot.name, error)
            except OSError as error:
                self._store.note_failure(slot, error)
            finally:
                self._inputs.follow([])
                # Even if this task is canceled, the lock is held until the thread is done with it.
                self._thread.submit(slot.unlock)
        return are_current

    async def _take_turn(
        self, number: int, slot: SnapshotFiles, summary: Summary, counts: Mapping[str, int]
    ) -> bool:
        bounds = await self._inputs.survey(self._routes.reading(number, (), counts))
        feeding = self._routes.feeding(number, (), counts)
        lineage = summary.caught_up({partition: bounds[partition].begin for partition in feeding})
        if self._standing.is_superseded(number, lineage):
            log.warning(
                "replacing %s: it may have missed a tombstone that Kafka has dropped, and another "
                "worker has a better copy",
                slot.current,
            )
            await self._on_thread(self._copies.remove, number, slot)
        elif all(summary.cursors.get(p, Cursor(0)).offset == bounds[p].end for p in bounds):
            return True
        shard = await self._on_thread(self._copies.restore, number, slot)
        is_current = await self._catch_up(shard, counts)
        await self._on_thread(self._save, shard, slot)
        return is_current

    async def _catch_up(self, shard: Shard, counts: Mapping[str, int]) -> bool:
        """Apply what the topics hold now. The shard's owner sends the replies."""
        feeds = await self._recovery.follow([shard], counts)
        ends, busy = [feed.end for feed in feeds], False
        deadline = time.monotonic() + TURN_SECONDS
        while any(feed.cursor.offset < end for feed, end in zip(feeds, ends, strict=True)):
            if time.monotonic() > deadline:
                return False
            await self._inputs.poll(wait=not busy)
            await self.decoder.refill(feeds)
            if step := take_step(feeds):
                await self._on_thread(shard.apply, step)
            busy = bool(step) and any(feed.fetched for feed in feeds)
        return True

    def _save(self, shard: Shard, slot: SnapshotFiles) -> None:
        self._copies.save(shard.number, slot, shard.state(), purge=shard.has_forgotten)

    def _on_thread(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._thread.submit(work, *arguments))
