"""The path of a query, in three stages that overlap.

1. `step` decodes what was fetched, merges the partitions, and hands the result to the engine.
2. The engine applies that step to each shard, on its own thread unless the step is brief.
3. `reply` encodes the predictions and queues them with the producer.

Only once the broker has acknowledged a step's messages do its offsets appear in `delivered`, from
where they are committed. The queues between the stages are bounded, so slow output slows reading.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from stream_knn.config import Config
from stream_knn.kafka.connection import Options
from stream_knn.kafka.cursors import Cursors
from stream_knn.kafka.ops.monitor import Monitor
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.shard import StepResult
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.sink.serializer import Serializer, ShardOutput
from stream_knn.kafka.source.buffer import PartitionBuffer, PartitionSlice
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.merge import Step, merge_ready

_STEPS_AHEAD: Final = 2  # one on the engine's thread, and one ready for it
_BRIEF_ROWS: Final = 32  # about a millisecond of the engine's time


class Pipeline:
    def __init__(
        self,
        config: Config,
        options: Options,
        deserializer: Deserializer,
        manager: ShardManager,
        monitor: Monitor,
    ) -> None:
        self._topic, self._monitor = config.kafka.topics.predictions, monitor
        self._deserializer, self._manager = deserializer, manager
        self._serializer = Serializer(config)
        self.producer = Producer(config.kafka, options, self._serializer.truncate)
        self._steps: asyncio.Queue[tuple[Step, asyncio.Future[StepResult]]] = asyncio.Queue()
        self._room = asyncio.Semaphore(_STEPS_AHEAD)
        self._steps_taken = self._steps_delivered = 0
        self._progress = asyncio.Event()
        self.delivered: Cursors = {}

    async def step(
        self, buffers: Sequence[PartitionBuffer], is_current: Callable[[], bool]
    ) -> bool:
        """Give the engine whatever is ready. True if more may be, without another fetch."""
        await self._deserializer.refill(buffers)
        await self._room.acquire()
        if not is_current() or not (step := merge_ready(buffers)):
            self._room.release()
            return False
        self._steps.put_nowait((step, self._manager.apply(step, is_brief=self._is_brief(step))))
        self._steps_taken += 1
        return any(each.has_work for each in buffers)

    def _is_brief(self, step: Step) -> bool:
        """Only on exact search: elsewhere, one sample may set off the rebuilding of a graph."""
        rows = sum(len(each.rows or ()) for each in step.slices)
        return rows <= _BRIEF_ROWS and {each.index for each in self._monitor.stats} == {"exact"}

    async def reply(self) -> None:
        monitor = self._monitor
        while True:
            step, applying = await self._steps.get()
            result = await applying
            self._room.release()
            asked_at = monitor.count(step.slices, result)
            for output in result.outputs:
                await self._publish(output)
            write = partial(self._serializer.write_failures, result.failures)
            rest = await monitor.health.run_codec(write) if result.failures else {}
            # What waits for the broker must be small, so it keeps no rows.
            slices = [each._replace(rows=None, failures=[]) for each in step.slices]
            await self.producer.put(rest, partial(self._on_delivery, slices, asked_at))

    async def _publish(self, output: ShardOutput) -> None:
        """Encode predictions only as the producer has room, since each may take a megabyte."""
        done = 0
        while done < len(output.queries):
            if done:  # Truncated replies may never fill the queue, and so never let others run.
                await asyncio.sleep(0)
            write = partial(self._serializer.write_predictions, output, done)
            messages = await self._monitor.health.run_codec(write)
            await self.producer.put({self._topic: messages})
            done += len(messages)

    def _on_delivery(self, slices: list[PartitionSlice], asked_at: list[int]) -> None:
        for each in slices:
            if each.cursor.offset > each.reply_from:
                self.delivered[each.partition] = each.cursor
        self._steps_delivered += 1
        self._progress.set()
        self._monitor.count_delivery(slices, asked_at)

    async def flush(self) -> None:
        """Wait until every step taken so far is delivered."""
        taken = self._steps_taken
        while self._steps_delivered < taken:
            self._progress.clear()
            await self._progress.wait()
