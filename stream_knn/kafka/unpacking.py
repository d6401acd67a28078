"""Turns what a broker sends for one partition into its committed messages.

aiokafka's consumer wraps each message in a second, Python object, which costs more than decoding
it. Here the objects of its compiled parser are kept as they are.
"""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from struct import Struct
from typing import Any, Final, Protocol

from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

Headers = Sequence[tuple[str, bytes | None]]

_FRAME: Final = Struct(">8xi")  # what precedes a batch: its first offset, and its length


class Record(Protocol):
    """A message as it was fetched."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


def unpack(data: bytes, start: int, aborted: Sequence[tuple[int, int]]) -> tuple[list[Record], int]:
    """The messages from offset `start` on, and the offset to fetch next.

    `aborted` has the producer and first offset of each aborted transaction that `data` touches.
    """
    records: list[Record] = []
    to_come, aborting = sorted((first, producer) for producer, first in aborted)[::-1], set()
    batches, position, end = MemoryRecords(data), start, 0
    while batches.has_next():  # A last batch that was cut short comes again with the next fetch.
        batch = batches.next_batch()
        begin, end = end, end + _FRAME.size + _FRAME.unpack_from(data, end)[0]
        if not batch.validate_crc():
            raise CorruptRecordException(f"the batch at offset {position} fails its checksum")
        while to_come and to_come[-1][0] < batch.next_offset:
            aborting.add(to_come.pop()[1])
        if batch.is_control_batch:
            if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            try:
                records += [*batch]
            except UnicodeDecodeError:
                records += _with_mended_headers(data[begin:end])
        position = max(position, batch.next_offset)  # Compaction may have taken its last messages.
    if records and records[0].offset < start:
        del records[: bisect_left(records, start, key=attrgetter("offset"))]
    return records, position


def _with_mended_headers(data: bytes) -> list[Record]:
    """Read a batch in which a header's name is not UTF-8, with aiokafka's Python parser."""
    batch = iter(_DefaultRecordBatchPy(data))  # This decompresses it.
    batch._buffer = _Lenient(batch._buffer)
    return list(batch)


class _Lenient(bytearray):
    """Bytes whose slices decode with U+FFFD in place of what is not UTF-8."""

    def __getitem__(self, at: Any) -> Any:
        part = super().__getitem__(at)
        return _Lenient(part) if isinstance(at, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
