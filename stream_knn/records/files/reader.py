"""Reads a file as a config describes it: batches in file order, without its unusable rows."""

import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.event_time import event_times
from stream_knn.records.batch_ops import name_unnamed
from stream_knn.records.coercion import Faults, Id, Number, Text, Vector
from stream_knn.records.conversion import convert, holds_any, skip_unlabeled
from stream_knn.records.files.csv import CsvFile
from stream_knn.records.files.jsonl_msgpack import MessageFile
from stream_knn.records.files.parquet import ParquetFile
from stream_knn.records.files.source import Chunk, Source, format_of
from stream_knn.records.filters import ITEM, PROGRESS, SKIP
from stream_knn.records.milestones import Unfolded, item_ends, read_milestones, unfold
from stream_knn.records.paths import no_column
from stream_knn.records.rejections import RejectionLog
from stream_knn.records.schema import RecordSchema
from stream_knn.records.serde import debezium
from stream_knn.records.times import Time

# The rows that a reader of one role takes. An ITEM here is a table's row that was canceled.
_TAKEN_WITH: Final = {
    QUERY: (QUERY, UPDATE, ASK, PROGRESS, ITEM),
    SAMPLE: (SAMPLE, CANCEL, FORGET),
    OUTCOME: (OUTCOME, CANCEL, FORGET),
}


class FileBatch(NamedTuple):
    """The usable rows of one chunk."""

    batch: Batch
    rows: Array
    """The number in the file of each row of the batch, counting data rows from 0."""
    chunk: Chunk
    positions: Array
    """The position in the chunk of each row of the batch."""
    reached: Array
    """float64 [n, milestones]: when each was reached, or NaN."""
    ends: Array
    """The role of the event that ends each ITEM, or SKIP if it is still open."""


def open_source(path: Path, expected: Collection[str], changes: bool = False) -> Source:
    if not path.is_file():
        raise UserError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if (form := format_of(path)) == "csv":
        return CsvFile(path, expected)
    return ParquetFile(path) if form == "parquet" else MessageFile(path, expected, changes)


