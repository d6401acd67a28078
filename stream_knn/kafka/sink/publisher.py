"""Encodes a step's results and queues them with the producer, replies ahead of a burst of timers.

One outcome may set off more timers than can be encoded in seconds. Those wait in a bounded queue,
and go out a few at a time. A waiting timer still goes ahead of its own item's next prediction.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

import numpy as np

from stream_knn.alert import CHANGES, Alerts
from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.kafka.connection import Options
from stream_knn.kafka.health import Health
from stream_knn.kafka.messages import Failure
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.sink.serializer import Serializer, ShardOutput, among
from stream_knn.prediction import BY_TIMER

# Fewer timers than this are encoded in about a millisecond, and so are not worth putting off.
BURST_TIMERS: Final = 32
MAX_QUEUED_TIMERS: Final = 1 << 17  # about 60 MB; beyond that, the engine waits
# After each few timers. A reply takes many turns of the event loop, and gets them all meanwhile.
PAUSE_SECONDS: Final = 0.001
_HURRIED_TIMERS: Final = 512  # at a time, with no pause, while something waits for them
_ALERTS_AT_ONCE: Final = 1024


@dataclass(slots=True)
class _Burst:
    output: ShardOutput
    ids: set[str]
    unsent: Array
    """int64: the rows of `output` that are still to go."""
    receipts: list[Callable[[], None]] = field(default_factory=list)


class Publisher:
    """`acknowledged` counts the timers, and the alerts by their change."""

    def __init__(
        self, config: Config, options: Options, health: Health, acknowledged: Counter[str]
    ) -> None:
        self._topics, self._health, self._acknowledged = config.kafka.topics, health, acknowledged
        self._serializer = Serializer(config)
        self.producer = Producer(config.kafka, options, self._serializer.truncate)
        self._bursts: deque[_Burst] = deque()
        self._waiting = 0
        self._has_timers = asyncio.Event()
        self._turn = asyncio.Lock()
        """Held from taking predictions until they are queued, so that none overtakes another."""
        self.waiters = 0
        """The tasks that wait for the timers to be delivered."""

    async def put_predictions(self, output: ShardOutput, *, may_put_off: bool) -> None:
        if not (may_put_off or self._bursts):
            return await self._put(output)
        async with self._turn:
            ids, is_timer = (
                output.predictions.ids,
                output.predictions.moments["trigger"] == BY_TIMER,
            )
            burst = None
            if may_put_off and np.count_nonzero(is_timer) >= BURST_TIMERS:
                waits = is_timer & ~among(ids, set(ids[~is_timer].tolist()))
                burst = _Burst(output, set(ids[waits].tolist()), np.flatnonzero(waits))
                output = output.take(np.flatnonzero(~waits))
            await self._bring_forward(set(output.predictions.ids.tolist()))
            await self._put(output)
            if burst:
                self._bursts.append(burst)
                self._waiting += len(burst.unsent)
                self._has_timers.set()
        while self._waiting > MAX_QUEUED_TIMERS:
            await self._put_timers(_HURRIED_TIMERS)
            await asyncio.sleep(0)

    async def _bring_forward(self, ids: set[str]) -> None:
        for burst in self._bursts:
            if wanted := burst.ids & ids:
                goes = among(burst.output.predictions.ids[burst.unsent], wanted)
                rows, burst.unsent = burst.unsent[goes], burst.unsent[~goes]
                burst.ids -= wanted
                self._waiting -= len(rows)
                await self._put(burst.output.take(rows))

    async def run(self) -> None:
        while True:
            await self._has_timers.wait()
            await self._put_timers(_HURRIED_TIMERS if self.waiters else BURST_TIMERS)
            await asyncio.sleep(0 if self.waiters else PAUSE_SECONDS)

    async def _put_timers(self, count: int) -> None:
        async with self._turn:
            if not self._bursts:
                return self._has_timers.clear()
            burst = self._bursts[0]
            rows, burst.unsent = burst.unsent[:count], burst.unsent[count:]
            self._waiting -= len(rows)
            await self._put(burst.output.take(rows))
            if not len(burst.unsent):
                for receipt in burst.receipts:  # More may be added meanwhile.
                    await self.producer.put({}, receipt)
                self._bursts.popleft()

    async def _put(self, output: ShardOutput) -> None:
        """Encode predictions only as the producer has room, since each may take a megabyte."""
        done = 0
        while done < len(output.queries):
            if done:  # Truncated replies may never fill the queue, and so never let others run.
                await asyncio.sleep(0)
            write = partial(self._serializer.write_predictions, output, done)
            messages = await self._health.run_codec(write)
            timers = output.queries[done : done + len(messages)].count(None)
            receipt = partial(self._acknowledged.update, timer=timers) if timers else None
            await self.producer.put({self._topics.predictions: messages}, receipt)
            done += len(messages)

    async def put_alerts(self, alerts: Alerts, shard: int | None) -> None:
        for start in range(0, len(alerts), _ALERTS_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            some = alerts.take(slice(start, start + _ALERTS_AT_ONCE))
            write = partial(self._serializer.write_alerts, some, shard)
            counts = np.bincount(some.entries["change"], minlength=len(CHANGES)).tolist()
            receipt = partial(self._acknowledged.update, dict(zip(CHANGES, counts, strict=True)))
            await self.producer.put(
                {self._topics.alerts: await self._health.run_codec(write)}, receipt
            )

    async def end_step(
        self,
        failures: list[Failure],
        unanswered: list[Failure],
        on_replies: Callable[[], None],
        on_timers: Callable[[], None],
    ) -> None:
        """Queue a step's errors. `on_replies` waits for all but the timers that were put off."""
        rest = {}
        if failures or unanswered:
            write = partial(self._serializer.write_failures, failures, unanswered)
            rest = await self._health.run_codec(write)
        await self.producer.put(rest, on_replies)
        if self._bursts:
            self._bursts[-1].receipts.append(on_timers)
        else:
            await self.producer.put({}, on_timers)
