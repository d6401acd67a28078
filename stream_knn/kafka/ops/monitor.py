"""Keeps the numbers behind the status line, the readiness check and the metrics."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from math import inf
from typing import Final

import msgspec
import numpy as np
from aiokafka import TopicPartition

from stream_knn.config import Config
from stream_knn.engine import DriftEvent, Stats
from stream_knn.kafka.group.member import GroupMember
from stream_knn.kafka.health import Health
from stream_knn.kafka.messages import Failure
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.shard import Shard, StepResult
from stream_knn.kafka.sink.serializer import ShardOutput
from stream_knn.kafka.source.buffer import PartitionSlice
from stream_knn.kafka.source.deserializer import Deserializer
from stream_knn.kafka.source.fetcher import Fetcher

log = logging.getLogger(__name__)

LATENCY_BOUNDS: Final = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, inf)
STATS_SECONDS: Final = 1.0
STATUS_SECONDS: Final = 30.0
_IDS_A_SECOND: Final = 100_000  # ids to compare among shards: about 1% of a core
_COMPLAINT_SECONDS: Final = 10.0  # a flood of bad messages must not flood the log


@dataclass
class Monitor:
    config: Config
    health: Health
    fetcher: Fetcher
    deserializer: Deserializer
    manager: ShardManager
    group: GroupMember

    def __post_init__(self) -> None:
        self.is_connected = self.is_stopping = False
        self.messages: Counter[str] = Counter()
        self.dead_letters: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.replies = self.flagged = self.unanswered = 0
        self.spoken: Counter[str] = Counter()
        """The timers that the broker has acknowledged, and the alerts by their change."""
        self.latencies = [0] * len(LATENCY_BOUNDS)
        self.latency_sum = 0.0
        self.stats: list[Stats] = []
        """One for each shard."""
        self.early = 0
        """The outcomes whose query none of the shards has."""
        self.outranked = 0
        """The shards of which another worker has a copy with more history."""
        self._next_comparison = 0.0
        self._backlog: dict[TopicPartition, int] | None = None
        """The offsets still to reach before the worker is first ready."""
        self._next_complaint = 0.0

    def note_assignment(self, owned: Collection[TopicPartition]) -> None:
        if self._backlog != {}:
            behind = [each for each in self.fetcher.buffers if each.cursor.offset < each.end]
            self._backlog = {each.partition: each.end for each in behind}
        counts = Counter(partition.topic for partition in sorted(owned))
        spelled = ", ".join(f"{count} of {topic}" for topic, count in counts.items())
        lag = self.lag().total()
        log.info("partitions to reply for: %s; %d messages to read", spelled or "none", lag)

    @property
    def why_unready(self) -> str | None:
        if self.is_stopping:
            return "stopping"
        if troubles := self.health.troubles:
            return "; ".join(f"{what}: {cause}" for what, cause in troubles.items())
        if self._backlog is None or self.manager.is_restoring:
            return "starting"
        return "catching up" if self._backlog else None

    @property
    def is_ready(self) -> bool:
        return self.why_unready is None

    @property
    def predictions(self) -> int:
        return self.replies + self.spoken["timer"]

    def lag(self) -> Counter[str]:
        lag: Counter[str] = Counter()
        for buffer in self.fetcher.buffers:
            lag[buffer.partition.topic] += max(0, buffer.end - buffer.cursor.offset)
        return lag

    def count(self, slices: Sequence[PartitionSlice], result: StepResult) -> None:
        """Count a step that was applied."""
        for each in slices:
            used = len(each.rows or ())
            if each.rows and self.config.milestones:  # One message may give several rows.
                used = int(np.count_nonzero(np.diff(each.rows.offsets, append=each.cursor.offset)))
            self.messages[each.partition.topic] += used + len(each.failures)
        self.unanswered += len(result.unanswered)
        if result.failures:
            self.dead_letters.update(failure.partition.topic for failure in result.failures)
            self._complain(result.failures[0])

    def count_predictions(self, output: ShardOutput) -> list[int]:
        """Returns the timestamps of the messages that they answer, for `count_delivery`."""
        predictions = output.predictions
        if np.count_nonzero(predictions.flags):
            self.flagged += int(predictions.low_support.sum())
            self.reasons.update(chain.from_iterable(predictions.reasons()))
        return [query.timestamp for query in output.queries if query is not None]

    def count_delivery(self, slices: Sequence[PartitionSlice], asked_at: list[int]) -> None:
        for each in slices:
            if self._backlog and each.cursor.offset >= self._backlog.get(each.partition, 0):
                self._backlog.pop(each.partition, None)
        self.replies += len(asked_at)
        now = time.time()
        # Heavy traffic has many queries to a millisecond, which keeps this loop short.
        for stamp, count in Counter(asked_at).items():
            wait = max(0.0, now - stamp / 1000) if stamp >= 0 else 0.0
            self.latencies[bisect_left(LATENCY_BOUNDS, wait)] += count
            self.latency_sum += wait * count

    def _complain(self, failure: Failure) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_SECONDS
            log.warning(
                "dead letter from %s partition %d offset %d (%d so far): %s",
                *(*failure.partition, failure.record.offset),
                *(self.dead_letters.total(), failure.cause),
            )

    def total(self, name: str) -> int:
        return sum(getattr(each, name) for each in self.stats)

    async def run(self) -> None:
        since, answered, was_ready = time.monotonic(), 0, False
        while True:
            shards = list(self.manager.shards.values())
            names = self.deserializer.category_names
            self.stats, events = await self.manager.on_engine_thread(_read_stats, shards, names)
            await self._count_early(shards)
            for event in events:
                (_log_drift if event.stage is None else _log_disruption)(event)
            if self.is_ready and not was_ready:
                was_ready = True
                log.info("ready")
            if (elapsed := time.monotonic() - since) >= STATUS_SECONDS:
                self._log_status((self.predictions - answered) / elapsed)
                since, answered = time.monotonic(), self.predictions
            await asyncio.sleep(STATS_SECONDS)

    async def _count_early(self, shards: Sequence[Shard]) -> None:
        """Every shard reads every outcome, and takes those of the others for early."""
        held = self.total("early")
        if len(shards) < 2 or not held:
            self.early = held
        elif time.monotonic() >= self._next_comparison:
            self._next_comparison = time.monotonic() + held / _IDS_A_SECOND
            engines = [shard.engine for shard in shards]
            ids = await self.manager.on_engine_thread(
                lambda: [e.early_id_hashes() for e in engines]
            )
            shared = partial(np.intersect1d, assume_unique=True)
            self.early = len(await asyncio.to_thread(lambda: reduce(shared, ids)))

    def _log_status(self, rate: float) -> None:
        joined = ("waiting", "overdue", "expired", "unmatched") if self.config.joins else ()
        fields = {
            "predictions_per_second": round(rate, 1),
            "predictions": self.predictions,
            "flagged": self.flagged,
            "dead_letters": self.dead_letters.total(),
            "skipped": self.deserializer.skipped,
            "lag": self.lag().total(),
            "window": self.total("size"),
            **{name: self.total(name) for name in ("learned", *joined)},
        }
        if self.config.watch is not None:
            alerts = self.spoken.total() - self.spoken["timer"]
            fields |= {"at_risk": self.total("at_risk"), "alerts": alerts}
        line = " ".join(f"{name}={value}" for name, value in fields.items())
        log.info("%s: %s", self.why_unready or "status", line, extra={"fields": fields})


def _read_stats(
    shards: Sequence[Shard], names: Mapping[float, str]
) -> tuple[list[Stats], list[DriftEvent]]:
    events = [event for shard in shards for event in shard.engine.take_drift_events(names)]
    return [shard.engine.stats() for shard in shards], events


def _log_drift(event: DriftEvent) -> None:
    log.warning(
        "drift%s after %d samples: the horizon fell to %d; %s",
        "" if event.key is None else f" in {event.key!r}",
        event.learned,
        event.horizon,
        f"moved most: {', '.join(event.features)}" if event.features else "only labels changed",
        extra={"fields": {"drift": msgspec.to_builtins(event)}},
    )


def _log_disruption(event: DriftEvent) -> None:
    category = "one of its values" if event.category is None else repr(event.category)
    log.warning(
        "disruption%s: items leave %s at %.2f of their usual pace%s",
        "" if event.key is None else f" in {event.key!r}",
        f"the stage {event.stage!r}" if event.stage else "their first stage",
        event.pace,
        f", where {event.features[0]} is {category}" if event.features else "",
        extra={"fields": {"drift": msgspec.to_builtins(event)}},
    )
