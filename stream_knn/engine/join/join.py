"""The join: holds queries until their outcomes come, and passes on the samples that they make."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch, Transit
from stream_knn.config import Config
from stream_knn.engine.derived_labels import DEADLINE, target_units
from stream_knn.engine.erasures import ErasureLog, QueueEnds
from stream_knn.engine.events import Events
from stream_knn.engine.join.rules import (
    JoinCursor,
    JoinInput,
    JoinOutput,
    index_awaited,
    join_events,
)
from stream_knn.engine.join.state import (
    EARLY,
    GONE,
    JoinBuffer,
    JoinEntry,
    JoinState,
    JoinStatus,
    index_buffer,
)
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE
from stream_knn.jit.hashmap import new_map
from stream_knn.jit.heap import HeapEntry
from stream_knn.structs import assign

# The join passes on at most this many events, or this many feature values, at a time.
_EMITTED_AT_ONCE = 8192
_EMITTED_VALUES = 1_000_000
_MIN_SPARE = 1024
# With no `join.max_age`, a query waits at least this many times as long as quick outcomes take.
_WAITS = 6.0
_NO_ID = np.array([None])
_NOTHING_AWAITED = new_map(0), np.empty(0)


def _empty_buffer(targets: int, labels: int, scalars: int, vectors: int) -> JoinBuffer:
    return JoinBuffer(
        QueueEnds.new(),
        JoinEntry.empty(0),
        np.empty((0, targets)),
        np.empty((0, labels)),
        np.empty((0, scalars)),
        np.empty((0, vectors), np.float32),
    )


def _held_rows(buffer: JoinBuffer) -> Array:
    head, tail, _ = buffer.ends.item()
    rows: Array = head + np.flatnonzero(buffer.entries["state"][head:tail] != GONE)
    return rows


def _pack(column: Array, rows: Array, spare: int) -> Any:
    packed = np.empty((len(rows) + spare, *column.shape[1:]), column.dtype)
    column.take(rows, axis=0, out=packed[: len(rows)], mode="clip")
    return packed


def _without_gaps(buffer: JoinBuffer, spare: int) -> JoinBuffer:
    rows = _held_rows(buffer)
    ends = QueueEnds.new(tail=len(rows), held=len(rows))
    return JoinBuffer(ends, *(_pack(column, rows, spare) for column in buffer[1:]))


def _join_input(events: Events, starts: Array, transit: Transit | None) -> JoinInput:
    limit = np.inf if transit is None else transit.watermark_limit
    if transit is None or not len(transit.awaited_ids):
        return JoinInput(events, starts, limit, *_NOTHING_AWAITED)
    awaited = new_map(len(transit.awaited_ids))
    index_awaited(awaited, transit.awaited_ids, transit.awaited_times)
    return JoinInput(events, starts, limit, awaited, transit.awaited_times)


class Join:
    def __init__(self, config: Config, encoding: FeatureEncoding) -> None:
        targets, units, max_age = len(config.targets), target_units(config), config.join.max_age
        self._queries = _empty_buffer(targets, 0, *encoding.stored_widths)
        self._notes = _empty_buffer(targets, targets, 0, 0)
        self._ids = np.empty(0, object)
        self.status = JoinStatus.new()
        self._state = JoinState(
            self.status,
            new_map(0),
            HeapEntry.empty(0),
            units,
            config.join.size,
            config.join.patience,
            stretch=_WAITS if max_age is None else 0.0,
            ages_by_queries=max_age is not None and DEADLINE not in units,
        )
        capacity = max(16, min(_EMITTED_AT_ONCE, _EMITTED_VALUES // config.width))
        self._emitted = Events.allocate(capacity, encoding, targets)
        self._id_rows, self._query_rows = np.empty((2, capacity), np.int64)

    @property
    def waiting(self) -> int:
        return int(self._queries.ends["held"].item())

    def _early_rows(self) -> Array:
        rows = _held_rows(self._notes)
        return rows.compress(self._notes.entries["state"][rows] == EARLY)

    def early_id_hashes(self) -> Array:
        return np.asarray(self._notes.entries["id_hash"][self._early_rows()])

    def early_labels(self) -> list[float]:
        """The distinct labels of the outcomes that wait for their queries."""
        labels: list[float] = np.unique(self._notes.labels[self._early_rows()]).tolist()
        return labels

    def waiting_models(self) -> list[int]:
        """The number of each key that has a query waiting."""
        models = self._queries.entries["model"][_held_rows(self._queries)]
        distinct: list[int] = np.unique(models).tolist()
        return distinct

    def process(
        self, events: Events, batch: Batch, erasures: ErasureLog, transit: Transit | None
    ) -> Iterator[tuple[Events, Array]]:
        """Yield events for the models, with their ids. Each part is overwritten by the next.

        Only as many of the events count as there are ids. An overdue amendment has None for an id:
        the sample that it amends has it.
        """
        ids, given = np.concatenate((batch.ids, _NO_ID)), _join_input(events, batch.starts, transit)
        cursor, held_rows = JoinCursor.new(), np.empty(len(batch), np.int64)
        output = JoinOutput(cursor, self._emitted, self._id_rows, self._query_rows, held_rows)
        at, passed = 0, -np.inf
        while at < len(held_rows) or passed > -np.inf:
            first = at
            needs_room = join_events(
                self._state, self._queries, self._notes, erasures, given, output
            )
            at, passed, count = cursor.item()
            rows = held_rows[first:at]
            if len(held := (rows != NONE).nonzero()[0]):
                self._ids[rows[held]] = ids[first:at][held]
            emitted, rows = ids[self._id_rows[:count]], self._query_rows[:count]
            if len(recalled := (rows != NONE).nonzero()[0]):
                emitted[recalled] = self._ids[rows[recalled]]
            yield self._emitted, emitted
            if needs_room:
                self._make_room()

    def _make_room(self) -> None:
        """Close the buffers' gaps, and rebuild the map and the heap to match."""
        total = self.waiting + self._notes.ends["held"].item()
        spare, units = _MIN_SPARE + total // 4, self._state.units
        # The old ones go first, to keep the peak of memory low.
        self._state = self._state._replace(places=new_map(0), heap=HeapEntry.empty(0))
        self._ids = _pack(self._ids, _held_rows(self._queries), spare)
        self._queries = _without_gaps(self._queries, spare)
        self._notes = _without_gaps(self._notes, spare)
        deadlines = max(int(np.count_nonzero(units == DEADLINE)), 1)
        self._state = self._state._replace(
            places=new_map(max(min(total + 2 * spare, 2 * self._state.size + 2), total)),
            heap=HeapEntry.empty(deadlines * (total + spare) + len(units)),
        )
        self.status["heap_size"] = 0
        index_buffer(self._state, self._queries)
        index_buffer(self._state, self._notes)

    def state(self) -> dict[str, Any]:
        status = self.status.copy()
        status["heap_size"] = 0  # it depends on when the heap was last rebuilt
        return {
            "ids": self._ids[_held_rows(self._queries)].tolist(),
            "status": status,
            "queries": _without_gaps(self._queries, 0)._asdict(),
            "notes": _without_gaps(self._notes, 0)._asdict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._queries, self._notes = (
            JoinBuffer(**saved | {"entries": JoinEntry.restore(saved["entries"])})
            for saved in (state["queries"], state["notes"])
        )
        self._ids = np.array(state["ids"], object)
        assign(self.status, state["status"])
        self._make_room()
