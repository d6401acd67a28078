"""Converts records to rows of a batch. Messages, files, tables and `Model` all come through here.

`convert` reads and checks each field as a column, and alone decides why a record cannot be used.
`RowWriter` is a shortcut for a single record with nothing amiss, and hands any other to `convert`.
Both read with the schema's rules, and both finish with `_stamp`, `_fill` and `fit_to_roles`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import hypot, nan
from struct import Struct
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, MAX_MAGNITUDE, OUTCOME, SAMPLE, UPDATE, Batch
from stream_knn.records.batch_ops import columns_of, has_label, is_blank
from stream_knn.records.category_names import NamedCategory
from stream_knn.records.coercion import (
    CACHED_TEXTS,
    UNREADABLE,
    Coercer,
    Column,
    Faults,
    Id,
    Text,
    show,
)
from stream_knn.records.filters import SKIP
from stream_knn.records.item_events import fit_to_roles, has_features
from stream_knn.records.paths import Record, lookup
from stream_knn.records.schema import ID_AT, KEY_AT, LABEL_TIME_AT, TIME_AT, Reading, RecordSchema
from stream_knn.records.times import DAY

# A time further ahead than this is a mistake, and would move the engine's clock for good.
MAX_AHEAD: Final = DAY
_NO_ROWS: Final = slice(0)


def convert(
    schema: RecordSchema,
    columns: Mapping[str, Column],
    roles: Array,
    now: Array | float,
    stamps: Array | float | None = None,
) -> tuple[Batch, Faults]:
    """Make a batch with a row for each record, and say which rows cannot be used.

    An id that is absent is left as None. `stamps` stand in where a record has no time at all.
    """
    faults: Faults = {}
    present = set(np.flatnonzero(np.bincount(roles)).tolist())
    read = [
        read_column(reading, columns.get(reading.field), roles, now + MAX_AHEAD, faults)
        if reading.used & present
        else reading.rule.blank
        for reading in schema.readings
    ]
    if stamps is not None:
        _stamp(read, roles, stamps, np.where)
    batch = Batch.blank(schema.config, len(roles), SKIP)
    _fill(batch, slice(None), roles, read, schema, schema.copied)
    if schema.shares_time or schema.config.has_stages or present & {UPDATE, ASK, CANCEL}:
        fit_to_roles(schema, batch, slice(None), roles, np.flatnonzero)
    if ASK in present:
        _check_asks(schema, batch, faults)
    if present & {SAMPLE, OUTCOME}:
        for row in np.flatnonzero(_learns(roles) & ~has_label(batch)).tolist():
            faults.setdefault(row, schema.no_label)
    return batch, faults


def holds_any(readings: Iterable[Reading], columns: Mapping[str, Column], among: Array) -> Array:
    """Which records, of those that `among` marks, have something in any of these fields."""
    empty = among.copy()
    for each in readings:
        if each.field in columns and empty.any():
            read, causes = each.rule.plain.many(columns[each.field])
            empty &= is_blank(read)
            empty[[] if each.lenient else list(causes)] = False
    holding: Array = among & ~empty
    return holding


def skip_unlabeled(schema: RecordSchema, batch: Batch, faults: Faults) -> None:
    """In a table of items, one that has no outcome yet is no fault: give it the role SKIP."""
    waiting = (schema.no_label, f"{schema.label_time_field}: is missing")
    for row in [row for row, cause in faults.items() if cause in waiting]:
        del faults[row]
        batch.roles[row] = SKIP


class RowWriter:
    """Converts records of one role, one at a time. For so little, NumPy's calls cost too much."""

    def __init__(self, schema: RecordSchema, role: int) -> None:
        self._schema, self._role = schema, role
        self._blanks = [each.rule.blank for each in schema.readings]
        used = {at: each for at, each in enumerate(schema.readings) if role in each.used}
        # Plain numbers go from the record into the row in one call, which zeroes its other columns.
        numbers = {
            column: used.pop(at).field
            for column, at in schema.copied
            if at in used and used[at].rule is schema.number and "." not in used[at].field
        }
        packer = Struct(
            "".join("d" if at in numbers else "8x" for at in range(schema.config.width))
        )
        self._pack: Callable[..., None] = packer.pack_into
        self._numbers, self._stride = list(numbers.values()), packer.size
        self._copied = [(to, at) for to, at in schema.copied if at in used or not numbers]
        self._others = [
            (at, each.field, "." in each.field, _cached(each.rule), each.past)
            for at, each in used.items()
        ]
        # A record needs at least one reading of each of these groups.
        self._needed = [[at] for at, each in used.items() if role in each.needed]
        self._needed += [schema.labels] * _learns(role)
        # The other roles read no field that could be taken for something else.
        self._fits = role in (UPDATE, ASK, CANCEL) or (role == OUTCOME and schema.shares_time)

    def write(
        self,
        record: Record,
        now: float,
        batch: Batch,
        row: int,
        stamp: float | None = None,
    ) -> str | None:
        """Write a record into a row of `batch`, or return the cause if it cannot be used."""
        read = self._blanks.copy()
        try:
            if self._numbers:
                numbers: tuple[Any, ...] = (*map(record.get, self._numbers),)
                try:
                    is_plain = hypot(*numbers) <= MAX_MAGNITUDE  # Then each is within bounds.
                except UNREADABLE:
                    is_plain = False
                if not is_plain:
                    numbers = (*map(self._schema.number.one, numbers),)
                self._pack(batch.values, row * self._stride, *numbers)
            for at, field, dotted, one, past in self._others:
                value = lookup(record, field) if dotted else record.get(field)
                if value is not None:
                    read[at] = value = one(value)
                    if past and value > now + MAX_AHEAD:
                        raise ValueError
            for group in self._needed:
                for at in group:
                    if (value := read[at]) is not None and value == value:
                        break
                else:
                    raise ValueError
        except UNREADABLE:
            return self._write_as_column(record, now, batch, row, stamp)
        if stamp is not None:
            _stamp(read, self._role, stamp, lambda chosen, yes, no: yes if chosen else no)
        _fill(batch, row, self._role, read, self._schema, self._copied)
        if self._fits:
            fit_to_roles(self._schema, batch, row, self._role, lambda yes: row if yes else _NO_ROWS)
            if self._role == ASK and read[ID_AT] is None:
                is_keyless = batch.keys is not None and read[KEY_AT] is None
                if is_keyless or not has_features(self._schema, batch, row):
                    return self._write_as_column(record, now, batch, row, stamp)
        return None

    def _write_as_column(
        self, record: Record, now: float, batch: Batch, row: int, stamp: float | None
    ) -> str | None:
        columns = {field: [lookup(record, field)] for field in self._schema.fields}
        alone, faults = convert(self._schema, columns, np.full(1, self._role), now, stamp)
        for into, column in zip(columns_of(batch), columns_of(alone), strict=True):
            into[row] = column[0]
        return faults.get(0)