class FileReader:
    """Reads the rows of one role or, if `role` is ITEM, all rows in whichever roles they have.

    A file is `itemized` unless `[when]` picks out labels: each row is a query and its own outcome.
    It `is_table` if it also has just one row an item, which then shows how that item stands last.
    With `[milestones]`, a file in which no id repeats is a table whatever the filters are, so that
    one config reads both a table and the stream of its changes.
    """

    def __init__(self, config: Config, path: Path, role: int = ITEM) -> None:
        self.path, self.role, self.config = path, role, config
        self.rows, self.skipped, self.rejections = 0, 0, RejectionLog()
        schema = RecordSchema(config)
        self._picks_labels = config.when.outcome is not None or config.when.sample is not None
        used = {role, *[ITEM] * schema.follows_items}
        wanted = [each.field for each in schema.all_readings if used & each.used]
        wanted += schema.filters.fields
        self._source = open_source(path, wanted, schema.debezium)
        self._fields = self._source.present([*wanted, *[debezium.OPERATION] * schema.debezium])
        self.is_table = not self._picks_labels and config.when.update is None
        if config.milestones and not self.is_table:
            self.is_table = self._has_one_row_an_item(schema)
        self.itemized = self.is_table or not self._picks_labels
        self.timed = schema.time_field in self._fields
        self.label_timed = schema.label_time_field in self._fields
        self._require_columns(schema)
        others = schema.fields_read_by(Text, Vector, Time) | set(schema.filters.fields)
        self.numbers = (schema.fields_read_by(Number) - others) & self._fields
        if times := schema.fields_read_by(Time) & self._fields:
            schema = schema.with_day_order(chunk.columns for chunk in self._source.chunks(times))
        self.schema = schema
        self.category_names: Mapping[float, str] = schema.category_names

    def _has_one_row_an_item(self, schema: RecordSchema) -> bool:
        if schema.id_field not in self._fields:
            return not self._picks_labels
        if not self._fields.issuperset(schema.feature_fields):
            return False
        hashes = [np.empty(0, np.int64)]
        for chunk in self._source.chunks({schema.id_field}):
            ids = list(filter(None, Id().many(chunk.columns[schema.id_field])[0].tolist()))
            if len(set(ids)) < len(ids):
                return False
            hashes.append(np.fromiter(map(hash, ids), np.int64, len(ids)))
        return len(np.unique(np.concatenate(hashes))) == sum(map(len, hashes))

    def _require_columns(self, schema: RecordSchema) -> None:
        role = self.role
        readings = [r for r in schema.all_readings if role in r.used and not r.optional]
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

    def events(self, part: FileBatch) -> Unfolded:
        """The part's rows as events for the engine, with each ITEM and its milestones unfolded."""
        return unfold(self.schema, part.batch, part.reached, part.ends)

    def _convert(self, chunk: Chunk) -> FileBatch:
        (roles, ends), first, now = self._roles(chunk), self.rows, time.time()
        reached, unread = read_milestones(self.schema, chunk.columns, roles, now)
        if self.role in (SAMPLE, OUTCOME):  # Milestones alone go with the queries.
            roles[roles == PROGRESS] = SKIP
        batch, faults = convert(self.schema, chunk.columns, roles, now)
        faults |= unread
        if self.is_table and batch.statuses is not None:
            batch.statuses[(roles == ITEM) | (roles == QUERY)] = self.schema.opening_status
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
        ends = item_ends(batch, ends[positions], self.label_timed)
        return FileBatch(batch, first + positions, chunk, positions, reached[positions], ends)

    def _roles(self, chunk: Chunk) -> tuple[Array, Array]:
        """Each row's role and, should it be an ITEM, the role in which it may end."""
        when = self.config.when
        served = {QUERY, *[OUTCOME] * (when.outcome is not None), *[SAMPLE] * bool(when.sample)}
        roles = self.schema.filters.assign(chunk.columns, chunk.size, served)
        if debezium.OPERATION in self._fields:
            debezium.adjust_roles(roles, chunk.columns, self.schema)
        ends = np.full(chunk.size, OUTCOME if self.config.joins else SAMPLE, np.uint8)
        items = (roles == QUERY) & self.itemized
        if self.is_table and self.schema.follows_items:
            items |= self._later_items(chunk, roles)
            ends[self._picks_labels & (roles != OUTCOME) & (roles != SAMPLE)] = SKIP
            ends[roles == CANCEL] = CANCEL
        roles[items] = self.role
        if self.role == QUERY:
            roles[items & (ends == CANCEL)] = ITEM
        elif self.role != ITEM:
            roles[items & ((ends == CANCEL) | (ends == SKIP))] = SKIP
        if self.role != ITEM:
            roles[~np.isin(roles, _TAKEN_WITH[self.role])] = SKIP
        roles[list(chunk.faults)] = SKIP
        return roles, ends

    def _later_items(self, chunk: Chunk, roles: Array) -> Array:
        """The rows of a table that were queries once. Other whole rows get the role SKIP."""
        schema, later = self.schema, np.isin(roles, (UPDATE, PROGRESS, SAMPLE, OUTCOME, CANCEL))
        if schema.feature_readings:
            later = holds_any(schema.feature_readings, chunk.columns, later)
        items: Array = later & schema.filters.were_queries(chunk.columns, chunk.size)
        # Only beside a filter for labels does `when.query` leave out the stages in between.
        items &= (roles != PROGRESS) | self._picks_labels
        roles[later & ~items] = SKIP
        return items

    def _require_times(self, batch: Batch, faults: Faults) -> None:
        """In a file with times, only an ask or a forget can be put in order without one."""
        timeless = np.isnan(np.where(batch.roles == ITEM, batch.time, event_times(batch)))
        timeless &= ~np.isin(batch.roles, (ASK, FORGET, PROGRESS, SKIP))
        for position in np.flatnonzero(timeless).tolist():
            faults.setdefault(position, f"{self.schema.time_field}: is missing")
