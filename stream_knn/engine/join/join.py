"""The join: holds queries until their outcomes come, and passes on the samples that they make."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch, Transit
from stream_knn.config import Config
from stream_knn.engine.clock import new_clock
from stream_knn.engine.erasures import Log
from stream_knn.engine.events import Events
from stream_knn.engine.join import rules
from stream_knn.engine.join import state as desk
from stream_knn.engine.join.lateness import new_lateness
from stream_knn.engine.join.rules import Incoming, Outgoing
from stream_knn.engine.join.state import GONE, HEAD, HELD, STATE, TAIL, Desk, Store
from stream_knn.engine.labels import DEADLINE, target_units
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.search_batch import NONE
from stream_knn.jit.hashmap import new_table

_EMITTED_AT_ONCE = 8192
_EMITTED_VALUES = 1_000_000
_MIN_SPARE = 1024
# With no `join.max_age`, a query waits at least this many times as long as quick outcomes take.
_WAITS = 6.0
_NO_ID = np.array([None])
_NOTHING_AWAITED = new_table(0), np.empty(0)


def _empty_store(targets: int, labels: int, scalars: int, vectors: int) -> Store:
    return Store(
        np.zeros(3, np.int64),
        np.empty((0, 3), np.int64),
        np.empty((0, 2)),
        np.empty((0, targets)),
        np.empty((0, labels)),
        np.empty((0, scalars)),
        np.empty((0, vectors), np.float32),
    )


def _held_rows(store: Store) -> Array:
    head, tail = store.ends[HEAD], store.ends[TAIL]
    rows: Array = head + np.flatnonzero(store.marks[head:tail, STATE] != GONE)
    return rows


def _pack(column: Array, rows: Array, capacity: int) -> Array:
    packed = np.empty((capacity, *column.shape[1:]), column.dtype)
    column.take(rows, axis=0, out=packed[: len(rows)], mode="clip")
    return packed


def _incoming(starts: Array, transit: Transit | None) -> Incoming:
    if transit is None or not len(transit.awaited_ids):
        return Incoming(starts, np.inf if transit is None else transit.watermark, *_NOTHING_AWAITED)
    table = new_table(len(transit.awaited_ids))
    rules.index_awaited(table, transit.awaited_ids, transit.awaited_times)
    return Incoming(starts, transit.watermark, table, transit.awaited_times)


class Join:
    def __init__(self, config: Config, layout: FeatureEncoding) -> None:
        targets, widths = len(config.targets), (len(layout.owners), len(layout.vector_owners))
        self._queries = _empty_store(targets, 0, *widths)
        self._notes = _empty_store(targets, targets, 0, 0)
        self._ids = np.empty(0, object)
        self.tally = np.zeros(6, np.int64)
        self._desk = Desk(
            self.tally,
            new_table(0),
            np.empty((0, 3)),
            target_units(config),
            new_clock(),
            new_clock(),
            new_lateness(),
            config.join.size,
            config.join.patience,
            _WAITS if config.join.max_age is None else 0.0,
            config.join.max_age is not None and DEADLINE not in target_units(config),
        )
        capacity = max(16, min(_EMITTED_AT_ONCE, _EMITTED_VALUES // config.width))
        self._out = Events.allocate(capacity, *widths, targets)
        self._sources = np.empty(capacity, np.int64)

    @property
    def waiting(self) -> int:
        return int(self._queries.ends[HELD])

    def _early_rows(self) -> Array:
        rows = _held_rows(self._notes)
        early: Array = rows[self._notes.marks[rows, STATE] == desk.EARLY]
        return early

    def early_keys(self) -> Array:
        keys: Array = self._notes.marks[self._early_rows(), desk.KEY]
        return keys

    def early_labels(self) -> list[float]:
        """The distinct labels of the outcomes that wait for their queries."""
        labels: list[float] = np.unique(self._notes.labels[self._early_rows()]).tolist()
        return labels

    def waiting_models(self) -> list[int]:
        """The number of each key that has a query waiting."""
        owners = self._queries.marks[_held_rows(self._queries), desk.OWNER]
        models: list[int] = np.unique(owners).tolist()
        return models

    def pair(
        self, events: Events, batch: Batch, erasures: Log, transit: Transit | None
    ) -> Iterator[tuple[Events, Array]]:
        """Yield events for the models, with their ids. Each part is overwritten by the next.

        Only as many of the events count as there are ids. An overdue amendment has None for an id:
        the sample that it amends has it.
        """
        ids, starts = batch.ids, batch.starts
        holders, known = np.empty(len(ids), np.int64), np.concatenate((ids, _NO_ID))
        incoming, outgoing = _incoming(starts, transit), Outgoing(self._out, self._sources, holders)
        at, passed = 0, -np.inf
        while at < len(ids) or passed > -np.inf:
            first = at
            at, passed, needs_room = rules.pair_all(
                self._queries,
                self._notes,
                self._desk,
                erasures,
                events,
                incoming,
                outgoing,
                at,
                passed,
            )
            rows = holders[first:at]
            if len(held := (rows != NONE).nonzero()[0]):
                self._ids[rows[held]] = ids[first:at][held]
            sources = self._sources[: self.tally.item(desk.EMITTED)]
            emitted = known.take(sources, None, None, "clip")
            if len(recalled := (sources < 0).nonzero()[0]):
                emitted[recalled] = self._ids[~sources[recalled]]
            yield self._out, emitted
            if needs_room:
                self._make_room()

    def _make_room(self) -> None:
        """Close the stores' gaps, and rebuild the table and the heap to match."""
        total = int(self._queries.ends[HELD] + self._notes.ends[HELD])
        spare = _MIN_SPARE + total // 4
        self._desk = self._desk._replace(table=new_table(0), heap=np.empty((0, 3)))
        self._ids = _pack(self._ids, _held_rows(self._queries), self.waiting + spare)
        self._queries, self._notes = (
            self._packed(store, int(store.ends[HELD]) + spare)
            for store in (self._queries, self._notes)
        )
        deadlines = int(np.count_nonzero(self._desk.units == DEADLINE))
        heap = np.empty((max(deadlines, 1) * (total + spare) + len(self._desk.units), 3))
        most = min(total + 2 * spare, 2 * self._desk.size + 2)
        self._desk = self._desk._replace(table=new_table(max(most, total)), heap=heap)
        self.tally[desk.DUES] = 0
        for store in (self._queries, self._notes):
            desk.enter_store(store, self._desk)

    @staticmethod
    def _packed(store: Store, capacity: int) -> Store:
        rows = _held_rows(store)
        ends = np.array([0, len(rows), len(rows)], np.int64)
        return Store(ends, *(_pack(column, rows, capacity) for column in store[1:]))

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "ids": self._ids[_held_rows(self._queries)].tolist(),
            "tally": self.tally[: desk.DUES].copy(),
            "watermark": self._desk.watermark.copy(),
            "waits": self._desk.waits.copy(),
            "lateness": self._desk.lateness.copy(),
        }
        for name, store in (("queries", self._queries), ("notes", self._notes)):
            state[name] = self._packed(store, int(store.ends[HELD]))._asdict()
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._queries, self._notes = Store(**state["queries"]), Store(**state["notes"])
        self._ids = np.array(state["ids"], object)
        self.tally[: desk.DUES] = state["tally"]
        self._desk.watermark[:] = state["watermark"]
        self._desk.waits[:] = state["waits"]
        self._desk.lateness[:] = state["lateness"]
        self._make_room()
