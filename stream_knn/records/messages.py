"""Turns a run of Kafka messages into a batch, setting aside each one that cannot be used."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np

from stream_knn.batch import FORGET, QUERY, Array, Batch
from stream_knn.config import Config
from stream_knn.records import debezium
from stream_knn.records.batches import name_unnamed
from stream_knn.records.codecs import (
    MAX_MESSAGE_BYTES,
    UNDECODABLE,
    RegistryUnavailable,
    decode_json,
    decode_record,
    decoder,
    encoder,
)
from stream_knn.records.filters import SKIP, Filters
from stream_knn.records.layout import ID, MAX_AHEAD, Layout
from stream_knn.records.paths import lookup
from stream_knn.records.values import Column, Faults

__all__ = ["Decoded", "MessageReader", "RegistryUnavailable", "Rejected", "decoder", "encoder"]

_FORMAT_NAMES: Final = {"json": "JSON", "msgpack": "MessagePack", "avro": "Avro"}
# A NumPy call for each field costs about as much as reading this many messages one by one.
_FEW: Final = 12


class Rejected(NamedTuple):
    position: int
    cause: str
    id: str | None
    is_query: bool


class Decoded(NamedTuple):
    batch: Batch
    """The usable messages, in order."""
    positions: Array
    """int64: the message behind each row of the batch."""
    rejected: list[Rejected]
    skipped: int
    """The messages that matched no filter."""


class MessageReader:
    def __init__(self, config: Config) -> None:
        self._config, self._layout, self._filters = config, Layout(config), Filters(config)
        self._changes = config.kafka.envelope == "debezium"
        self._id_field = self._layout.readings[ID].field
        self._fields = [*self._layout.fields, *self._filters.fields]
        self._fields += [debezium.OPERATION] * self._changes
        # The keys to take from each message: whole dotted paths, and their first steps.
        heads = [field.partition(".")[0] for field in self._fields]
        self._keys = list(dict.fromkeys(self._fields + heads))
        self._absent = (None,) * len(self._keys)
        self._decode = decoder(config)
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
        columns = self._columns(self._rows(values, undecoded))
        assigned = self._filters.assign(columns, len(values), roles)
        if self._changes:
            keyed = self._config.fields.key is not None
            debezium.adjust_roles(assigned, columns[debezium.OPERATION], keyed)
        elif None in values:
            assigned[[value is None for value in values]] = SKIP if roles == {QUERY} else FORGET
        if undecoded:
            assigned[list(undecoded)] = SKIP
        self._take_ids_from_keys(columns, key_of, assigned)
        # A timestamp that is absent, or itself in the future, gives way to the wall clock.
        stamps = np.where((timestamps >= 0) & (timestamps <= now + MAX_AHEAD), timestamps, now)
        convert = self._layout.convert_few if len(values) <= _FEW else self._layout.convert
        batch, faults = convert(columns, assigned, np.minimum(stamps, now), stamps)
        rejected = [
            Rejected(at, cause, batch.ids[at], bool(assigned[at] == QUERY) or roles == {QUERY})
            for at, cause in sorted((faults | undecoded).items())
        ]
        name_unnamed(batch, default_id)
        if faults:
            assigned[list(faults)] = SKIP
        positions = (assigned != SKIP).nonzero()[0]
        if len(positions) < len(values):
            batch = batch.take(positions)
        return Decoded(batch, positions, rejected, len(values) - len(positions) - len(rejected))

    def _rows(self, values: Sequence[bytes | None], faults: Faults) -> list[tuple[Any, ...]]:
        """For each message, its values at `_keys`."""
        rows = []
        decode, astuple = self._decode_struct, msgspec.structs.astuple
        sound: Sequence[Any] = values  # A tombstone raises TypeError.
        with suppress(*UNDECODABLE):
            if decode is not None and max(map(len, sound)) <= MAX_MESSAGE_BYTES:
                return [astuple(decode(value)) for value in sound]
        for position, value in enumerate(values):
            if value is None:
                rows.append(self._absent)
                continue
            if decode is not None and len(value) <= MAX_MESSAGE_BYTES:
                try:
                    rows.append(astuple(decode(value)))
                    continue
                except UNDECODABLE:
                    pass
            try:
                record = decode_record(
                    self._decode, value, _FORMAT_NAMES[self._config.kafka.format]
                )
                record = debezium.unwrap(record) if self._changes else record
                rows.append(tuple(map(record.get, self._keys)))
            except ValueError as error:
                faults[position] = str(error)
                rows.append(self._absent)
        return rows

    def _columns(self, rows: list[tuple[Any, ...]]) -> dict[str, Column]:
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
        self, columns: dict[str, Column], key_of: Callable[[int], bytes | None], roles: Array
    ) -> None:
        """Tombstones, and deletes that show no row, have their id only in the key."""
        forgets = (roles == FORGET).nonzero()[0].tolist()
        if forgets:
            ids = columns[self._id_field] = list(columns.get(self._id_field, [None] * len(roles)))
            for position in forgets:
                if ids[position] is None and (key := key_of(position)) is not None:
                    with suppress(*UNDECODABLE):
                        ids[position] = self._key_id(key)

    def _key_id(self, key: bytes) -> Any:
        if self._config.kafka.format == "avro" and key.startswith(b"\0"):
            return debezium.key_id(self._decode(key), self._id_field)
        return debezium.key_id(decode_json(key), self._id_field) if self._changes else key.decode()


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
