"""Keeps the figures behind the status line, the readiness check and the metrics."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import chain
from math import inf
from typing import Final

import msgspec
import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.engine import DriftEvent, Stats
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import Failure, Piece
from stream_knn.kafka.group import Group
from stream_knn.kafka.health import Health
from stream_knn.kafka.inputs import Inputs
from stream_knn.kafka.shard import Shard
from stream_knn.kafka.store import Result, Store

log = logging.getLogger(__name__)

LATENCY_BOUNDS: Final = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, inf)
SAMPLE_SECONDS: Final = 1.0
STATUS_SECONDS: Final = 30.0
EARLY_A_SECOND: Final = 100_000  # ids to compare among shards: about 1% of a core
COMPLAINT_SECONDS: Final = 10.0  # a flood of bad messages must not flood the log


class Monitor:
    def __init__(
        self,
        config: Config,
        health: Health,
        inputs: Inputs,
        decoder: Decoder,
        store: Store,
        group: Group,
    ) -> None:
        self.config, self.decoder, self.store, self.group = config, decoder, store, group
        self._health, self._inputs = health, inputs
        self.is_connected = self.is_stopping = False
        self.messages: Counter[str] = Counter()
        self.dead_letters: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.predictions = self.flagged = 0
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

    def follow(self, owned: Collection[TopicPartition]) -> None:
        """Note a new assignment."""
        if self._backlog != {}:
            behind = [feed for feed in self._inputs.feeds if feed.cursor.offset < feed.end]
            self._backlog = {feed.partition: feed.end for feed in behind}
        shares = Counter(partition.topic for partition in sorted(owned))
        spelled = ", ".join(f"{count} of {topic}" for topic, count in shares.items())
        log.info(
            "partitions to reply for: %s; %d messages to read", spelled or "none", self._behind
        )

    @property
    def why_unready(self) -> str | None:
        if self.is_stopping:
            return "stopping"
        if troubles := self._health.troubles:
            return "; ".join(f"{what}: {cause}" for what, cause in troubles.items())
        if self._backlog is None or self.store.is_restoring:
            return "starting"
        return "catching up" if self._backlog else None

    @property
    def is_ready(self) -> bool:
        return self.why_unready is None

    def lag(self) -> Counter[str]:
        lag: Counter[str] = Counter()
        for feed in self._inputs.feeds:
            lag[feed.partition.topic] += max(0, feed.end - feed.cursor.offset)
        return lag

    @property
    def _behind(self) -> int:
        return self.lag().total()

    def count(self, step: Sequence[Piece], result: Result) -> list[int]:
        """Count a step that was applied. Returns its queries' timestamps, for `count_delivery`."""
        for piece in step:
            self.messages[piece.partition.topic] += len(piece.rows or ()) + len(piece.failures)
        for predictions, _ in result.answers:
            if np.count_nonzero(predictions.flags):
                self.flagged += int(predictions.low_support.sum())
                self.reasons.update(chain.from_iterable(predictions.reasons()))
        if result.failures:
            self.dead_letters.update(failure.partition.topic for failure in result.failures)
            self._complain(result.failures[0])
        return [query.timestamp for _, queries in result.answers for query in queries]

    def count_delivery(self, step: Sequence[Piece], asked_at: list[int]) -> None:
        for piece in step:
            if self._backlog and piece.cursor.offset >= self._backlog.get(piece.partition, 0):
                self._backlog.pop(piece.partition, None)
        self.predictions += len(asked_at)
        now = time.time()
        # Heavy traffic has many queries to a millisecond, which keeps this loop short.
        for stamp, count in Counter(asked_at).items():
            wait = max(0.0, now - stamp / 1000) if stamp >= 0 else 0.0
            self.latencies[bisect_left(LATENCY_BOUNDS, wait)] += count
            self.latency_sum += wait * count

    def _complain(self, failure: Failure) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + COMPLAINT_SECONDS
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
            shards = list(self.store.shards.values())
            self.stats, events = await self.store.on_engine_thread(_sample, shards)
            await self._count_early(shards)
            for event in events:
                _log_drift(event)
            if self.is_ready and not was_ready:
                was_ready = True
                log.info("ready")
            if (elapsed := time.monotonic() - since) >= STATUS_SECONDS:
                self._log_status((self.predictions - answered) / elapsed)
                since, answered = time.monotonic(), self.predictions
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _count_early(self, shards: Sequence[Shard]) -> None:
        """Every shard reads every outcome, and takes those of the others for early."""
        held = self.total("early")
        if len(shards) < 2 or not held:
            self.early = held
        elif time.monotonic() >= self._next_comparison:
            self._next_comparison = time.monotonic() + held / EARLY_A_SECOND
            keys = await self.store.on_engine_thread(_early_keys, shards)
            shared = partial(np.intersect1d, assume_unique=True)
            self.early = len(await asyncio.to_thread(lambda: reduce(shared, keys)))

    def _log_status(self, rate: float) -> None:
        joined = ("waiting", "overdue", "expired", "unmatched") if self.config.joins else ()
        fields = {
            "predictions_per_second": round(rate, 1),
            "predictions": self.predictions,
            "flagged": self.flagged,
            "dead_letters": self.dead_letters.total(),
            "skipped": self.decoder.skipped,
            "lag": self._behind,
            "window": self.total("size"),
            **{name: self.total(name) for name in ("learned", *joined)},
        }
        line = " ".join(f"{name}={value}" for name, value in fields.items())
        log.info("%s: %s", self.why_unready or "status", line, extra={"fields": fields})


def _sample(shards: Sequence[Shard]) -> tuple[list[Stats], list[DriftEvent]]:
    events = [event for shard in shards for event in shard.engine.take_drift_events()]
    return [shard.engine.stats() for shard in shards], events


def _early_keys(shards: Sequence[Shard]) -> list[Array]:
    return [shard.engine.early_keys() for shard in shards]


def _log_drift(event: DriftEvent) -> None:
    log.warning(
        "drift%s after %d samples: the horizon fell to %d; %s",
        "" if event.key is None else f" in {event.key!r}",
        event.learned,
        event.horizon,
        f"moved most: {', '.join(event.features)}" if event.features else "only labels changed",
        extra={"fields": {"drift": msgspec.to_builtins(event)}},
    )
