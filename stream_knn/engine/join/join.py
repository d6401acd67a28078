"""The join: holds items while they are open, and passes on the events that the models need."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch, Transit
from stream_knn.config import Config
from stream_knn.engine.derived_labels import target_units
from stream_knn.engine.erasures import ErasureLog, QueueEnds
from stream_knn.engine.events import Events
from stream_knn.engine.item_events import OPENS, ItemEvent, JoinedEvents
from stream_knn.engine.join.flow import JoinCursor, JoinInput, JoinOutput, index_awaited
from stream_knn.engine.join.rules import BUFFER_FULL, FINISHED, join_events
from stream_knn.engine.join.settings import fixed_features, join_rules
from stream_knn.engine.join.state import (
    EARLY,
    GONE,
    Item,
    JoinBuffer,
    JoinEntry,
    JoinState,
    JoinStatus,
)
from stream_knn.engine.join.timers import index_buffer
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE
from stream_knn.jit.hashmap import new_map
from stream_knn.jit.heap import HeapEntry
from stream_knn.structs import assign

# The join passes on at most this many events, or this many feature values, at a time.
_EMITTED_AT_ONCE = 12_288
_EMITTED_VALUES = 1_000_000
_MIN_SPARE = 1024
_NOTHING_AWAITED = new_map(0), np.empty(0)

Columns = dict[str, Any]


def _empty_buffer(targets: int, points: tuple[int, int] | None) -> Columns:
    """A buffer for points of these widths, or else for notes."""
    scalars, vectors = points or (0, 0)
    return JoinBuffer(
        QueueEnds.new(),
        JoinEntry.empty(0),
        Item.empty(0, 1 if points else 0),
        np.empty((0, targets)),
        np.empty((0, 0 if points else targets)),
        np.empty((0, scalars)),
        np.empty((0, vectors), np.float32),
    )._asdict()


def _held_rows(buffer: Columns) -> Array:
    head, tail, _ = buffer["ends"].item()
    rows: Array = head + np.flatnonzero(buffer["entries"]["state"][head:tail] != GONE)
    return rows


def _close_gaps(columns: Columns, rows: Array, spare: int) -> Columns:
    """Replace each column in turn, so that only one is ever held twice."""
    for name, column in columns.items():
        if name == "ends":
            columns[name] = QueueEnds.new(tail=len(rows), held=len(rows))
        else:
            columns[name] = np.empty((len(rows) + spare, *column.shape[1:]), column.dtype)
            column.take(rows, axis=0, out=columns[name][: len(rows)], mode="clip")
    return columns


def _join_input(events: Events, starts: Array, transit: Transit | None) -> JoinInput:
    limit = np.inf if transit is None else transit.watermark_limit
    if transit is None or not len(transit.awaited_ids):
        return JoinInput(events, starts, limit, *_NOTHING_AWAITED)
    awaited = new_map(len(transit.awaited_ids))
    index_awaited(awaited, transit.awaited_ids, transit.awaited_times)
    return JoinInput(events, starts, limit, awaited, transit.awaited_times)


class Join:
    def __init__(self, config: Config, encoding: FeatureEncoding, attached: Columns) -> None:
        """`attached` are empty columns in which the models keep something for each open item."""
        targets, points = len(config.targets), encoding.stored_widths
        self._buffers = {
            "queries": _empty_buffer(targets, points),
            "notes": _empty_buffer(targets, None),
            "updates": _empty_buffer(targets, points),
        }
        self.attached = attached | {"ids": np.empty(0, object)}
        """An item's row holds only until the next part is asked for."""
        self.status = JoinStatus.new()
        self._state = JoinState(
            self.status,
            new_map(0),
            HeapEntry.empty(0),
            target_units(config),
            join_rules(config),
            fixed_features(config, encoding),
        )
        self._plain_buffers = self._unnamed_buffers()
        capacity = max(16, min(_EMITTED_AT_ONCE, _EMITTED_VALUES // config.width))
        self._output = JoinOutput(
            JoinCursor.new(),
            Events.allocate(capacity, encoding, targets),
            ItemEvent.empty(capacity),
            np.empty((capacity, targets)),
        )

    def _unnamed_buffers(self) -> tuple[tuple[Any, ...], ...]:
        return tuple(JoinBuffer(**each)[:] for each in self._buffers.values())

    def count(self, buffer: str) -> int:
        """The entries among the "queries", the "notes" or the "updates"."""
        return int(self._buffers[buffer]["ends"]["held"].item())

    def _held(self, buffer: str, column: str) -> Any:
        return self._buffers[buffer][column][_held_rows(self._buffers[buffer])]

    def early_id_hashes(self) -> Array:
        notes = self._held("notes", "entries")
        return np.asarray(notes["id_hash"][notes["state"] == EARLY])

    def codes_in_use(self) -> list[float]:
        """The distinct statuses, and the labels of the outcomes that wait for their queries."""
        is_early = self._held("notes", "entries")["state"] == EARLY
        codes = [self._held("notes", "labels")[is_early].ravel()]
        for each in (self._buffers["queries"], self._buffers["updates"]):
            codes.append(each["items"]["status"][_held_rows(each), 0])
        distinct: list[float] = np.unique(np.concatenate(codes)).tolist()
        return distinct

    def waiting_models(self) -> list[int]:
        """The number of each key that has an open item."""
        distinct: list[int] = np.unique(self._held("queries", "entries")["model"]).tolist()
        return distinct

    def process(
        self, events: Events, batch: Batch, erasures: ErasureLog, transit: Transit | None
    ) -> Iterator[JoinedEvents]:
        """Yield events for the models, in one part or more. Each is overwritten by the next."""
        given, output, parts = _join_input(events, batch.starts, transit), self._output, 0
        output.cursor[:], reason = JoinCursor.blank, NONE
        while reason != FINISHED:
            reason = join_events(self._state[:], self._plain_buffers, erasures[:], given, output)
            *_, count, answers = output.cursor.item()
            if count or reason == FINISHED:
                is_whole, parts = reason == FINISHED and not parts, parts + 1
                ids = self._ids_of(output.items[:count], batch.ids)
                yield JoinedEvents(*output[1:], ids, answers, is_whole)
            if reason == BUFFER_FULL:
                self._make_room()

    def _ids_of(self, items: Any, given: Array) -> Array:
        """A closed item that is learned as late gets a wrong id, but its sample has its own."""
        ids: Array = given[items["source"]]
        rows, known = items["item_row"], self.attached["ids"]
        if len(opening := (items["action"] == OPENS).nonzero()[0]):
            known[rows[opening]] = ids[opening]
        if len(recalled := (rows != NONE).nonzero()[0]) > len(opening):
            ids[recalled] = known[rows[recalled]]
        return ids

    def _make_room(self) -> None:
        """Close the buffers' gaps, and rebuild the map and the heap to match."""
        total = sum(map(self.count, self._buffers))
        spare = _MIN_SPARE + total // 4
        # The old ones go first, to keep the peak of memory low.
        self._state = self._state._replace(places=new_map(0), heap=HeapEntry.empty(0))
        self._plain_buffers = ()
        _close_gaps(self.attached, _held_rows(self._buffers["queries"]), spare)
        for columns in self._buffers.values():
            _close_gaps(columns, _held_rows(columns), spare)
        self._plain_buffers = self._unnamed_buffers()
        self._state = self._state._replace(
            places=new_map(total + spare),
            heap=HeapEntry.empty(total + 2 * spare),
        )
        self.status["heap_size"] = 0
        for columns in self._buffers.values():
            index_buffer(self._state, JoinBuffer(**columns))

    def state(self) -> dict[str, Any]:
        status = self.status.copy()
        status["heap_size"] = 0  # it depends on when the heap was last rebuilt
        attached = _close_gaps(dict(self.attached), _held_rows(self._buffers["queries"]), 0)
        buffers = {
            name: _close_gaps(dict(each), _held_rows(each), 0)
            for name, each in self._buffers.items()
        }
        buffers["queries"]["items"]["wakes_at"] = np.nan
        ids = attached.pop("ids").tolist()
        return {"ids": ids, "status": status, "attached": attached, **buffers}

    def restore(self, state: Mapping[str, Any], attached: Columns) -> None:
        for name in self._buffers.keys() & state.keys():
            saved = state[name]
            entries, items = JoinEntry.restore(saved["entries"]), Item.restore(saved["items"])
            self._buffers[name] = saved | {"entries": entries, "items": items}
        self.attached = {**attached, "ids": np.array(state["ids"], object)}
        assign(self.status, state["status"])
        self.status["past_due"] = np.count_nonzero(self._buffers["queries"]["items"]["missed"])
        self._make_room()
