"""Reads a file as a config describes it: batches in file order, without its unusable rows."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.event_time import event_times
from stream_knn.records.batch_ops import name_unnamed
from stream_knn.records.coercion import Faults, Number, Text, Vector
from stream_knn.records.conversion import convert, skip_unlabeled
from stream_knn.records.files.csv import CsvFile
from stream_knn.records.files.jsonl_msgpack import MessageFile
from stream_knn.records.files.parquet import ParquetFile
from stream_knn.records.files.source import Chunk, Source, format_of
from stream_knn.records.filters import ITEM, SKIP
from stream_knn.records.paths import no_column
from stream_knn.records.rejections import RejectionLog
from stream_knn.records.schema import RecordSchema
from stream_knn.records.serde import debezium
from stream_knn.records.times import Time


class FileBatch(NamedTuple):
    """The usable rows of one chunk."""

    batch: Batch
    rows: Array
    """The number in the file of each row of the batch, counting data rows from 0."""
    chunk: Chunk
    positions: Array
    """The position in the chunk of each row of the batch."""


def open_source(path: Path, expected: Collection[str], changes: bool = False) -> Source:
    if not path.is_file():
        raise UserError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if (form := format_of(path)) == "csv":
        return CsvFile(path, expected)
    return ParquetFile(path) if form == "parquet" else MessageFile(path, expected, changes)


class FileReader:
    """Reads the rows of one role or, if `role` is ITEM, all rows in whichever roles they have.

    A file is `itemized` unless `[when]` picks out labels: each row is a query and its own outcome.
    """

    def __init__(self, config: Config, path: Path, role: int = ITEM) -> None:
        self.path, self.role, self.config = path, role, config
        self.rows, self.skipped, self.rejections = 0, 0, RejectionLog()
        schema = RecordSchema(config)
        self.itemized = config.when.outcome is None and config.when.sample is None
        wanted = [each.field for each in schema.readings if role in each.used]
        wanted += schema.filters.fields
        self._source = open_source(path, wanted, schema.debezium)
        self._fields = self._source.present([*wanted, *[debezium.OPERATION] * schema.debezium])
        self.timed = schema.time_field in self._fields
        self.label_timed = schema.label_time_field in self._fields
        self._require_columns(schema)
        others = schema.fields_read_by(Text, Vector, Time) | set(schema.filters.fields)
        self.numbers = (schema.fields_read_by(Number) - others) & self._fields
        if times := schema.fields_read_by(Time) & self._fields:
            schema = schema.with_day_order(chunk.columns for chunk in self._source.chunks(times))
        self.schema = schema

    def _require_columns(self, schema: RecordSchema) -> None:
        role = self.role
        readings = [each for each in schema.readings if role in each.used and not each.optional]
        if role == OUTCOME:  # Its query may have brought the times from which its labels count.
            readings = [r for r in readings if role in r.needed or r.field in schema.label_fields]
        needed = [each.field for each in readings] + schema.filters.fields
        needed += [schema.id_field] * (not self.itemized)
        for target in self.config.targets.values():
            if target.kind == "deadline":
                needed += [schema.label_time_field] * (role != QUERY)
                needed += [schema.time_field] * (target.after is not None and role != OUTCOME)
        given = self._fields.union(debezium.ADDED_FIELDS if schema.debezium else ())
        if absent := [field for field in dict.fromkeys(needed) if field not in given]:
            raise UserError(f"{self.path}: {no_column(absent, self._source.names)}")

    def __iter__(self) -> Iterator[FileBatch]:
        """Raises UserError at the end if too many rows were rejected."""
        for chunk in self._source.chunks(self._fields, self.numbers):
            yield self._convert(chunk)
        if not self.rows:
            raise UserError(f"{self.path}: the file has no data rows")
        self.rejections.check(self.path, self.rows)

    def _convert(self, chunk: Chunk) -> FileBatch:
        roles, first = self._roles(chunk), self.rows
        batch, faults = convert(self.schema, chunk.columns, roles, time.time())
        debezium.clear_false_times(batch, chunk.columns.get(debezium.OPERATION))
        if self.timed:
            self._require_times(batch, faults)
        if self.itemized and self.role in (SAMPLE, OUTCOME):
            skip_unlabeled(self.schema, batch, faults)
            if self.label_timed:
                batch.roles[np.isnan(batch.label_time) & (batch.roles == self.role)] = SKIP
        faults |= chunk.faults
        self.rejections.add_all(faults, first)
        # Beside real ids, a plain row number might be one of them.
        has_ids = self.schema.id_field in self._fields
        name_unnamed(batch, "#{}".format if has_ids else repr, first)
        usable = batch.roles != SKIP
        usable[list(faults)] = False
        positions = np.flatnonzero(usable)
        self.rows += chunk.size
        self.skipped += chunk.size - len(positions) - len(faults)
        batch = batch if len(positions) == chunk.size else batch.take(positions)
        return FileBatch(batch, first + positions, chunk, positions)

    def _roles(self, chunk: Chunk) -> Array:
        when = self.config.when
        served = {QUERY, *[OUTCOME] * (when.outcome is not None), *[SAMPLE] * bool(when.sample)}
        roles = self.schema.filters.assign(chunk.columns, chunk.size, served)
        if debezium.OPERATION in self._fields:
            debezium.adjust_roles(roles, chunk.columns[debezium.OPERATION], self.config)
        if self.itemized:
            roles[roles == QUERY] = self.role
        if self.role != ITEM:
            roles[(roles != self.role) & ((roles != FORGET) | (self.role == QUERY))] = SKIP
        roles[list(chunk.faults)] = SKIP
        return roles

    def _require_times(self, batch: Batch, faults: Faults) -> None:
        """In a file with times, only a forget can be put in order without one."""
        timeless = np.isnan(np.where(batch.roles == ITEM, batch.time, event_times(batch)))
        for position in np.flatnonzero(timeless & ~np.isin(batch.roles, (SKIP, FORGET))).tolist():
            faults.setdefault(position, f"{self.schema.time_field}: is missing")
