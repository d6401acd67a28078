"""A file's records as messages for one role, in that role's event-time order."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import CANCEL, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE
from stream_knn.config import Config
from stream_knn.event_time import event_times
from stream_knn.records.batch_ops import is_blank
from stream_knn.records.coercion import Coercer
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.external_sort import ExternalSorter
from stream_knn.records.files.reader import FileBatch, FileReader
from stream_knn.records.milestones import NO_MILESTONE, Unfolded
from stream_knn.records.schema import TOPIC_ROLES
from stream_knn.records.serde import debezium
from stream_knn.records.times import Time

_RECORDS_AT_ONCE: Final = 4096


class Outgoing(NamedTuple):
    id: str
    key: str | None
    """The value of `fields.key`."""
    record: dict[str, Any]


class Outbox:
    """Reads and sorts the whole file at once, so that a bad file fails before anything is sent.

    With the queries go the updates, the asks, a message for each milestone, and the cancel that
    ends a table's row. A row that is only a cancel goes with the labels, as a forget does.
    """

    def __init__(self, config: Config, path: Path, topic: str) -> None:
        self._reader = reader = FileReader(config, path, TOPIC_ROLES[topic])
        self._fields = reader.schema.sent_fields(reader.role)
        self._sorter, self.count = ExternalSorter(), 0
        self._keyless: set[str] = set()
        """The ids of the messages that need the key of an earlier one."""
        by_label = reader.role != QUERY and reader.label_timed
        order = EventOrder(reader.timed or by_label)
        for part in reader:
            events = self._events(part)
            batch, forgets = events.batch, events.batch.roles == FORGET
            packed = np.fromiter(map(msgspec.msgpack.encode, self._outgoing(part, events)), object)
            if by_label:  # A label with neither time goes last.
                batch.time[np.isnan(batch.time) & ~forgets] = np.inf
            self._sorter.add([order.keys(batch, part.rows[events.sources]), packed])
            self.count += len(batch)
            if batch.keys is not None and reader.role in (QUERY, SAMPLE):
                self._keyless.update(batch.ids[is_blank(batch.keys)].tolist())
        self.rejections, self.skipped = reader.rejections, reader.skipped

    def __iter__(self) -> Iterator[list[Outgoing]]:
        decode = msgspec.msgpack.Decoder(Outgoing).decode
        keys: dict[str, str] = {}
        for _, packed in self._sorter.sorted():
            for start in range(0, len(packed), _RECORDS_AT_ONCE):
                chunk = list(map(decode, packed[start : start + _RECORDS_AT_ONCE]))
                yield self._with_keys(chunk, keys) if self._keyless else chunk

    def _with_keys(self, chunk: list[Outgoing], keys: dict[str, str]) -> list[Outgoing]:
        """Give a later event the key of its query or sample, to follow that in its partition."""
        for at, each in enumerate(chunk):
            if each.key is None:
                chunk[at] = each._replace(key=keys.get(each.id))
            elif each.id in self._keyless:
                keys[each.id] = each.key
        return chunk

    def _events(self, part: FileBatch) -> Unfolded:
        if self._reader.role != QUERY:
            rows = np.arange(len(part.batch))
            return Unfolded(part.batch, rows, np.full(len(rows), NO_MILESTONE))
        events, schema = self._reader.events(part), self._reader.schema
        # A milestone in the query's own time field needs no message besides the query.
        fields = [each.field for each in schema.milestones.values()]
        if schema.time_field in fields:
            rows = np.flatnonzero(events.milestones != fields.index(schema.time_field))
            return Unfolded(events.batch.take(rows), events.sources[rows], events.milestones[rows])
        return events

    def _outgoing(self, part: FileBatch, events: Unfolded) -> Iterator[Outgoing]:
        batch, schema, positions = events.batch, self._reader.schema, part.positions[events.sources]
        columns = {
            field: _plain(rule, part.chunk.columns[field], positions)
            for field, rule in self._fields.items()
            if field in part.chunk.columns
        }
        times = (schema.time_field, batch.time), (schema.label_time_field, batch.label_time)
        for field, read in times:
            if field in columns:  # The file may have a time here that the reader found false.
                columns[field][(batch.roles == FORGET) & np.isnan(read)] = None
        is_table = self._reader.is_table
        if self._reader.role == QUERY and (schema.follows_items or schema.config.has_stages):
            moved_on = is_table | ~np.isnan(part.reached).all(axis=1)
            self._split_rows(columns, events, moved_on[events.sources])
        elif self._reader.role == OUTCOME and is_table:  # Its milestones go with the queries.
            needed = {each.field for each in schema.readings if OUTCOME in each.used}
            for field in {each.field for each in schema.milestones.values()} - needed:
                columns.pop(field, None)
        columns[schema.id_field] = batch.ids
        keys = [None] * len(batch) if batch.keys is None else batch.keys.tolist()
        lists = [column.tolist() for column in columns.values()]
        for name, key, *values in zip(batch.ids.tolist(), keys, *lists, strict=True):
            record = {f: each for f, each in zip(columns, values, strict=True) if each is not None}
            yield Outgoing(name, key, debezium.wrap(record) if schema.debezium else record)

    def _split_rows(self, columns: dict[str, Array], events: Unfolded, moved_on: Array) -> None:
        """Leave in each message for the queries topic only what was known at its own time."""
        schema, batch, filters = self._reader.schema, events.batch, self._reader.schema.filters
        queries, is_milestone = batch.roles == QUERY, events.milestones != NO_MILESTONE
        stages = {each.field: at for at, each in enumerate(schema.milestones.values())}
        in_queries = {each.field for each in schema.readings if QUERY in each.used}
        for field, column in columns.items():
            if field in stages and field != schema.time_field:
                column[events.milestones != stages[field]] = None
                continue
            column[is_milestone] = None
            if field in filters.changing and field not in schema.feature_fields:
                column[queries & moved_on] = filters.opening_value(field)
            elif field not in in_queries and field not in filters.fields:
                column[queries] = None
        # Without the milestones, these would no longer show how late they happened.
        later = ((batch.roles == UPDATE) | (batch.roles == CANCEL)) & moved_on & ~is_milestone
        times = columns.setdefault(schema.label_time_field, np.empty(len(batch), object))
        times[later] = _spelled(event_times(batch)[later])


def _plain(rule: Coercer, column: Any, positions: Any) -> Array:
    """Values in one spelling, because a worker cannot look at a whole file to settle a doubt."""
    read = rule.many(column)[0][positions]
    values = _spelled(read) if isinstance(rule, Time) else read.tolist()
    plain = np.fromiter(values, object, len(read))
    plain[is_blank(read)] = None
    return plain


def _spelled(times: Array) -> list[Any]:
    return [datetime.fromtimestamp(t, UTC).isoformat() if t == t else None for t in times.tolist()]
