"""The path of a query, in three stages that overlap.

1. `step` decodes what was fetched, merges the partitions, and hands the result to the engine.
2. The engine applies that step to each shard, on its own thread unless the step is brief.
3. `reply` encodes the predictions and alerts, and queues them with the producer.

Only once the broker has acknowledged a step's replies do its offsets appear in `delivered`, and
once it has its timers too, in `spoken`. From there they are committed. The queues between the
stages are bounded, so slow output slows reading.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple

from aiokafka import TopicPartition

from stream_knn.batch import ASK
from stream_knn.config import Config
from stream_knn.kafka.connection import Options
from stream_knn.kafka.cursors import Cursors
from stream_knn.kafka.ops.monitor import Monitor
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.relay import Relay
from stream_knn.kafka.shards.shard import StepResult
from stream_knn.kafka.sink.publisher import Publisher
from stream_knn.kafka.sink.serializer import ShardAlerts, ShardOutput
from stream_knn.kafka.source.buffer import PartitionBuffer, PartitionSlice
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.merge import merge_ready

_STEPS_AHEAD: Final = 2  # one on the engine's thread, and one ready for it
_BRIEF_ROWS: Final = 32  # about a millisecond of the engine's time


class _Underway(NamedTuple):
    slices: list[PartitionSlice]
    result: asyncio.Future[StepResult]
    relay: Relay[ShardOutput | ShardAlerts] | None = None
    """Only for a step that may set off timers."""
    is_live: bool = False
    """Whether its timers may wait. In a backlog nothing is urgent, and all goes out in order."""


class Pipeline:
    def __init__(
        self,
        config: Config,
        options: Options,
        deserializer: Deserializer,
        manager: ShardManager,
        monitor: Monitor,
    ) -> None:
        self._monitor, self._has_timers = monitor, config.watch is not None
        self._deserializer, self._manager = deserializer, manager
        self.publisher = Publisher(config, options, monitor.health, monitor.spoken)
        self.producer = self.publisher.producer
        self._steps: asyncio.Queue[_Underway] = asyncio.Queue()
        self._room = asyncio.Semaphore(_STEPS_AHEAD)
        self._steps_taken = self._steps_replied = self._steps_spoken = 0
        self._progress = asyncio.Event()
        self.delivered: Cursors = {}
        self.spoken: dict[TopicPartition, int] = {}
        self.on_closings: Callable[[list[str]], None] = lambda ids: None
        """Is told the ids of each step's labels, cancels and forgets, if there are timers."""

    async def step(
        self, buffers: Sequence[PartitionBuffer], is_current: Callable[[], bool]
    ) -> bool:
        """Give the engine whatever is ready. True if more may be, without another fetch."""
        await self._deserializer.refill(buffers)
        await self._room.acquire()
        is_live = self._has_timers and all(b.cursor.offset >= b.first_end for b in buffers)
        if not is_current() or not (step := merge_ready(buffers)):
            self._room.release()
            return False
        if self._has_timers and (closings := _closings(step.slices)):
            relay = Relay[ShardOutput | ShardAlerts]()
            applying = self._manager.apply(step, is_brief=False, emit=relay.put)
            self._take(_Underway(step.slices, applying, relay, is_live))
            self.on_closings(closings)
        else:
            applying = self._manager.apply(step, is_brief=self._is_brief(step.slices))
            self._take(_Underway(step.slices, applying))
        return any(each.has_work for each in buffers)

    async def publish(
        self, work: Callable[[], StepResult], buffers: Sequence[PartitionBuffer] = ()
    ) -> None:
        """Send what no new message has brought about. `work` runs between two steps.

        `buffers` are those that are about to be read.
        """
        await self._room.acquire()
        slices = [PartitionSlice(b.partition, None, [], b.cursor, b.reply_from) for b in buffers]
        self._take(_Underway(slices, self._manager.on_engine_thread(work)))

    def _take(self, step: _Underway) -> None:
        self._steps.put_nowait(step)
        self._steps_taken += 1

    def _is_brief(self, slices: Sequence[PartitionSlice]) -> bool:
        """Only on exact search: elsewhere, one sample may set off the rebuilding of a graph."""
        rows = sum(len(each.rows or ()) for each in slices)
        return rows <= _BRIEF_ROWS and {each.index for each in self._monitor.stats} == {"exact"}

    async def reply(self) -> None:
        while True:
            step, asked_at = await self._steps.get(), []
            if step.relay:
                async for output in step.relay.until(step.result):
                    asked_at += await self._put(output, step.is_live)
            result = await step.result
            self._room.release()
            self._monitor.count(step.slices, result)
            for output in result.outputs:
                asked_at += await self._put(output, step.is_live)
            for alerts in result.alerts:
                await self.publisher.put_alerts(*alerts)
            # What waits for the broker must be small, so it keeps no rows.
            slices = [each._replace(rows=None, failures=[]) for each in step.slices]
            receipts = partial(self._on_replies, slices, asked_at), partial(self._on_timers, slices)
            await self.publisher.end_step(result.failures, result.unanswered, *receipts)

    async def _put(self, output: ShardOutput | ShardAlerts, is_live: bool) -> list[int]:
        """Returns the timestamps of the messages that it answers."""
        if isinstance(output, ShardAlerts):
            await self.publisher.put_alerts(*output)
            return []
        asked_at = self._monitor.count_predictions(output)
        await self.publisher.put_predictions(output, may_put_off=is_live)
        return asked_at

    def _on_replies(self, slices: list[PartitionSlice], asked_at: list[int]) -> None:
        for each in slices:
            if each.cursor.offset > each.reply_from:
                self.delivered[each.partition] = each.cursor
        self._steps_replied += 1
        self._progress.set()
        self._monitor.count_delivery(slices, asked_at)

    def _on_timers(self, slices: list[PartitionSlice]) -> None:
        self.spoken |= {each.partition: each.cursor.offset for each in slices}
        self._steps_spoken += 1
        self._progress.set()

    async def flush(self, *, timers: bool = True) -> None:
        """Wait until every step taken so far is delivered, with or without its timers."""
        taken = self._steps_taken
        self.publisher.waiters += timers
        try:
            while (self._steps_spoken if timers else self._steps_replied) < taken:
                self._progress.clear()
                await self._progress.wait()
        finally:
            self.publisher.waiters -= timers


def _closings(slices: Sequence[PartitionSlice]) -> list[str]:
    batches = (each.rows.batch for each in slices if each.rows)
    return [id for batch in batches for id in batch.ids[batch.roles > ASK].tolist()]
