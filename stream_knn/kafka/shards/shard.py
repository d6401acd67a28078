"""A shard: one engine, and how far it has read each of its partitions. It does no I/O."""

import logging
import time
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from msgspec import structs

from stream_knn.batch import FORGET
from stream_knn.config import Config
from stream_knn.engine import Engine
from stream_knn.errors import ConfigError
from stream_knn.kafka.cursors import Cursors, load_cursors
from stream_knn.kafka.messages import Failure
from stream_knn.kafka.shards.lineage import Lineage
from stream_knn.kafka.sink.serializer import ShardOutput
from stream_knn.kafka.source.merge import Parts, Step
from stream_knn.kafka.source.merge_order import PLACES_A_SECOND

log = logging.getLogger(__name__)

# A snapshot that has no lineage may hold any history, so it counts for more than any topic holds.
_UNRECORDED_EVENTS: Final = 1 << 56
_LEAST_GAP_SECONDS: Final = 1  # A file's times may be rounded to seconds.


class StepResult(NamedTuple):
    outputs: list[ShardOutput]
    failures: list[Failure]


class Shard:
    """`number` is the partition of its keys, or None for the whole model. `saved` is a snapshot."""

    def __init__(self, config: Config, number: int | None, saved: dict[str, Any] | None) -> None:
        self.number, self._name = number, config.name
        self.cursors: Cursors = {}
        self.lineage = Lineage()
        self.is_cold = saved is None
        self.is_broken = False
        """Whether a step failed part-way. Such a state must never be saved."""
        self.unsaved_since: float | None = None
        self.has_forgotten = False
        """Whether a snapshot may still hold an item that was forgotten since."""
        self._seed_end: float | None = None
        self._topics_met: set[str] = set()
        if saved is None:
            self.engine = Engine(config)
            return
        if saved.get("name", config.name) != config.name:
            raise ConfigError(f"name = {config.name!r}, but this is the state of {saved['name']!r}")
        self.engine = Engine.from_state(config, saved["engine"])
        self.cursors = load_cursors(saved.get("cursors", ()))
        self.lineage = Lineage(**saved["lineage"]) if "lineage" in saved else self._guess_lineage()
        if "cursors" not in saved:
            self._seed_end = self.engine.stats().clock

    def _guess_lineage(self) -> Lineage:
        """A shard with more samples than its own partitions have given must have started warm."""
        read = sum(each.offset for p, each in self.cursors.items() if p.partition == self.number)
        is_surely_warm = self.engine.stats().learned > read
        return Lineage(inherited=_UNRECORDED_EVENTS * (1 + is_surely_warm), has_forgotten=True)

    def state(self) -> dict[str, Any]:
        """The engine with the offsets that produced it, as a private copy."""
        return {
            "name": self._name,
            "engine": self.engine.state(),
            "cursors": [[*partition, *cursor] for partition, cursor in self.cursors.items()],
            "lineage": structs.asdict(self.lineage),
        }

    def note_change(self) -> None:
        self.unsaved_since = self.unsaved_since or time.monotonic()

    def apply(self, step: Step, result: StepResult) -> None:
        """Give the engine this shard's part of a step, and add what comes of it to `result`."""
        if self.is_broken:
            raise RuntimeError("an earlier step failed")
        self.is_broken = True
        parts = step.select(self.number, self.cursors)
        for each in step.slices:
            if each.cursor.offset > self.cursors.get(each.partition, each.cursor).offset:
                self.cursors[each.partition] = each.cursor
                self.note_change()
        if parts:
            self._process(step, parts, result)
        self.is_broken = False

    def _process(self, step: Step, parts: Parts, result: StepResult) -> None:
        if self._seed_end is not None:
            for partition, part in parts.items():
                self._check_gap(
                    partition.topic, int(part.order[0]) / PLACES_A_SECOND, self._seed_end
                )
        rows, transit = step.merge(parts)
        if rows.batch.roles.max() == FORGET:
            self.has_forgotten = True
            self.lineage = structs.replace(self.lineage, has_forgotten=True)
        # Whatever the producers' clocks say, nothing is overdue before its time has come.
        transit = transit._replace(watermark_limit=min(transit.watermark_limit, time.time()))
        predictions = self.engine.process(rows.batch, transit)
        if predictions.refused:
            origins = {id(r): each for each in step.slices if each.rows for r in each.rows.records}
            for row, cause in predictions.refused:
                origin = origins[id(rows.records[row])]
                if rows.offsets[row] >= origin.reply_from:
                    result.failures.append(rows.failure(origin.partition, row, cause))
        if len(predictions):
            result.outputs.append(ShardOutput(predictions, rows.records[predictions.rows].tolist()))

    def _check_gap(self, topic: str, begins: float, seed_end: float) -> None:
        """A topic that begins after a replayed file ends may lack the events in between."""
        if topic not in self._topics_met and begins > seed_end + _LEAST_GAP_SECONDS:
            log.warning(
                "gap: the saved history ends at %s and %s begins at %s; "
                "whatever happened in between is not learned",
                _spell_time(seed_end),
                topic,
                _spell_time(begins),
            )
        self._topics_met.add(topic)


def _spell_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except ValueError, OverflowError:
        return "an unknown time"
