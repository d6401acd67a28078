"""Makes the alerts topic agree with the engine about this worker's items, whoever spoke before.

Copies of a model differ a little. The last speaker may have listed an item that this engine never
called at risk, and so would never close. Or this engine may have raised an alert, and left it to a
speaker that never came to it. In either doubt, a round of the audit makes sure in this order:

1. The worker applies all that the input topics held, and so knows as much as any speaker did.
2. It asks the engine which of the listed items are still open.
3. It waits for its own alerts to be delivered, and reads the alerts topic to its end.
4. It sends `closed` for each item that is listed but not open, and each alert still missing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import batched, compress
from typing import Final, NamedTuple

import numpy as np
from aiokafka.errors import KafkaError

from stream_knn.alert import CLOSED, OVERDUE, AlertEntry, Alerts, spell_time
from stream_knn.batch import ASK, Batch
from stream_knn.kafka.health import is_transient
from stream_knn.kafka.marks import Duty
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.shard import Shard, StepResult
from stream_knn.kafka.shards.unconfirmed import StandingAlert, Unconfirmed
from stream_knn.kafka.sink.partitioner import partitions_of_texts
from stream_knn.kafka.sink.serializer import ShardAlerts
from stream_knn.kafka.source.alert_listing import AlertListing, Listed
from stream_knn.kafka.source.buffer import PartitionBuffer
from stream_knn.prediction import BY_UPDATE

log = logging.getLogger(__name__)

ROUND_SECONDS: Final = 1.0  # far longer than a fetch takes to tell where its partitions end
_ASKS_AT_ONCE: Final = 64  # which hold up a query for a millisecond or two


class Tenure(NamedTuple):
    """What the audit needs of the worker, for as long as its assignment lasts."""

    duty: Duty
    buffers: Sequence[PartitionBuffer]
    flush: Callable[[], Awaitable[None]]
    publish: Callable[[Callable[[], StepResult]], Awaitable[None]]


class _Doubts(NamedTuple):
    """Those about one shard's items."""

    listed: dict[str, Listed]
    missing: dict[str, StandingAlert]


class Audit:
    def __init__(self, listing: AlertListing, manager: ShardManager) -> None:
        self._listing, self._manager = listing, manager

    def note_closings(self, ids: Collection[str]) -> None:
        self._listing.fresh.update(filter(self._listing.items.__contains__, ids))

    async def run(self, tenure: Tenure) -> None:
        """Cancel it when the assignment changes."""
        while True:
            self._listing.fresh.update(self._listing.items)
            try:
                while True:
                    await self._round(tenure)
            except (KafkaError, TimeoutError) as error:
                if not is_transient(error):
                    raise
                log.debug("the alerts topic waits for the next round: %r", error)
                await asyncio.sleep(ROUND_SECONDS)

    async def _round(self, tenure: Tenure) -> None:
        listing, on_engine_thread = self._listing, self._manager.on_engine_thread
        await listing.read_to_end()
        fresh = {id: listing.items[id] for id in listing.fresh}
        listing.fresh.clear()
        doubts = {
            shard: await self._doubts(shard, fresh, tenure.duty)
            for shard in list(self._manager.shards.values())
        }
        await asyncio.sleep(ROUND_SECONDS)
        if not any(map(any, doubts.values())):
            return
        for buffer, end in [(each, each.end) for each in tenure.buffers]:
            while buffer.cursor.offset < end:
                await asyncio.sleep(ROUND_SECONDS / 10)
        for shard, (listed, _) in doubts.items():
            for ids in batched(list(listed), _ASKS_AT_ONCE, strict=False):
                for id in await on_engine_thread(_open_among, shard, ids):
                    del listed[id]
        await tenure.flush()
        await listing.read_to_end()
        for shard, (listed, missing) in doubts.items():
            listed = {id: each for id, each in listed.items() if listing.items.get(id) is each}
            missing = {id: each for id, each in missing.items() if self._is_missing(id, each)}
            if listed or missing:
                await tenure.publish(partial(_corrections, shard, _Doubts(listed, missing)))
        await tenure.flush()

    async def _doubts(self, shard: Shard, fresh: dict[str, Listed], duty: Duty) -> _Doubts:
        """It also has the shard drop the alerts that the topic confirms."""
        unconfirmed, on_engine_thread = _unconfirmed(shard), self._manager.on_engine_thread
        missing = unconfirmed.standings.copy()  # in one call, which no other thread can interrupt
        if seen := [(id, each) for id, each in missing.items() if not self._is_missing(id, each)]:
            await on_engine_thread(unconfirmed.pop, seen)
            for id, _ in seen:
                del missing[id]
        if shard.number is None:
            return _Doubts(_own(fresh, duty), _own(missing, duty))
        return _Doubts({id: e for id, e in fresh.items() if e.shard == shard.number}, missing)

    def _is_missing(self, id: str, standing: StandingAlert) -> bool:
        """Of a rebuild's alerts, it misses only an `overdue` that the topic would still hold."""
        listed, earliest = self._listing.items.get(id), self._listing.earliest
        if listed is not None and listed.change in (standing.change, OVERDUE):
            return False
        if not standing.is_history:
            return True
        time = spell_time(standing.time)
        return standing.change == OVERDUE and bool(earliest and time and earliest <= time)


def _unconfirmed(shard: Shard) -> Unconfirmed:
    assert shard.speaker is not None
    return shard.speaker.unconfirmed


def _own[T](items: dict[str, T], duty: Duty) -> dict[str, T]:
    """Those that a replica speaks for."""
    is_own = np.isin(partitions_of_texts(items, duty.partitions), list(duty.marks))
    return dict(compress(items.items(), is_own.tolist()))


def _open_among(shard: Shard, ids: Sequence[str]) -> list[str]:
    asks = Batch.blank(shard.engine.config, len(ids), ASK)
    asks.ids[:] = ids
    return list(shard.engine.process(asks).ids)


def _corrections(shard: Shard, doubts: _Doubts) -> StepResult:
    listed, clock = doubts.listed, shard.engine.stats().clock
    entries = AlertEntry.new(len(listed), trigger=BY_UPDATE, change=CLOSED, risk=np.nan)
    entries["time"] = np.nan if clock is None else clock
    entries["revision"] = [each.revision + 1 for each in listed.values()]
    statuses = np.empty(len(listed), object) if shard.engine.config.has_stages else None
    closings = Alerts(np.array([*listed], object), statuses, entries)
    alerts = Alerts.concatenate([closings, _unconfirmed(shard).pop(doubts.missing.items())])
    if len(alerts):
        log.info(
            "sending %d alerts, to bring the alerts topic in line with this model", len(alerts)
        )
    return StepResult([], [ShardAlerts(alerts, shard.number)], [], [])
