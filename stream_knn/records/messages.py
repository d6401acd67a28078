"""Turns a run of Kafka messages into a batch, setting aside each one that cannot be used."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, QUERY, Batch
from stream_knn.config import Config
from stream_knn.records.batch_ops import name_unnamed
from stream_knn.records.coercion import Column, Faults
from stream_knn.records.conversion import MAX_AHEAD, RowWriter, convert
from stream_knn.records.filters import SKIP
from stream_knn.records.milestones import read_milestones, unfold
from stream_knn.records.paths import lookup
from stream_knn.records.schema import ALL_ROLES, RecordSchema
from stream_knn.records.serde import connect, debezium
from stream_knn.records.serde.codecs import (
    MAX_MESSAGE_BYTES,
    UNDECODABLE,
    as_record,
    decode_record,
    decoder,
)
from stream_knn.records.serde.errors import RegistryUnavailable
from stream_knn.records.serde.tombstones import KeyReader

__all__ = ["Decoded", "MessageReader", "RegistryUnavailable"]

_FORMAT_NAMES: Final = {"json": "JSON", "msgpack": "MessagePack", "avro": "Avro"}
# A NumPy call for each field costs about as much as reading this many messages one by one.
_FEW_MESSAGES: Final = 12

Row = tuple[Any, ...]


class RejectedMessage(NamedTuple):
    position: int
    cause: str
    id: str | None
    is_query: bool
    """Whether its sender expects an answer, as for an update or an ask too."""


class Decoded(NamedTuple):
    batch: Batch
    """The usable messages, in order."""
    positions: Array
    """int64: the message behind each row of the batch, ascending. A message has several rows if it
    has milestones, or if its key names two ids."""
    rejected: list[RejectedMessage]
    """A tombstone whose key is in doubt is here, and may have a row as well."""
    skipped: int
    """The messages that matched no filter."""


class MessageReader:
    def __init__(self, config: Config) -> None:
        self._config, self._schema = config, RecordSchema(config)
        self._changes, self._id_field = self._schema.debezium, self._schema.id_field
        self.category_names: Mapping[float, str] = self._schema.category_names
        self._writers = {role: RowWriter(self._schema, role) for role in ALL_ROLES}
        self._fields = [*self._schema.fields, *self._schema.filters.fields]
        self._fields += [debezium.OPERATION] * self._changes
        # The keys to take from each message: whole dotted paths, and their first steps.
        heads = [field.partition(".")[0] for field in self._fields]
        self._keys = list(dict.fromkeys(self._fields + heads))
        self._absent: Row = (None,) * len(self._keys)
        self._unwraps = not connect.is_named_in(self._fields)
        self._decode = decoder(config)
        self._key_reader = KeyReader(config, self._id_field, self._decode)
        self._decode_struct = None if self._changes else _struct_decoder(config, self._keys)

    def read(
        self,
        values: Sequence[bytes | None],
        key_of: Callable[[int], bytes | None],
        timestamps: Array,
        roles: frozenset[int],
        default_id: Callable[[int], str],
        now: float,
    ) -> Decoded:
        """Read messages from a topic that serves `roles`. Timestamps are in seconds.

        Raises `RegistryUnavailable` if an Avro schema cannot be fetched for now.
        """
        undecoded: Faults = {}
        rows, tombstones = self._rows(values, undecoded)
        columns = self._columns(rows)
        assigned = self._schema.filters.assign(columns, len(values), roles)
        operations = columns[debezium.OPERATION] if self._changes else None
        if operations is not None:
            debezium.adjust_roles(assigned, columns, self._schema, QUERY in roles)
        elif tombstones:
            assigned[tombstones] = SKIP if roles == {QUERY} else FORGET
        if undecoded:
            assigned[list(undecoded)] = SKIP
        doubts: Faults = {}
        forgets = np.count_nonzero(assigned == FORGET)
        second_ids = self._take_ids_from_keys(columns, key_of, assigned, doubts) if forgets else {}
        # A timestamp that is absent, or itself in the future, gives way to the wall clock.
        stamps = np.where((timestamps >= 0) & (timestamps <= now + MAX_AHEAD), timestamps, now)
        written = np.minimum(stamps, now)
        reached, unread = read_milestones(self._schema, columns, assigned, written)
        batch, faults = self._convert(columns, assigned, written, stamps)
        faults |= unread
        if forgets:
            debezium.clear_false_times(batch, operations)
        rejected = []
        for at, cause in sorted((faults | undecoded | doubts).items()):
            role = assigned.item(at)
            is_query = at not in doubts and (role <= ASK or (roles == {QUERY} and role != CANCEL))
            id = None if at in doubts else batch.ids[at]
            rejected.append(RejectedMessage(at, cause, id, is_query))
        name_unnamed(batch, default_id)
        if faults:
            assigned[list(faults)] = SKIP
        positions = (assigned != SKIP).nonzero()[0]
        if len(positions) < len(values):
            batch = batch.take(positions)
        dead = sum(bool(assigned[each.position] == SKIP) for each in rejected)
        skipped = len(values) - len(positions) - dead
        if reached.size and not np.isnan(reached).all():
            batch, sources, _ = unfold(self._schema, batch, reached[positions])
            positions = positions[sources]
        if second_ids:
            batch, positions = _with_second_ids(batch, positions, second_ids)
        return Decoded(batch, positions, rejected, skipped)

    def _convert(
        self, columns: dict[str, Column], roles: Array, now: Array, stamps: Array
    ) -> tuple[Batch, Faults]:
        if len(roles) > _FEW_MESSAGES:
            return convert(self._schema, columns, roles, now, stamps)
        batch, faults = Batch.blank(self._config, len(roles), SKIP), {}
        for row, role in enumerate(roles.tolist()):
            if role != SKIP:
                record = {field: column[row] for field, column in columns.items()}
                write = self._writers[role].write
                if cause := write(record, now.item(row), batch, row, stamps.item(row)):
                    faults[row] = cause
        return batch, faults

    def _rows(self, values: Sequence[bytes | None], faults: Faults) -> tuple[list[Row], list[int]]:
        """Each message's values at `_keys`, and the positions of the tombstones."""
        rows, tombstones = self._plain_rows(values), []
        # Only a message that showed none of its fields can be anything but a plain record.
        if self._absent in rows:
            for position in [at for at, row in enumerate(rows) if row == self._absent]:
                try:
                    record = self._record(values[position])
                except ValueError as error:
                    faults[position] = str(error)
                    continue
                if record is None:
                    tombstones.append(position)
                    record = debezium.TOMBSTONE if self._changes else {}
                rows[position] = tuple(map(record.get, self._keys))
        return rows, tombstones

    def _plain_rows(self, values: Sequence[bytes | None]) -> list[Row]:
        """The quick way to `_rows`, which leaves `_absent` for each message that it cannot read."""
        decode, astuple = self._decode_struct, msgspec.structs.astuple
        rows = [self._absent] * len(values)
        if decode is None:
            return rows
        sound: Sequence[Any] = values  # A tombstone raises TypeError.
        with suppress(*UNDECODABLE):
            if max(map(len, sound)) <= MAX_MESSAGE_BYTES:
                return [astuple(decode(value)) for value in sound]
        for position, value in enumerate(values):
            if value is not None and len(value) <= MAX_MESSAGE_BYTES:
                try:
                    rows[position] = astuple(decode(value))
                except UNDECODABLE:
                    continue
        return rows

    def _record(self, value: bytes | None) -> dict[str, Any] | None:
        """A whole message out of its envelope or wrapper; None for a tombstone."""
        if value is None:
            return None
        record = decode_record(self._decode, value, _FORMAT_NAMES[self._config.kafka.format])
        if record is not None and self._changes:
            return debezium.unwrap(record)
        return as_record(connect.unwrap(record)) if self._unwraps else record

    def _columns(self, rows: list[Row]) -> dict[str, Column]:
        taken = dict(zip(self._keys, zip(*rows, strict=True), strict=False))
        columns: dict[str, Column] = {}
        for field in self._fields:
            column: Sequence[Any] = taken.get(field, ())
            head, dot, rest = field.partition(".")
            if dot and rows:
                column = [
                    lookup(parent, rest) if whole is None else whole
                    for whole, parent in zip(column, taken[head], strict=True)
                ]
            if self._changes or (rows and column[0] is not None) or column.count(None) < len(rows):
                columns[field] = column
        return columns

    def _take_ids_from_keys(
        self,
        columns: dict[str, Column],
        key_of: Callable[[int], bytes | None],
        roles: Array,
        faults: Faults,
    ) -> dict[int, str]:
        """Tombstones, and deletes that show no row, have their id only in the key.

        Returns the second id of each key that names two.
        """
        second_ids: dict[int, str] = {}
        ids = columns[self._id_field] = list(columns.get(self._id_field, [None] * len(roles)))
        for position in (roles == FORGET).nonzero()[0].tolist():
            key = key_of(position)
            # A delete has zero or empty text in each NOT NULL column outside the primary key.
            if ids[position] is None or (self._changes and key and not ids[position]):
                named, doubt = self._key_reader.read(key)
                ids[position] = named[0] if named else None
                if doubt:
                    faults[position] = doubt
                if not named:
                    roles[position] = SKIP
                elif len(named) > 1:
                    second_ids[position] = named[1]
        return second_ids


def _with_second_ids(batch: Batch, positions: Array, ids: dict[int, str]) -> tuple[Batch, Array]:
    """Repeat the forget of each of these messages, with its other id."""
    rows = np.repeat(np.arange(len(batch)), 1 + np.isin(positions, list(ids)))
    batch, positions = batch.take(rows), positions[rows]
    for row in (np.flatnonzero(rows[1:] == rows[:-1]) + 1).tolist():
        batch.ids[row] = ids[positions[row]]
    return batch, positions


def _struct_decoder(config: Config, keys: list[str]) -> Callable[[bytes], Any] | None:
    """A decoder that builds only the values at `keys`, and passes over the rest of a message."""
    if config.kafka.format == "avro":
        return None
    names = {f"field_{number}": key for number, key in enumerate(keys)}
    module = msgspec.json if config.kafka.format == "json" else msgspec.msgpack
    try:
        fields = [(name, Any, None) for name in names]
        struct = msgspec.defstruct("Record", fields, rename=names, gc=False)
    except ValueError:  # A struct's field cannot have a quote or a backslash in its name.
        return None
    decode: Callable[[bytes], Any] = module.Decoder(struct).decode
    return decode
