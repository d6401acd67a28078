"""A shard: one engine, and how far it has read each of its partitions. It does no I/O."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

import numpy as np
from msgspec import structs

from stream_knn.batch import ASK, FORGET, Transit
from stream_knn.config import Config
from stream_knn.engine import Engine
from stream_knn.errors import ConfigError
from stream_knn.kafka.cursors import Cursors, load_cursors
from stream_knn.kafka.marks import offsets_of
from stream_knn.kafka.messages import Failure
from stream_knn.kafka.shards.item_rows import ItemRows
from stream_knn.kafka.shards.lineage import Lineage
from stream_knn.kafka.shards.speaker import Speaker
from stream_knn.kafka.sink.serializer import ShardAlerts, ShardOutput
from stream_knn.kafka.source.buffer import DecodedRecords
from stream_knn.kafka.source.merge import Parts, Step
from stream_knn.kafka.source.merge_order import PLACES_A_SECOND
from stream_knn.kafka.topology import Topology
from stream_knn.prediction import Predictions

log = logging.getLogger(__name__)

# A snapshot that has no lineage may hold any history, so it counts for more than any topic holds.
_UNRECORDED_EVENTS: Final = 1 << 56
_LEAST_GAP_SECONDS: Final = 1  # A file's times may be rounded to seconds.
_NOT_OPEN: Final = "no item with this id is open; give an open item's id, or features"

Emit = Callable[[ShardOutput | ShardAlerts], None]


class StepResult(NamedTuple):
    outputs: list[ShardOutput]
    alerts: list[ShardAlerts]
    failures: list[Failure]
    unanswered: list[Failure]
    """The asks that found no item."""

    @staticmethod
    def empty() -> StepResult:
        return StepResult([], [], [], [])

    def add(self, output: ShardOutput | ShardAlerts) -> None:
        if isinstance(output, ShardAlerts):
            self.alerts.append(output)
        else:
            self.outputs.append(output)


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
        else:
            self._restore(config, saved)
        self.speaker: Speaker | None = None
        if Topology(config).follows_items:
            spoken = (saved or {}).get("speaker") or {}
            self.speaker = Speaker(config, number, spoken, offsets_of(self.cursors))
            if self._seed_end is not None:
                # The join recognizes the seed's later events, and so repeats nothing for them.
                self.speaker.history_end = self._seed_end - config.join.patience

    def _restore(self, config: Config, saved: dict[str, Any]) -> None:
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
            "speaker": self.speaker and self.speaker.state(),
        }

    def note_change(self) -> None:
        self.unsaved_since = self.unsaved_since or time.monotonic()

    def apply(self, step: Step, result: StepResult, emit: Emit) -> None:
        """Give the engine this shard's part of a step. What is to be published goes to `emit`."""
        if self.is_broken:
            raise RuntimeError("an earlier step failed")
        self.is_broken = True
        if self.speaker is None:
            self._answer(step, result, emit)
        else:
            self._follow(self.speaker, step, result, emit)
        self.is_broken = False

    def _answer(self, step: Step, result: StepResult, emit: Emit) -> None:
        parts = step.select(self.number, self.cursors)
        self._advance(step)
        if parts:
            rows, transit = step.merge(parts)
            predictions = self.engine.process(rows.batch, self._prepare(parts, rows, transit))
            _note_refusals(step, rows, predictions, result)
            if len(predictions):
                emit(ShardOutput(predictions, rows.records[predictions.rows].tolist()))

    def _follow(self, speaker: Speaker, step: Step, result: StepResult, emit: Emit) -> None:
        """The same for a config that follows items, where a row may give any number of results."""
        learned = offsets_of(self.cursors)
        self._advance(step)
        parts = {s.partition: s.rows for s in step.slices if s.rows and s.partition in learned}
        if not parts:
            return
        reached = offsets_of(self.cursors)
        for partition, each in parts.items():  # A step may end among the rows of one message.
            reached[partition] = max(reached[partition], int(each.offsets[-1]) + 1)
        merged, transit = step.merge(parts)
        reply_from = {each.partition: each.reply_from for each in step.slices}
        rows = speaker.select(ItemRows.of(parts, merged), learned, reached, reply_from)
        if records := rows.records:
            transit = self._prepare(parts, records, transit._replace(timestamps=records.timestamps))
            is_unanswered = (records.batch.roles == ASK) & ~rows.is_repeated_update
            for part in self.engine.process_in_parts(records.batch, transit):
                _note_refusals(step, records, part, result)
                is_unanswered[part.rows] = False
                output, alerts = speaker.publish(rows, part)
                if output.queries:
                    emit(output)
                if len(alerts):
                    emit(ShardAlerts(alerts, self.number))
            for row in np.flatnonzero(is_unanswered).tolist():
                partition = rows.partitions[rows.origins[row]]
                result.unanswered.append(records.failure(partition, row, _NOT_OPEN))
        speaker.end_step(rows)

    def _advance(self, step: Step) -> None:
        for each in step.slices:
            if each.cursor.offset > self.cursors.get(each.partition, each.cursor).offset:
                self.cursors[each.partition] = each.cursor
                self.note_change()

    def _prepare(self, parts: Parts, rows: DecodedRecords, transit: Transit) -> Transit:
        """Take note of the rows that the engine is about to get, and return their transit."""
        if self._seed_end is not None:
            for partition, part in parts.items():
                begins = int(part.order[0]) / PLACES_A_SECOND
                self._check_gap(partition.topic, begins, self._seed_end)
        if rows.batch.roles.max() == FORGET:
            self.has_forgotten = True
            self.lineage = structs.replace(self.lineage, has_forgotten=True)
        # Whatever the producers' clocks say, nothing is overdue before its time has come.
        return transit._replace(watermark_limit=min(transit.watermark_limit, time.time()))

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


def _note_refusals(
    step: Step, rows: DecodedRecords, predictions: Predictions, result: StepResult
) -> None:
    if predictions.refused:
        origins = {id(r): each for each in step.slices if each.rows for r in each.rows.records}
        for row, cause in predictions.refused:
            origin = origins[id(rows.records[row])]
            if rows.offsets[row] >= origin.reply_from:
                result.failures.append(rows.failure(origin.partition, row, cause))


def _spell_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except ValueError, OverflowError:
        return "an unknown time"
