"""A shard: one engine, and how far it has read each of its partitions. It does no I/O."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from aiokafka import TopicPartition
from msgspec import structs

from stream_knn.batch import ASK, FORGET, HOLD, OUTCOME, QUERY, Rejection
from stream_knn.config import Config
from stream_knn.engine import Engine
from stream_knn.errors import ConfigError
from stream_knn.kafka.decoding import failure_of
from stream_knn.kafka.feed import Cursor, Failure, Piece, transit_of
from stream_knn.kafka.lineage import Lineage
from stream_knn.kafka.replies import Answers
from stream_knn.kafka.rows import Rows

log = logging.getLogger(__name__)


class Shard:
    """`number` is the partition of its keys, or None for the whole model. `saved` is a snapshot."""

    def __init__(self, config: Config, number: int | None, saved: dict[str, Any] | None) -> None:
        self.number, self._name = number, config.name
        self.cursors: dict[TopicPartition, Cursor] = {}
        self.lineage = Lineage()
        self.is_cold = saved is None
        self.is_broken = False
        """Whether a step failed part-way. Such a state must never be saved."""
        self.unsaved_since: float | None = None
        self.has_forgotten = False
        """Whether a snapshot may still hold an item that was forgotten since."""
        self._history_end: float | None = None
        self._topics_met: set[str] = set()
        if saved is None:
            self.engine = Engine(config)
            return
        if saved.get("name", config.name) != config.name:
            raise ConfigError(f"name = {config.name!r}, but this is the state of {saved['name']!r}")
        self.engine = Engine.from_state(config, saved["engine"])
        self.cursors = cursors_in(saved)
        self.lineage = Lineage(**saved["lineage"]) if "lineage" in saved else self._guess_lineage()
        if "cursors" not in saved:
            self._history_end = self.engine.stats().clock

    def _guess_lineage(self) -> Lineage:
        """A shard with more samples than its own partitions have given must have started warm."""
        read = sum(each.offset for p, each in self.cursors.items() if p.partition == self.number)
        return Lineage.unrecorded(is_surely_warm=self.engine.stats().learned > read)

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

    def apply(self, step: Sequence[Piece]) -> tuple[Answers | None, list[Failure]]:
        """Give the engine this shard's share of a step. Also returns the rows that it refused."""
        if self.is_broken:
            raise RuntimeError("an earlier step failed")
        self.is_broken = True
        result = self._apply(step)
        self.is_broken = False
        return result

    def _apply(self, step: Sequence[Piece]) -> tuple[Answers | None, list[Failure]]:
        parts = []
        for piece in step:
            if (cursor := self.cursors.get(piece.partition)) is None:
                continue
            if piece.rows is not None and len(rows := self._select(piece, cursor.offset)):
                parts.append(rows)
                if self._history_end is not None:
                    self._check_gap(piece.partition.topic, rows, self._history_end)
            if piece.cursor.offset > cursor.offset:
                self.cursors[piece.partition] = piece.cursor
                self.note_change()
        if not parts:
            return None, []
        rows = Rows.merge(parts)
        if rows.batch.roles.max() == FORGET:
            self.has_forgotten, self.lineage = True, self.lineage.forgetting()
        transit = transit_of(step, rows)
        # Whatever the producers' clocks say, nothing is overdue before its time has come.
        transit = transit._replace(watermark=min(transit.watermark, time.time()))
        predictions = self.engine.process(rows.batch, transit)
        refused = _failures(step, rows, predictions.refused) if predictions.refused else []
        if not len(predictions):
            return None, refused
        return Answers(predictions, rows.records[predictions.rows].tolist()), refused

    def _select(self, piece: Piece, learn_from: int) -> Rows:
        """Apply the two cursors.

        A query that is new to the engine but owed no reply is held. One that the engine has seen
        but that is still owed a reply is asked, which changes no state. Of another shard's
        partition, only outcomes and forgets apply, since they name no key.
        """
        rows = piece.rows
        assert rows is not None
        is_home = self.number in (None, piece.partition.partition)
        if is_home and rows.offsets[0] >= learn_from and rows.owed[0]:
            return rows
        roles, new = rows.batch.roles, rows.offsets >= learn_from
        asks = roles == QUERY
        keep = new | (asks & rows.owed) if is_home else new & (roles >= OUTCOME)
        roles = roles.copy()
        roles[asks & ~rows.owed] = HOLD
        roles[asks & ~new] = ASK
        rows = replace(rows, batch=replace(rows.batch, roles=roles))
        return rows if keep.all() else rows.take(np.flatnonzero(keep))

    def _check_gap(self, topic: str, rows: Rows, history_end: float) -> None:
        """A topic that begins after a replayed file ends may lack the events in between."""
        if topic in self._topics_met:
            return
        self._topics_met.add(topic)
        begins = int(rows.order[0]) / 2e6
        if begins > history_end + 1:
            log.warning(
                "gap: the saved history ends at %s and %s begins at %s; "
                "whatever happened in between is not learned",
                spell_time(history_end),
                topic,
                spell_time(begins),
            )


def cursors_in(saved: dict[str, Any]) -> dict[TopicPartition, Cursor]:
    return {
        TopicPartition(topic, partition): Cursor(offset, mark and tuple(mark), rebirths)
        for topic, partition, offset, mark, rebirths in saved.get("cursors", ())
    }


def _failures(step: Sequence[Piece], rows: Rows, refused: list[Rejection]) -> list[Failure]:
    """The refused rows that this worker owes a dead letter."""
    homes = {id(each): p.partition for p in step if p.rows is not None for each in p.rows.records}
    return [
        failure_of(homes[id(rows.records[row])], rows, row, cause)
        for row, cause in refused
        if rows.owed[row]
    ]


def spell_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except (ValueError, OverflowError):
        return "an unknown time"
