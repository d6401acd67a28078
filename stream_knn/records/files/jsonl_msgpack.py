"""Files that are a run of messages: JSON Lines and MessagePack."""

import io
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Final

import msgpack

from stream_knn.arrays import Array
from stream_knn.errors import UserError
from stream_knn.records.coercion import Column, Faults
from stream_knn.records.files.source import CHUNK_BYTES, Chunk, file_errors, format_of, open_bytes
from stream_knn.records.paths import leaves, lookup
from stream_knn.records.serde import connect, debezium
from stream_knn.records.serde.codecs import MAX_MESSAGE_BYTES, as_record, decode_json, decode_record

_Map = dict[str, Any]
_Entry = tuple[_Map | ValueError | None, int]
"""A record, None for a tombstone, or what is wrong with it, and its length in the file."""

# The records whose fields make up `names`.
_NAMING_RECORDS: Final = 2000
# As dicts, small records take far more room than in the file.
CHUNK_RECORDS: Final = 1 << 14
_KEYLESS: Final = (
    "the record is a tombstone, and a file has no key to say whose; "
    "write a row with the id that matches when.forget"
)


class MessageFile:
    def __init__(self, path: Path, expected: Collection[str], changes: bool) -> None:
        """With `changes`, those records that are Debezium events are unwrapped."""
        self._path, self._changes = path, changes
        self._unwraps = not connect.is_named_in(expected)

    @cached_property
    def names(self) -> list[str]:
        records, faults = next(self._parts(), ([], Faults()))
        if len(faults) == len(records):
            raise UserError(f"{self._path}: {faults.get(0, 'the file is empty')}")
        found = (name for record in islice(records, _NAMING_RECORDS) for name in leaves(record))
        return list(dict.fromkeys(found))

    def present(self, fields: Collection[str]) -> set[str]:
        """A field may first appear anywhere, so this reads on until it has seen them all."""
        unseen = set(fields).difference(self.names)
        for records, _ in self._parts() if unseen else ():
            unseen -= set().union(*records)
            for path in [field for field in unseen if "." in field]:
                if any(lookup(record, path, self) is not self for record in records):
                    unseen.remove(path)
            if not unseen:
                break
        return set(fields) - unseen

    def chunks(self, fields: Collection[str], numbers: Collection[str] = ()) -> Iterator[Chunk]:
        for records, faults in self._parts():
            columns = {field: _column(records, field) for field in fields}
            yield Chunk(columns, len(records), faults, partial(_pick, records))

    def _parts(self) -> Iterator[tuple[list[_Map], Faults]]:
        records: list[_Map] = []
        faults, size = Faults(), 0
        entries = _json_lines if format_of(self._path) == "json" else _packed
        with file_errors(self._path):
            for entry, length in entries(self._path):
                if isinstance(entry, dict) and (self._changes or "payload" in entry):
                    entry = _attempt(self._unwrap, entry)
                if entry is None:
                    # Among change events, the delete just above it has said the same.
                    entry = {debezium.OPERATION: None} if self._changes else ValueError(_KEYLESS)
                if isinstance(entry, ValueError):
                    faults[len(records)], entry = str(entry), {}
                records.append(entry)
                size += length
                if size >= CHUNK_BYTES or len(records) == CHUNK_RECORDS:
                    yield records, faults
                    records, faults, size = [], {}, 0
        if records:
            yield records, faults

    def _unwrap(self, record: _Map) -> _Map | None:
        if self._changes and debezium.is_event(record):
            return debezium.unwrap(record)
        return as_record(connect.unwrap(record)) if self._unwraps else record


def _column(records: list[_Map], field: str) -> Column:
    if "." in field:
        return [lookup(record, field) for record in records]
    return [record.get(field) for record in records]


def _pick(records: list[_Map], positions: Array) -> list[_Map]:
    return [records[at] for at in positions.tolist()]


def _attempt(read: Any, *arguments: Any) -> _Map | ValueError | None:
    try:
        record: _Map | None = read(*arguments)
    except ValueError as error:
        return error
    return record


def _json_lines(path: Path) -> Iterator[_Entry]:
    with io.TextIOWrapper(open_bytes(path), "utf-8-sig") as text:
        lines = iter(partial(text.readline, MAX_MESSAGE_BYTES + 1), "")
        for number, line in enumerate(lines):
            if number == 0 and line.lstrip().startswith("["):
                raise UserError(f"{path}: holds one JSON array; write one record a line instead")
            if len(line) > MAX_MESSAGE_BYTES:
                while not line.endswith("\n"):
                    line = next(lines, "\n")
                yield ValueError(f"the line is longer than {MAX_MESSAGE_BYTES:,} characters"), 0
            elif not line.isspace():
                yield _attempt(decode_record, decode_json, line, "JSON"), len(line)


def _packed(path: Path) -> Iterator[_Entry]:
    with open_bytes(path) as stream:
        # Timestamps are read as datetimes, as they are in messages.
        unpacker = msgpack.Unpacker(stream, timestamp=3, max_buffer_size=MAX_MESSAGE_BYTES)
        end = 0
        try:
            for entry in unpacker:
                start, end = end, unpacker.tell()
                yield _attempt(as_record, entry), end - start
        except (ValueError, OverflowError, msgpack.UnpackException) as error:
            # MessagePack has no separators, so there is no next record to go on from.
            raise UserError(
                f"{path}: the record at byte {end:,} is damaged or too large ({error!r})"
            ) from None
        if stream.tell() > end:
            yield ValueError("the file ends in the middle of this record"), 0
