"""`Model`: the engine for use in a Python program."""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any, Final, Self

import numpy as np

from stream_knn.alert import Alert
from stream_knn.batch import ASK, CANCEL, DRY_QUERY, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.config import Config, load_config
from stream_knn.engine import DriftEvent, Engine, Stats
from stream_knn.errors import ConfigError, RecordError, UserError
from stream_knn.prediction import Prediction, Predictions
from stream_knn.records.answers import Inbox, not_open, own_answers
from stream_knn.records.calls import PREDICTED_AS, CallEvents, record_events, table_events
from stream_knn.records.coercion import show
from stream_knn.records.conversion import RowWriter
from stream_knn.records.paths import Record, lookup
from stream_knn.records.schema import ALL_ROLES, RecordSchema
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from stream_knn.warm_up import COMPILING, warm_up

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# A call to the engine costs far more than a row in it, so learned rows wait for the next query.
_WAITING_ROWS: Final = 64
_BUFFER_ROWS: Final = np.arange(_WAITING_ROWS)
_MAX_ACCEPTED: Final = 65_536  # combinations of a key and classes

log = logging.getLogger(__name__)


class Model:
    """Learns from records and predicts for them. Use it from one thread at a time.

    A call that raises `RecordError` for a malformed record has changed nothing.
    """

    def __init__(self, engine: Engine, unnamed: int = 0, asked: int = 0) -> None:
        self.config: Config = engine.config
        self._engine, self._schema = engine, RecordSchema(engine.config)
        self._joins, self._id_field = self.config.joins, self._schema.id_field
        self._has_stages, self._follows_items = self.config.has_stages, self._schema.follows_items
        self.category_names: Mapping[float, str] = self._schema.category_names
        self._inbox = Inbox(self.config)
        self._writers = {role: RowWriter(self._schema, role) for role in ALL_ROLES}
        self._unnamed, self._asked = unnamed, asked  # Samples and queries given an id here.
        self._buffer, self._waiting = Batch.blank(self.config, _WAITING_ROWS, SAMPLE), 0
        # For each number of waiting rows, a view of the buffer's start.
        self._heads = [self._buffer.take(slice(rows)) for rows in range(_WAITING_ROWS + 1)]
        # The engine may refuse a new class or key, so a sample that brings one does not wait.
        limited = [self._buffer.keys, *self._buffer.labels]
        self._limited = [each for each in limited if each is not None and each.dtype == object]
        self._accepted: set[tuple[str | None, ...]] = set()

    @classmethod
    def from_config(cls, source: ConfigSource) -> Self:
        """A new model, from a TOML file or a dict of the same shape."""
        config = load_config(source)
        _load_kernels(config)
        return cls(Engine(config))

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: ConfigSource | None = None) -> Self:
        """A saved model, or a worker's snapshot. A new `config` must suit the saved samples."""
        tree = read_snapshot(path)
        if not isinstance(tree, dict) or "engine" not in tree:
            raise UserError(f"{path} holds no model")
        settings = None if config is None else load_config(config)
        engine = Engine.from_state(settings, tree["engine"])
        _load_kernels(engine.config)
        return cls(engine, tree.get("unnamed", engine.stats().learned), tree.get("asked", 0))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_snapshot(path, self._state())

    def learn_one(self, record: Record) -> None:
        """Learn a sample or, with the join on and no features given, a query's outcome."""
        role = OUTCOME if self._joins and self._is_outcome(record) else SAMPLE
        if self._follows_items and self._learn_event(record, role):
            return
        row = self._put(record, role)
        names: tuple[str | None, ...] = ()
        for column in self._limited:
            names += (column[row],)
        if names not in self._accepted:
            self._flush(row)
            if len(self._accepted) == _MAX_ACCEPTED:
                self._accepted.clear()
            self._accepted.add(names)
        elif self._waiting == _WAITING_ROWS:
            self._flush()

    def predict_one(self, record: Record) -> Prediction:
        """Answer a query. With the join on, one that has an id is held for its outcome."""
        role = DRY_QUERY if self._joins and lookup(record, self._id_field) is None else QUERY
        if self._follows_items:
            role = PREDICTED_AS.get(self._schema.filters.winner(record), role)
        answer, batch, row = self._answer(record, role)
        return answer or not_open(self.config, self._engine.stats(), batch, row)

    def learn_many(self, table: Any) -> None:
        """Learn a table's rows in order, as `learn_one` would. Those with no target are skipped."""
        self._process(table_events(self._schema, table, SAMPLE, self._name_sample))

    def predict_many(self, table: Any) -> list[Prediction]:
        """Answer each row of a table, as `predict_one` would."""
        events = table_events(self._schema, table, QUERY, self._name_query)
        answers = own_answers(self._process(events), events.sources)
        lasts = np.flatnonzero(np.diff(events.sources, append=-1)).tolist()
        if len(answers) == len(lasts):
            return list(answers.values())
        stats = self._engine.stats()
        return [
            answers.get(source) or not_open(self.config, stats, events.batch, row)
            for source, row in enumerate(lasts)
        ]

    def update(self, record: Record) -> Prediction | None:
        """Change an open item and answer for it. None if it has closed, or has yet to open."""
        self._require_join("update")
        return self._answer(record, UPDATE)[0]

    def ask(self, record: Record) -> Prediction:
        """Answer for an open item, for some features, or for both together. Nothing changes."""
        answer, batch, row = self._answer(record, ASK)
        if answer is None:
            cause = f"no item {show(batch.ids[row])} is open, and the record has no features"
            raise RecordError(f"{self._id_field}: {cause}")
        return answer

    def cancel(self, record: Record) -> None:
        """Close an item with no outcome. What was known of it until then still counts."""
        self._require_join("cancel")
        self._apply(record, CANCEL)

    def take_timers(self) -> list[Prediction]:
        """What timers have predicted since the last call; the newest 10,000, if there was more."""
        self._flush()
        return self._inbox.take_timers()

    def take_alerts(self) -> list[Alert]:
        """The alerts since the last call; the newest 100,000, if there were more."""
        self._flush()
        return self._inbox.take_alerts()

    def take_drift_events(self) -> list[DriftEvent]:
        """The drift events since the last call; only the newest, if there were very many."""
        self._flush()
        return self._engine.take_drift_events(self.category_names)

    def forget(self, id: str | int) -> None:
        """Take an item out of the window and out of the join. An unknown id does nothing."""
        row = self._put({self._id_field: id}, FORGET)
        self._flush()
        self._inbox.forget(self._buffer.ids[row])
        self._accepted.clear()

    def stats(self) -> Stats:
        """Counts for the window and the join, and recent loss beside a baseline's."""
        self._flush()
        return self._engine.stats()

    def feature_weights(self, key: str | None = None) -> dict[str, float]:
        """How much each feature counts in the distance; with `fields.key`, in that key's model."""
        self._flush()
        return self._engine.feature_weights(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets `copy.deepcopy`, and libraries that rely on it, copy a model."""
        return _restore, (self._state(),)

    def _state(self) -> dict[str, Any]:
        self._flush()
        return {"engine": self._engine.state(), "unnamed": self._unnamed, "asked": self._asked}

    def _is_outcome(self, record: Record) -> bool:
        return all(lookup(record, field) is None for field in self._schema.feature_fields)

    def _has_milestones(self, record: Record) -> bool:
        milestones = self._schema.milestones.values()
        return any(lookup(record, each.field) is not None for each in milestones)

    def _require_join(self, call: str) -> None:
        if not self._joins:
            raise ConfigError(
                f"{call}() needs items that stay open; add a deadline target, or when.{call}"
            )

    def _learn_event(self, record: Record, role: int) -> bool:
        """Learn a record that is not simply a sample or an outcome. Returns whether it was such."""
        matched = self._schema.filters.winner(record)
        may_be_whole = role == SAMPLE or not self._schema.feature_fields
        is_item = bool(self.config.milestones) and (may_be_whole or self._has_milestones(record))
        if is_item or matched in (QUERY, ASK):
            self._process(
                record_events(self._schema, record, SAMPLE, self._name_sample), alone=True
            )
        elif matched in (UPDATE, CANCEL):
            self._apply(record, matched)
        else:
            return False
        return True

    def _apply(self, record: Record, role: int) -> None:
        """Take an update or a cancel, to which no answer is wanted."""
        if self._has_milestones(record):
            self._process(record_events(self._schema, record, role, self._name_sample), alone=True)
        elif self._put(record, role) + 1 == _WAITING_ROWS:
            self._flush()

    def _answer(self, record: Record, role: int) -> tuple[Prediction | None, Batch, int]:
        """The record's own answer if it gets one, and the batch and row of its last event."""
        if role < ASK and self._has_stages and self._has_milestones(record):
            events = record_events(self._schema, record, role, self._name_query)
            answers = own_answers(self._process(events, alone=True), events.sources)
            return answers.get(0), events.batch, len(events.batch) - 1
        row = self._put(record, role)
        predictions = self._flush(row)
        if predictions.rows.tolist() == [row]:  # as is usual
            [answer] = predictions.to_list()
            return None if answer.trigger == "timer" else answer, self._buffer, row
        return own_answers(predictions, _BUFFER_ROWS).get(row), self._buffer, row

    def _put(self, record: Record, role: int) -> int:
        """Check a record and write it into the next free row of the buffer, which is returned."""
        if not isinstance(record, (dict, Mapping)):
            raise RecordError(f"expected a dict of fields, got {type(record).__name__}")
        row = self._waiting
        if cause := self._writers[role].write(record, time.time(), self._buffer, row):
            raise RecordError(cause)
        if (ids := self._buffer.ids)[row] is None:
            ids[row] = self._name_query() if role <= ASK else self._name_sample()
        self._waiting = row + 1
        return row

    def _flush(self, own: int | None = None) -> Predictions:
        """Hand the buffer to the engine. Raises if it refuses the caller's `own` row."""
        batch, self._waiting = self._heads[self._waiting], 0
        predictions = self._engine.process(batch, lend=True)
        if self._inbox.is_in_use:
            self._inbox.add(predictions)
        for row, cause in predictions.refused:
            if row == own:
                raise RecordError(cause)
            log.warning("%r was not learned: %s", batch.ids[row], cause)
        return predictions

    def _process(self, events: CallEvents, alone: bool = False) -> Predictions:
        """Hand the engine the events of a table or, if `alone`, of one record."""
        self._flush()
        predictions = self._engine.process(events.batch)
        if self._inbox.is_in_use:
            self._inbox.add(predictions)
        if refused := predictions.refused:
            if alone:
                raise RecordError(refused[0].cause)
            raise RecordError(
                f"row {events.sources[refused[0].row]}: {refused[0].cause} "
                f"({len(refused):,} rows were refused; the others took effect)"
            )
        return predictions

    def _name_sample(self, _: int = 0) -> str:
        self._unnamed += 1
        return f"#s{self._unnamed - 1}"

    def _name_query(self, _: int = 0) -> str:
        self._asked += 1
        return f"#q{self._asked - 1}"


def _load_kernels(config: Config) -> None:
    warm_up(lambda: log.warning(COMPILING), config)


def _restore(tree: dict[str, Any]) -> Model:
    return Model(Engine.from_state(None, tree["engine"]), tree["unnamed"], tree["asked"])