def read_column(
    reading: Reading, column: Column | None, roles: Array, latest: Array | float, faults: Faults
) -> Any:
    """Read one field of every record, adding to `faults` where a record's role depends on it."""
    if column is None and not reading.needed:
        return reading.rule.blank
    if column is None:
        read, causes = np.full(len(roles), reading.rule.blank), Faults()
    else:
        read, causes = reading.rule.many(column)
    if reading.past and column is not None and np.count_nonzero(ahead := read > latest):
        for row in np.flatnonzero(ahead).tolist():
            causes[row] = f"{show(column[row])} is more than a day in the future"
        read = np.where(ahead, nan, read)
    if not reading.lenient:
        for row, cause in causes.items():
            # A forget needs only its id, and no flaw in its times may keep an item alive.
            if roles[row] in reading.used and (roles[row] != FORGET or FORGET in reading.needed):
                faults.setdefault(row, f"{reading.field}: {cause}")
    if reading.needed and np.count_nonzero(blank := is_blank(read)):
        for row in np.flatnonzero(blank & np.isin(roles, list(reading.needed))).tolist():
            faults.setdefault(row, f"{reading.field}: {causes.get(row, 'is missing')}")
    return read


def _check_asks(schema: RecordSchema, batch: Batch, faults: Faults) -> None:
    """An ask that names no item must describe one."""
    unnamed = (batch.roles == ASK) & is_blank(batch.ids)
    for row in np.flatnonzero(unnamed & ~has_features(schema, batch)).tolist():
        faults.setdefault(row, f"{schema.id_field}: is missing, and so is every feature")
    if batch.keys is not None:
        for row in np.flatnonzero(unnamed & is_blank(batch.keys)).tolist():
            faults.setdefault(row, f"{schema.config.fields.key}: is missing")


def _stamp(read: list[Any], roles: Any, stamps: Any, where: Callable[..., Any]) -> None:
    """Give records with no time their stamps. A forget gets none: it must not age a backlog."""
    time, label_time, asks = read[TIME_AT], read[LABEL_TIME_AT], roles <= ASK
    timeless = (time != time) & (asks | (label_time != label_time))
    read[TIME_AT] = where(timeless & asks, stamps, time)
    read[LABEL_TIME_AT] = where(timeless & (_learns(roles) | (roles == CANCEL)), stamps, label_time)


def _fill(
    batch: Batch, at: int | slice, roles: Any, read: list[Any], schema: RecordSchema, copied: Any
) -> None:
    """Put what was read in its place. The same arithmetic serves one row and whole columns."""
    batch.roles[at], batch.ids[at] = roles, read[ID_AT]
    batch.time[at], batch.label_time[at] = read[TIME_AT], read[LABEL_TIME_AT]
    if batch.keys is not None:
        batch.keys[at] = read[KEY_AT]
    if batch.statuses is not None:
        batch.statuses[at] = None if schema.status_at is None else read[schema.status_at]
    for columns, reading in copied:
        batch.values[at, columns] = read[reading]
    for column, formula, inputs in schema.computed:
        batch.values[at, column] = formula(*read[inputs])
    for position, label, start, added in schema.targets:
        batch.labels[position][at] = read[label]
        if start is not None:
            batch.starts[at, position] = read[start] + added


def _learns(roles: Any) -> Any:
    return (roles == SAMPLE) | (roles == OUTCOME)


def _cached(rule: Coercer) -> Callable[[Any], Any]:
    if isinstance(rule, NamedCategory):
        return rule.cached
    repeats = isinstance(rule, Text) and not isinstance(rule, Id)
    return lru_cache(CACHED_TEXTS, typed=True)(rule.one) if repeats else rule.one
