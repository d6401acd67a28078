"""The worker's life: starting, following the group, saving, and stopping.

`pipeline.py` is the path of a query through it.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from stream_knn.batch import QUERY, Batch
from stream_knn.config import Config, load_config
from stream_knn.kafka.claims import Claims
from stream_knn.kafka.cluster import Cluster
from stream_knn.kafka.connection import (
    CLOSE_SECONDS,
    RETRY_SECONDS,
    client_options,
    finish_within,
    reach,
)
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.group import Group
from stream_knn.kafka.health import PATIENCE_SECONDS, Health, is_passing
from stream_knn.kafka.inputs import Inputs
from stream_knn.kafka.monitor import Monitor
from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.outlook import LabelClock
from stream_knn.kafka.partitioner import partitions_of
from stream_knn.kafka.pipeline import Pipeline
from stream_knn.kafka.placing import place
from stream_knn.kafka.publisher import Publisher
from stream_knn.kafka.recovery import Duties, Recovery
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.standby import Standby
from stream_knn.kafka.standing import Standing
from stream_knn.kafka.store import HANDOVER_SECONDS, SETTLE_SECONDS, Store
from stream_knn.kafka.unpacking import load_kernel
from stream_knn.warm_up import COMPILING, warm_up

log = logging.getLogger(__name__)

START_SECONDS: Final = 60.0  # for a broker that is starting beside the worker
TICK_SECONDS: Final = 0.5  # between commits, and between looks at the cluster and the engine
STALL_SECONDS: Final = 15.0  # a wait longer than a rebalance or a change of leader is a fault
# Between looks at the other workers' offsets: little beside the time between snapshots.
HEARING_SECONDS: Final = 5.0
SURVEY_SECONDS: Final = 2.0  # With the handover, well within the time that a rebalance allows.


@dataclass(frozen=True)
class Settings:
    state_dir: Path
    snapshot_seconds: float = 60.0
    cold_start: bool = False
    patience: float = PATIENCE_SECONDS


class Worker:
    """Make it inside the event loop that runs it."""

    def __init__(self, config: Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._routes = routes = Routes(config)
        routes.check_config()
        self._options = options = client_options(config.kafka)
        self._health = health = Health(settings.patience)
        self._decoder = decoder = Decoder(config, routes, health)
        self._store = store = Store(config, settings.state_dir, self._settle)
        self._cluster, self._inputs = Cluster(options, routes.topics), Inputs(options)
        self._offsets = offsets = Offsets(config.name, options)
        self._standing = standing = Standing(routes, store, offsets)
        self._standby = (
            Standby(config, options, health, offsets, store, standing) if routes.keyed else None
        )
        self._standing_by: asyncio.Task[None] | None = None
        assignor = standing.assignor if routes.keyed else RangePartitionAssignor
        self._group = Group(config.name, options, assignor, self._settle, self._prepare_to_join)
        self.monitor = monitor = Monitor(config, health, self._inputs, decoder, store, self._group)
        self._recovery = Recovery(config, routes, self._inputs, offsets, decoder, monitor.lost)
        self._pipeline = Pipeline(config, health, decoder, store, monitor)
        self._publisher = Publisher(config.kafka, options, self._pipeline.replies.shrink)
        self._tasks: list[asyncio.Task[None]] = []
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The rebalance and the partition counts that the feeds were made for.
        self._followed: tuple[int, dict[str, int]] | None = None

    async def run(self) -> None:
        """Work until `stop` is called or something fails. Either way, save what was learned."""
        reading = self._spawn(self._start_and_read())
        try:
            await asyncio.shield(self._ended)
        finally:
            reading.cancel()
            saved = await self._shut_down()
        if not saved:
            raise OSError(f"the last snapshot could not be written to {self._settings.state_dir}")

    def stop(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a task whose failure ends the worker."""

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._ended.done():
                self._ended.set_exception(error)

        self._tasks = [each for each in self._tasks if not each.done()]
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    async def _start_and_read(self) -> None:
        config, routes, store = self._config, self._routes, self._store
        if not routes.keyed:
            store.lock_whole_model()
            await store.hold({None})
        await reach(config.kafka, self._options, min(START_SECONDS, self._settings.patience))
        await self._cluster.start(routes.required)
        routes.check_partitions(self._cluster.partitions)
        self._spawn(self._watch())
        await store.on_engine_thread(_load_kernels, config)
        await asyncio.gather(self._inputs.start(), self._publisher.start(), self._offsets.start())
        if standby := self._standby:
            shards = self._cluster.partitions[config.kafka.topics.queries]
            await store.spread_seed(shards)
            self._decoder.claims = claims = Claims(config, self._options, self._publisher, shards)
            await claims.start()
            self._spawn(claims.run())
            standby.decoder.claims = claims
            await standby.start(shards)
            await self._survey_patiently()
        # Joining comes last, so that no query waits for a worker that cannot yet answer.
        await self._group.start(routes.roles)
        for work in (self._group.run, self._publisher.run, self.monitor.run):
            self._spawn(work())
        for task in (
            self._pipeline.reply(self._publisher),
            self._commit_often(),
            self._hear_often(),
            self._save_often(),
        ):
            self._spawn(task)
        await self._read()

    async def _read(self) -> None:
        busy = False
        while True:
            owned = await self._group.assignment()
            try:
                if not self._is_current():
                    await self._follow(owned)
                await self._inputs.poll(wait=not busy)
            except OffsetOutOfRangeError:
                self._followed = None
            except (KafkaError, TimeoutError) as error:
                if not is_passing(error):
                    raise
                self._followed = None
                self._health.report("reading", str(error) or "the broker does not answer")
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._health.report("reading", None)
                busy = await self._pipeline.step(self._inputs.feeds, self._is_current)

    def _is_current(self) -> bool:
        present = (self._group.rebalances, self._cluster.partitions)
        return self._followed == present and self._group.rebalancing_since is None

    async def _follow(self, owned: set[TopicPartition]) -> None:
        """Make the shards and the feeds match the group's assignment and the topics."""
        self._followed = None
        rebalance, counts = self._group.rebalances, self._cluster.partitions
        self._routes.check_partitions(counts)
        if self._standing_by:
            self._standing_by.cancel()
        await self._pipeline.flush()
        store, numbers = self._store, self._routes.shards(owned)
        await store.hold(numbers)
        self._standing.note_assignment(numbers)
        self.monitor.outranked = len(self._standing.outranked)
        for shard in store.shards.values():
            # What another worker's copy has is not lost, however little this one can rebuild.
            is_safe = self._settings.cold_start or shard.number in self._standing.outranked
            if shard.is_cold and not is_safe:
                await self._recovery.refuse_amnesia(shard, counts, store.was_damaged(shard))
        committed = await self._offsets.committed(self._routes.partitions(counts))
        duties = Duties(owned, committed, self._pipeline.delivered, store.copies.replied)
        await self._recovery.follow(store.shards.values(), counts, duties)
        self._pipeline.delivered = dict(self._recovery.answered)
        store.note_replies(committed | self._pipeline.delivered)
        if self._standing.is_misreported():
            self._group.rejoin()
            return
        self._followed = rebalance, counts
        self.monitor.follow(owned)
        if self._standby:
            self._standing_by = self._spawn(self._stand_by(self._standby, counts))

    async def _survey_patiently(self) -> None:
        """Without a first survey, a stale copy would pass for a complete one."""
        while True:
            try:
                await self._standing.survey(self._cluster.partitions)
            except KafkaError as error:
                if not is_passing(error):
                    raise
                self._health.report("reading", str(error))
                await asyncio.sleep(RETRY_SECONDS)
            else:
                return

    async def _prepare_to_join(self) -> None:
        if self._routes.keyed:
            await finish_within(SURVEY_SECONDS, self._standing.survey(self._cluster.partitions))
            self._standing.prepare_report()

    async def _stand_by(self, standby: Standby, counts: dict[str, int]) -> None:
        # In a shared folder, the shards' new owners must have time to lock them.
        await asyncio.sleep(HANDOVER_SECONDS)
        while True:
            are_current = await standby.refresh(counts)
            if self._standing.is_misreported():
                await finish_within(SETTLE_SECONDS, self._settle())
                self._group.rejoin()
            pause = self._settings.snapshot_seconds if are_current else 0
            await asyncio.sleep(max(TICK_SECONDS, pause))

    async def _settle(self) -> None:
        await self._pipeline.flush()
        await self._commit()

    async def _commit(self) -> None:
        if self._followed and self._followed[0] == self._group.rebalances:
            self._store.note_replies(self._pipeline.delivered)
            await self._group.commit(self._pipeline.delivered)

    async def _hear(self) -> None:
        """Note how far the other workers have replied."""
        partitions = self._routes.partitions(self._cluster.partitions)
        others = [each for each in partitions if each not in self._pipeline.delivered]
        if others and self._group.rebalances:
            committed = await self._offsets.committed(others)
            self._store.note_replies(committed | self._pipeline.delivered)

    async def _hear_often(self) -> None:
        while True:
            await asyncio.sleep(HEARING_SECONDS)
            await finish_within(HEARING_SECONDS, self._hear())

    async def _commit_often(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self._commit()

    async def _save_often(self) -> None:
        store, interval = self._store, self._settings.snapshot_seconds
        while True:
            await asyncio.sleep(min(TICK_SECONDS, interval))
            if (due := store.unsaved(interval)) and not await store.save(due):
                await asyncio.sleep(interval)

    async def _watch(self) -> None:
        """Notice each way in which a client waits in silence."""
        report = self._health.report
        while True:
            self.monitor.is_connected = connected = await self._cluster.refresh()
            report("Kafka", None if connected else "no broker answers")
            missing = [
                each for each in self._routes.required if each not in self._cluster.partitions
            ]
            report("topics", f"{', '.join(missing)} no longer exists" if missing else None)
            report("publishing", self._publisher.stalled(STALL_SECONDS))
            starved = self._inputs.starved(STALL_SECONDS)
            report("fetching", f"nothing comes from {starved[0].topic}" if starved else None)
            since = self._group.rebalancing_since
            is_stuck = since is not None and time.monotonic() - since > STALL_SECONDS
            report("consumer group", "no partitions were assigned" if is_stuck else None)
            self._health.check_patience()
            await asyncio.sleep(TICK_SECONDS)

    async def _shut_down(self) -> bool:
        """Each wait on the broker has a deadline; together they come to four seconds."""
        self.monitor.is_stopping = True
        self._store.settle_seconds = 0
        if self._standing_by:
            self._standing_by.cancel()
        await finish_within(SETTLE_SECONDS, self._settle(), self._hear())
        saved = await self._store.save(list(self._store.shards.values()))
        for task in self._tasks:
            task.cancel()
        self._store.close()
        clients: list[Any] = [
            self._cluster,
            self._group,
            self._inputs,
            self._offsets,
            self._publisher,
        ]
        clients += filter(None, [self._decoder.claims, self._standby])
        await finish_within(CLOSE_SECONDS, *(each.stop() for each in clients))
        if self._standby:
            self._standby.close()
        return saved


def _load_kernels(config: Config) -> None:
    warm_up(lambda: log.info(COMPILING), config)
    load_own_kernels()


def load_own_kernels() -> None:
    """Load or compile the kernels that a worker needs besides the engine's."""
    partitions_of([b""], 1)
    load_kernel()
    config = load_config({"features": {"x": "number"}, "targets": {"y": "class"}})
    batch = Batch.blank(config, 0, QUERY)
    place(batch, np.empty(0))
    LabelClock().update(batch, np.empty(0), np.empty(0, np.int64))
