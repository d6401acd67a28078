"""Reads a file as a config describes it: batches in file order, less the rows that are unusable."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.records.batches import name_unnamed
from stream_knn.records.coercion import Faults, Number, Text, Vector
from stream_knn.records.files.csv import CsvFile
from stream_knn.records.files.jsonl_msgpack import MessageFile
from stream_knn.records.files.parquet import ParquetFile
from stream_knn.records.files.source import Chunk, Source, format_of
from stream_knn.records.filters import ITEM, SKIP, Filters
from stream_knn.records.paths import no_column
from stream_knn.records.rejections import Rejections
from stream_knn.records.schema import ID, LABEL_TIME, TIME, RecordSchema
from stream_knn.records.serde import debezium
from stream_knn.records.times import Calendar, Time, find_day_order


class Part(NamedTuple):
    batch: Batch
    rows: Array
    """The number in the file of each row of the batch, counting data rows from 0."""
    chunk: Chunk
    positions: Array
    """The position in the chunk of each row of the batch."""


def open_source(path: Path, expected: Collection[str], changes: bool = False) -> Source:
    if not path.is_file():
        raise UserError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    kind = format_of(path)
    if kind == "csv":
        return CsvFile(path, expected)
    return ParquetFile(path) if kind == "parquet" else MessageFile(path, expected, changes)


class FileReader:
    """Reads rows in one role, or with ITEM in whichever roles they have.

    Each row is an item, both a query and its own outcome, unless `[when]` tells labels apart.
    """

    def __init__(self, config: Config, path: Path, role: int = ITEM) -> None:
        self.path, self.role, self.config = path, role, config
        self.rows, self.skipped, self.rejections = 0, 0, Rejections()
        self.layout, self.filters = RecordSchema(config), Filters(config)
        self.itemized = config.when.outcome is None and config.when.sample is None
        self._changes = config.kafka.envelope == "debezium"
        readings = [each for each in self.layout.readings if role in each.used]
        wanted = [each.field for each in readings] + self.filters.fields
        self._source = open_source(path, wanted, self._changes)
        self.fields = self._source.present([*wanted, *[debezium.OPERATION] * self._changes])
        self.timed = self.layout.readings[TIME].field in self.fields
        self.label_timed = self.layout.readings[LABEL_TIME].field in self.fields
        if role == OUTCOME:  # Its query may have brought the times from which its labels count.
            labels = self.layout.label_fields
            readings = [each for each in readings if role in each.needed or each.field in labels]
        needed = [each.field for each in readings if not each.optional] + self.filters.fields
        self._require(needed + self._needed_defaults())
        others = self.layout.fields_read_by(Text, Vector, Time, Calendar) | set(self.filters.fields)
        self.numbers = (self.layout.fields_read_by(Number) - others) & self.fields
        times = self.layout.fields_read_by(Time, Calendar) & self.fields
        if times and self.layout.time.day_first is None:
            parts = (chunk.columns for chunk in self._source.chunks(times))
            self.layout = RecordSchema(config, find_day_order(parts, times))

    def _needed_defaults(self) -> list[str]:
        """The fields with default names that this config cannot do without."""
        needed = [ID] if not self.itemized else []
        for target in self.config.targets.values():
            if target.kind == "deadline":
                needed += [LABEL_TIME] * (self.role != QUERY)
                needed += [TIME] * (target.after is not None and self.role != OUTCOME)
        return [self.layout.readings[each].field for each in needed]

    def _require(self, fields: list[str]) -> None:
        added = debezium.ADDED_FIELDS if self._changes else ()
        absent = [each for each in dict.fromkeys(fields) if each not in (*self.fields, *added)]
        if absent:
            raise UserError(f"{self.path}: {no_column(absent, self._source.names)}")

    def __iter__(self) -> Iterator[Part]:
        """Raises UserError at the end if too many rows were rejected."""
        for chunk in self._source.chunks(self.fields, self.numbers):
            yield self._convert(chunk)
        if not self.rows:
            raise UserError(f"{self.path}: the file has no data rows")
        self.rejections.check(self.path, self.rows)

    def _convert(self, chunk: Chunk) -> Part:
        roles, first = self._roles(chunk), self.rows
        batch, faults = self.layout.convert(chunk.columns, roles, time.time())
        debezium.clear_false_times(batch, chunk.columns.get(debezium.OPERATION))
        if self.timed:
            self._require_times(batch, faults)
        if self.itemized and self.role in (SAMPLE, OUTCOME):
            self.layout.skip_unlabeled(batch, faults)
            if self.label_timed:
                batch.roles[np.isnan(batch.label_time) & (batch.roles == self.role)] = SKIP
        faults |= chunk.faults
        for position, cause in sorted(faults.items()):
            self.rejections.add(first + position, cause)
        # Beside real ids, a plain row number might be one of them.
        has_ids = self.layout.readings[ID].field in self.fields
        name_unnamed(batch, "#{}".format if has_ids else repr, first)
        usable = batch.roles != SKIP
        usable[list(faults)] = False
        positions = np.flatnonzero(usable)
        self.rows += chunk.size
        self.skipped += chunk.size - len(positions) - len(faults)
        batch = batch if len(positions) == chunk.size else batch.take(positions)
        return Part(batch, first + positions, chunk, positions)

    def _roles(self, chunk: Chunk) -> Array:
        when = self.config.when
        served = {QUERY, *[OUTCOME] * (when.outcome is not None), *[SAMPLE] * bool(when.sample)}
        roles = self.filters.assign(chunk.columns, chunk.size, served)
        if debezium.OPERATION in self.fields:
            keyed = self.config.fields.key is not None
            debezium.adjust_roles(roles, chunk.columns[debezium.OPERATION], keyed)
        if self.itemized:
            roles[roles == QUERY] = self.role
        if self.role != ITEM:
            roles[(roles != self.role) & ((roles != FORGET) | (self.role == QUERY))] = SKIP
        roles[list(chunk.faults)] = SKIP
        return roles

    def _require_times(self, batch: Batch, faults: Faults) -> None:
        """In a file with times, a row without one has no place in the order, bar a forget."""
        asks = (batch.roles == QUERY) | (batch.roles == ITEM)
        timeless = np.isnan(batch.time) & (asks | np.isnan(batch.label_time))
        for position in np.flatnonzero(timeless & ~np.isin(batch.roles, (SKIP, FORGET))).tolist():
            faults.setdefault(position, f"{self.layout.readings[TIME].field}: is missing")
