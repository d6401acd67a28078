"""`Model`: the engine for use in a Python program."""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any, Final, Self

import numpy as np

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.config import Config, load_config
from stream_knn.engine import Engine, Stats
from stream_knn.errors import RecordError, UserError
from stream_knn.prediction import Prediction, Predictions
from stream_knn.records.batch_ops import is_blank, name_unnamed
from stream_knn.records.conversion import RowWriter
from stream_knn.records.filters import SKIP
from stream_knn.records.paths import Record, lookup
from stream_knn.records.schema import ALL_ROLES, RecordSchema
from stream_knn.records.tables import table_batch
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from stream_knn.warm_up import COMPILING, warm_up

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# A call to the engine costs far more than a row in it, so learned rows wait for the next query.
_WAITING_ROWS: Final = 64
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
        row = self._put(record, OUTCOME if self._joins and self._is_outcome(record) else SAMPLE)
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
        unjoinable = self._joins and lookup(record, self._id_field) is None
        row = self._put(record, ASK if unjoinable else QUERY)
        return self._flush(row).to_list()[0]

    def learn_many(self, table: Any) -> None:
        """Learn a table's rows in order, as `learn_one` would. Those with no target are skipped."""
        batch = table_batch(self._schema, table, SAMPLE)
        batch = batch.take(rows := np.flatnonzero(batch.roles != SKIP))
        name_unnamed(batch, self._name_sample)
        self._process(batch, rows)

    def predict_many(self, table: Any) -> list[Prediction]:
        """Answer each row of a table, as `predict_one` would."""
        batch = table_batch(self._schema, table, ASK)
        batch.roles[~(is_blank(batch.ids) & self._joins)] = QUERY
        name_unnamed(batch, self._name_query)
        return self._process(batch, np.arange(len(batch))).to_list()

    def forget(self, id: str | int) -> None:
        """Take an item out of the window and out of the join. An unknown id does nothing."""
        self._put({self._id_field: id}, FORGET)
        self._flush()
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
        for row, cause in predictions.refused:
            if row == own:
                raise RecordError(cause)
            log.warning("%r was not learned: %s", batch.ids[row], cause)
        return predictions

    def _process(self, batch: Batch, rows: Any) -> Predictions:
        self._flush()
        predictions = self._engine.process(batch)
        if refused := predictions.refused:
            raise RecordError(
                f"row {rows[refused[0].row]}: {refused[0].cause} "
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
