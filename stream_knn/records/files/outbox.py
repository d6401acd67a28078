"""A file's records as messages for one role, in that role's event-time order."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.config import Config
from stream_knn.records.batches import is_blank
from stream_knn.records.coercion import Category, Coercer, Number, Vector, Words
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.external_sort import ExternalSorter
from stream_knn.records.files.reader import FileReader, Part
from stream_knn.records.filters import Filters
from stream_knn.records.schema import ID, LABEL_TIME, TIME, RecordSchema
from stream_knn.records.serde import debezium
from stream_knn.records.times import Calendar, Time

ROLES: Final = {"queries": QUERY, "samples": SAMPLE, "outcomes": OUTCOME}
_RECORDS_AT_ONCE: Final = 4096


class Outgoing(NamedTuple):
    id: str
    key: str | None
    """The value of `fields.key`."""
    record: dict[str, Any]


def sent_fields(layout: RecordSchema, role: int) -> dict[str, Coercer]:
    """The fields of a role's messages, each with the rule that gives its plain value.

    A query leaves out the targets, even though the file has them.
    """
    rules: dict[str, Coercer] = {}
    for field, rule, used, *_ in layout.readings:
        if role in used:
            plain = layout.time if isinstance(rule, Calendar) else rule
            rules.setdefault(field, Words(rule.lenient) if isinstance(rule, Category) else plain)
    return dict.fromkeys(Filters(layout.config).fields, Words()) | rules


class Outbox:
    """Reads and sorts the whole file at once, so that a bad file fails before anything is sent."""

    def __init__(self, config: Config, path: Path, topic: str) -> None:
        self._reader = reader = FileReader(config, path, ROLES[topic])
        self._fields = sent_fields(reader.layout, reader.role)
        self._sorter, self.count = ExternalSorter(), 0
        self._forgotten: set[str] = set()
        by_label = reader.role != QUERY and reader.label_timed
        order = EventOrder(reader.timed or by_label)
        for part in reader:
            batch, forgets = part.batch, part.batch.roles == FORGET
            packed = np.fromiter(map(msgspec.msgpack.encode, self._outgoing(part)), object)
            if by_label:  # A label with neither time goes last.
                batch.time[np.isnan(batch.time) & ~forgets] = np.inf
            self._sorter.add([order.keys(batch, part.rows), packed])
            self.count += len(batch)
            if batch.keys is not None and reader.role == SAMPLE:
                self._forgotten.update(batch.ids[forgets].tolist())
        self.rejections, self.skipped = reader.rejections, reader.skipped

    def __iter__(self) -> Iterator[list[Outgoing]]:
        decode = msgspec.msgpack.Decoder(Outgoing).decode
        keys: dict[str, str] = {}
        for _, packed in self._sorter.sorted():
            for start in range(0, len(packed), _RECORDS_AT_ONCE):
                chunk = list(map(decode, packed[start : start + _RECORDS_AT_ONCE]))
                yield self._with_keys(chunk, keys) if self._forgotten else chunk

    def _with_keys(self, chunk: list[Outgoing], keys: dict[str, str]) -> list[Outgoing]:
        """Give a forget the key of its sample, so that it follows that sample in its partition."""
        for at, each in enumerate(chunk):
            if each.key is None:
                chunk[at] = each._replace(key=keys.get(each.id))
            elif each.id in self._forgotten:
                keys[each.id] = each.key
        return chunk

    def _outgoing(self, part: Part) -> Iterator[Outgoing]:
        batch, readings = part.batch, self._reader.layout.readings
        columns = {
            field: _plain(rule, part.chunk.columns[field], part.positions)
            for field, rule in self._fields.items()
            if field in part.chunk.columns
        }
        for reading, times in ((TIME, batch.time), (LABEL_TIME, batch.label_time)):
            if column := columns.get(readings[reading].field):
                for at in np.flatnonzero((batch.roles == FORGET) & np.isnan(times)).tolist():
                    column[at] = None  # The file has a time here that the reader found false.
        ids = columns[readings[ID].field] = batch.ids.tolist()
        keys = [None] * len(ids) if batch.keys is None else batch.keys.tolist()
        changes = self._reader.config.kafka.envelope == "debezium"
        for name, key, *values in zip(ids, keys, *columns.values(), strict=True):
            record = {
                f: value for f, value in zip(columns, values, strict=True) if value is not None
            }
            yield Outgoing(name, key, debezium.wrap(record) if changes else record)


def _plain(rule: Coercer, column: Any, positions: Any) -> list[Any]:
    """Values in one spelling, because a worker cannot look at a whole file to settle a doubt."""
    read = rule.many(column)[0][positions]
    blank = is_blank(read[:, 0] if isinstance(rule, Vector) else read)
    values = read.tolist()
    if isinstance(rule, Time):
        return [datetime.fromtimestamp(v, UTC).isoformat() if v == v else None for v in values]
    if isinstance(rule, Number | Vector):
        return [None if absent else value for value, absent in zip(values, blank, strict=True)]
    return list(values)
