"""A file's records as messages for one role, in that role's event-time order."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np

from stream_knn.batch import FORGET, QUERY, SAMPLE
from stream_knn.config import Config
from stream_knn.records.batch_ops import is_blank
from stream_knn.records.coercion import Coercer
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.external_sort import ExternalSorter
from stream_knn.records.files.reader import FileBatch, FileReader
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
    """Reads and sorts the whole file at once, so that a bad file fails before anything is sent."""

    def __init__(self, config: Config, path: Path, topic: str) -> None:
        self._reader = reader = FileReader(config, path, TOPIC_ROLES[topic])
        self._fields = reader.schema.sent_fields(reader.role)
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

    def _outgoing(self, part: FileBatch) -> Iterator[Outgoing]:
        batch, schema = part.batch, self._reader.schema
        columns = {
            field: _plain(rule, part.chunk.columns[field], part.positions)
            for field, rule in self._fields.items()
            if field in part.chunk.columns
        }
        times = (schema.time_field, batch.time), (schema.label_time_field, batch.label_time)
        for field, read in times:
            if column := columns.get(field):
                for at in np.flatnonzero((batch.roles == FORGET) & np.isnan(read)).tolist():
                    column[at] = None  # The file has a time here that the reader found false.
        ids = columns[schema.id_field] = batch.ids.tolist()
        keys = [None] * len(ids) if batch.keys is None else batch.keys.tolist()
        for name, key, *values in zip(ids, keys, *columns.values(), strict=True):
            record = {f: each for f, each in zip(columns, values, strict=True) if each is not None}
            yield Outgoing(name, key, debezium.wrap(record) if schema.debezium else record)


def _plain(rule: Coercer, column: Any, positions: Any) -> list[Any]:
    """Values in one spelling, because a worker cannot look at a whole file to settle a doubt."""
    read = rule.many(column)[0][positions]
    values = read.tolist()
    if isinstance(rule, Time):
        return [datetime.fromtimestamp(v, UTC).isoformat() if v == v else None for v in values]
    return [None if blank else v for v, blank in zip(values, is_blank(read), strict=True)]
