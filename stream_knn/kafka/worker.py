"""The worker's life: starting, taking its assignment, committing, saving, and stopping.

`pipeline.py` is the path of a query through it.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

import numpy as np
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from stream_knn.batch import QUERY, Batch
from stream_knn.config import Config, load_config
from stream_knn.kafka.cluster import Cluster
from stream_knn.kafka.connection import client_options, finish_within, stop_clients
from stream_knn.kafka.group.assignor import ShardAssignor
from stream_knn.kafka.group.member import GroupMember
from stream_knn.kafka.group.standby import Standby
from stream_knn.kafka.health import PATIENCE_SECONDS, Health
from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.ops.monitor import Monitor
from stream_knn.kafka.pipeline import Pipeline
from stream_knn.kafka.shards.manager import HANDOVER_SECONDS, ShardManager
from stream_knn.kafka.shards.recovery import Assignment, Recovery
from stream_knn.kafka.shards.snapshotter import FLUSH_SECONDS, Snapshotter
from stream_knn.kafka.sink.partitioner import partitions_of
from stream_knn.kafka.source.awaited_labels import LabelClock
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.fetcher import Fetcher
from stream_knn.kafka.source.key_registry import KeyRegistry
from stream_knn.kafka.source.merge_order import merge_order
from stream_knn.kafka.source.record_batches import whole_messages
from stream_knn.kafka.speaking import Speaking
from stream_knn.kafka.topology import Counts, Topology
from stream_knn.warm_up import COMPILING, warm_up

log = logging.getLogger(__name__)

_START_SECONDS: Final = 60.0  # for a broker that is starting beside the worker
TICK_SECONDS: Final = 0.5  # between commits, and between looks at the cluster and the shards
_STALL_SECONDS: Final = 15.0  # A wait longer than a rebalance or a change of leader is a fault.
# Between looks at the other workers' offsets: little beside the time between snapshots.
_PEERS_SECONDS: Final = 5.0
_STAND_IN_SECONDS: Final = 1.0  # the same, for a replica that keeps their predictions until then
_SURVEY_SECONDS: Final = 2.0  # well within the time that a rebalance allows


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
        self._topology = topology = Topology(config)
        topology.check_config()
        self._options = options = client_options(config.kafka)
        self._health = health = Health(config, settings.patience)
        self._cluster = Cluster(options, topology.topics)
        self._offsets = offsets = Offsets(config.name, options)
        self._fetcher = fetcher = Fetcher(options, topology.roles)
        deserializer = Deserializer(config, health)
        self._manager = manager = ShardManager(config, settings.state_dir)
        self._snapshotter = Snapshotter(manager, self._flush_and_commit)
        self._assignor = ShardAssignor(topology, manager, offsets)
        self._group = group = GroupMember(
            config.name, options, self._assignor, self._flush_and_commit, self._prepare_to_join
        )
        self.monitor = Monitor(config, health, fetcher, deserializer, manager, group)
        self._recovery = Recovery(topology, fetcher, offsets, deserializer, self.monitor.lost)
        self._pipeline = Pipeline(config, options, deserializer, manager, self.monitor)
        self._clients: list[Any] = [self._cluster, group, fetcher, offsets, self._pipeline.producer]
        self._standby: Standby | None = None
        self._speaking = Speaking(topology, options, health, manager, self._pipeline)
        self._clients.append(self._speaking)
        self._assigned_tasks: list[asyncio.Task[None]] = []
        """Those that end with the assignment."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The rebalance and the partition counts that the buffers were made for.
        self._assigned: tuple[int, Counts] | None = None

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

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a task whose failure ends the worker."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._ended.done():
                self._ended.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    async def _start_and_read(self) -> None:
        config, topology, producer = self._config, self._topology, self._pipeline.producer
        if not topology.keyed:
            await self._manager.assign_whole_model()
        await self._cluster.start(topology.required, min(_START_SECONDS, self._settings.patience))
        topology.check_partitions(self._cluster.counts)
        self._spawn(self._watch())
        await self._manager.on_engine_thread(warm_up, lambda: log.info(COMPILING), config)
        await self._manager.on_engine_thread(load_own_kernels)
        await asyncio.gather(self._fetcher.start(), producer.start(), self._offsets.start())
        await self._speaking.start()
        if topology.keyed:
            await self._start_sharding(topology.shard_count(self._cluster.counts))
        # Joining comes last, so that no query waits for a worker that cannot yet answer.
        await self._group.start(topology.roles)
        for work in (self._group.run, producer.run, self.monitor.run, self._pipeline.reply):
            self._spawn(work())
        self._spawn(self._pipeline.publisher.run())
        self._spawn(_every(TICK_SECONDS, self._commit))
        pause = _STAND_IN_SECONDS if topology.keeps_predictions else _PEERS_SECONDS
        self._spawn(_every(pause, lambda: finish_within(_PEERS_SECONDS, self._ask_peers())))
        seconds = self._settings.snapshot_seconds
        self._spawn(_every(min(TICK_SECONDS, seconds), self._snapshotter.save_due, seconds))
        await self._read()

    async def _start_sharding(self, shards: int) -> None:
        """Start what only a config with `fields.key` needs."""
        await self._manager.spread_seed(shards)
        registry = KeyRegistry(self._config, self._options, self._pipeline.producer, shards)
        fetcher = Fetcher(self._options, self._topology.roles)
        deserializer = Deserializer(self._config, self._health)
        self._recovery.deserializer.key_registry = deserializer.key_registry = registry
        self._clients += [registry, fetcher]
        await registry.start()
        self._spawn(registry.run())
        own = replace(self._recovery, fetcher=fetcher, deserializer=deserializer, lost=Counter())
        self._standby = Standby(own, self._manager, self._assignor)
        await self._standby.start(shards)
        # Without a first survey, a stale copy would pass for a complete one.
        while True:
            try:
                return await self._assignor.survey(self._cluster.counts)
            except KafkaError as error:
                await self._health.back_off("reading", error)

    async def _read(self) -> None:
        busy = False
        while True:
            owned = await self._group.assignment()
            try:
                if not self._is_current():
                    await self._on_assignment(owned)
                await self._fetcher.poll(wait=not busy)
            except OffsetOutOfRangeError:
                self._assigned = None
            except (KafkaError, TimeoutError) as error:
                self._assigned = None
                await self._health.back_off("reading", error)
            else:
                self._health.report("reading", None)
                busy = await self._pipeline.step(self._fetcher.buffers, self._is_current)

    def _is_current(self) -> bool:
        present = (self._group.rebalances, self._cluster.counts)
        return self._assigned == present and self._group.rebalancing_since is None

    async def _on_assignment(self, owned: set[TopicPartition]) -> None:
        """Make the shards and the buffers match the group's assignment and the topics."""
        self._assigned = None
        manager, pipeline, assignor = self._manager, self._pipeline, self._assignor
        rebalance, counts = self._group.rebalances, self._cluster.counts
        self._topology.check_partitions(counts)
        self._cancel_assigned_tasks()
        await pipeline.flush()
        self._speaking.advance_marks()
        numbers = self._topology.shards(owned)
        await self._snapshotter.release_all_but(numbers)
        await manager.assign_shards(numbers)
        outranked = assignor.find_outranked(numbers)
        self.monitor.outranked = len(outranked)
        for number, shard in manager.shards.items():
            # What another worker's copy has is not lost, however little this one can rebuild.
            if shard.is_cold and not (self._settings.cold_start or number in outranked):
                await self._recovery.check_rebuildable(shard, counts, manager.files[number].damaged)
        commits = await self._offsets.committed(self._topology.partitions(counts))
        pipeline.spoken = {}
        self._speaking.duties.reassign(owned, commits, counts)
        replies = commits.cursors, pipeline.delivered, manager.catalog.replied
        assignment = Assignment(owned, *replies, self._speaking.duties.marks)
        pipeline.delivered = await self._recovery.resume(
            manager.shards.values(), counts, assignment
        )
        self._snapshotter.note_replies(commits.cursors | pipeline.delivered)
        if assignor.is_misreported():
            self._group.rejoin()
            return
        await self._speaking.take_up_duties(self._fetcher.buffers)
        self._assigned = rebalance, counts
        self.monitor.note_assignment(owned)
        self._assigned_tasks.append(self._spawn(self._speaking.audit(self._fetcher.buffers)))
        if self._standby:
            self._assigned_tasks.append(self._spawn(self._stand_by(self._standby, counts)))

    def _cancel_assigned_tasks(self) -> None:
        while self._assigned_tasks:
            self._assigned_tasks.pop().cancel()

    async def _prepare_to_join(self) -> None:
        if self._topology.keyed:
            await finish_within(_SURVEY_SECONDS, self._assignor.survey(self._cluster.counts))
            self._assignor.prepare_report()

    async def _stand_by(self, standby: Standby, counts: Counts) -> None:
        # In a shared folder, the shards' new owners must have time to lock them.
        await asyncio.sleep(HANDOVER_SECONDS)
        while True:
            are_current = await standby.refresh(counts)
            if self._assignor.is_misreported():
                await finish_within(FLUSH_SECONDS, self._flush_and_commit())
                self._group.rejoin()
            pause = self._settings.snapshot_seconds if are_current else 0
            await asyncio.sleep(max(TICK_SECONDS, pause))

    async def _flush_and_commit(self) -> None:
        await self._pipeline.flush()
        await self._commit()

    async def _commit(self) -> None:
        if self._assigned and self._assigned[0] == self._group.rebalances:
            self._snapshotter.note_replies(self._pipeline.delivered)
            self._speaking.advance_marks()
            await self._group.commit(self._pipeline.delivered, self._speaking.duties.spelled())

    async def _ask_peers(self) -> None:
        """Note how far the other workers have replied and spoken."""
        partitions, assigned = self._topology.partitions(self._cluster.counts), self._assigned
        if self._group.rebalances and any(p not in self._pipeline.delivered for p in partitions):
            commits = await self._offsets.committed(partitions)
            self._snapshotter.note_replies(commits.cursors | self._pipeline.delivered)
            if assigned and assigned is self._assigned:
                self._speaking.duties.hear(commits, self._pipeline.delivered)

    async def _watch(self) -> None:
        """Notice each way in which a client waits in silence."""
        report = self._health.report
        while True:
            self.monitor.is_connected = connected = await self._cluster.refresh()
            report("Kafka", None if connected else "no broker answers")
            missing = self._cluster.missing(self._topology.required)
            report("topics", f"{missing} no longer exists" if missing else None)
            report("publishing", self._pipeline.producer.stalled(_STALL_SECONDS))
            report("fetching", self._fetcher.stalled(_STALL_SECONDS))
            report("consumer group", self._group.stalled(_STALL_SECONDS))
            self._health.check_patience()
            await asyncio.sleep(TICK_SECONDS)

    async def _shut_down(self) -> bool:
        """Each wait on the broker has a deadline; together they come to four seconds."""
        self.monitor.is_stopping = True
        self._snapshotter.waits_for_commit = False
        self._cancel_assigned_tasks()
        await finish_within(FLUSH_SECONDS, self._flush_and_commit(), self._ask_peers())
        saved = await self._snapshotter.save(list(self._manager.shards.values()))
        for task in self._tasks:
            task.cancel()
        self._snapshotter.close()
        self._manager.close()
        await stop_clients(*self._clients)
        if self._standby:
            self._standby.close()
        return saved


async def _every(seconds: float, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
    while True:
        await asyncio.sleep(seconds)
        await work(*arguments)


def load_own_kernels() -> None:
    """Load or compile the kernels that a worker needs besides the engine's."""
    partitions_of([b""], 1)
    whole_messages(np.frombuffer(b"", np.uint8), 0, 0)
    config = load_config({"features": {"x": "number"}, "targets": {"y": "class"}})
    batch = Batch.blank(config, 0, QUERY)
    merge_order(batch, np.empty(0, np.int64), np.empty(0))
    LabelClock().update(batch, np.empty(0), np.empty(0, np.int64))
