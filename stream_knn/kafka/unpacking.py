"""Turns what a broker sends for one partition into its committed messages, a run at a time.

A response stays as it came, compressed, until its messages are needed. Its size says little about
theirs, so a batch that is too large is cut into smaller ones while it is being decompressed.

aiokafka's consumer wraps each message in a second, Python object, which costs more than decoding
it. Here the objects of its compiled parser are kept as they are.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import attrgetter
from struct import Struct
from typing import Any, Final, Protocol

import numpy as np
from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

from stream_knn.arrays import Array
from stream_knn.jit.compile import kernel
from stream_knn.kafka.decompression import decompress_blocks, decompress_whole

Headers = Sequence[tuple[str, bytes | None]]

# What precedes a batch: its first offset, and its length.
_FRAME: Final = Struct(">qi")
# A batch's header, with the fields that cutting it leaves alone kept as bytes: the first offset,
# length, (leader epoch, version, checksum), attributes, (offsets, times, producer) and count.
_HEADER: Final = Struct(">qi9sh34si")
_CODEC_BITS: Final = 0x07
_VERSION_AT: Final = 16
_CURRENT_VERSION: Final = 2  # The formats from before Kafka 0.11 have other headers.
_LAST_OFFSET_DELTA: Final = Struct(">23xi")
_VARINT_BITS: Final = 35  # A message's length takes at most five bytes of seven bits.


class Record(Protocol):
    """A message as it was fetched."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


Run = tuple[list[Record], int]  # consecutive messages, and their decompressed bytes


class Packed:
    """One partition's part of a response to a fetch from offset `start`.

    `aborted` has the producer and first offset of each aborted transaction that `data` touches.
    """

    def __init__(self, data: bytes, start: int, aborted: Sequence[tuple[int, int]]) -> None:
        self._data, self._start, self._aborted = data, start, aborted
        self.size = len(data)
        self.position = max(start, _offset_after(data))
        """The offset to fetch next."""

    def __bool__(self) -> bool:
        return self.position > self._start

    def runs(self, max_count: int, max_bytes: int) -> Iterator[Run]:
        """The messages from `start` on. A run passes `max_bytes` by at most one message."""
        data, start = self._data, self._start
        for batch, base, begin, end in self._committed_batches():
            if data[begin + _VERSION_AT] < _CURRENT_VERSION:
                yield from _from(start, Listed([*batch]).runs(max_count, max_bytes))
            elif (
                batch.compression_type
                or base < start
                or end - begin > max_bytes
                or batch.next_offset - base > max_count
            ):
                yield from _from(start, _cut(memoryview(data)[begin:end], max_count, max_bytes))
            elif records := _parse(batch, data, begin, end):
                yield records, end - begin

    def _committed_batches(self) -> Iterator[tuple[Any, int, int, int]]:
        """aiokafka's view of each, its first offset, and where it begins and ends in the data."""
        to_come = sorted(((first, producer) for producer, first in self._aborted), reverse=True)
        batches, end, aborting = MemoryRecords(self._data), 0, set()
        while batches.has_next():
            batch = batches.next_batch()
            base, length = _FRAME.unpack_from(self._data, end)
            begin, end = end, end + _FRAME.size + length
            if not batch.validate_crc():
                raise CorruptRecordException(f"the batch at offset {base} fails its checksum")
            while to_come and to_come[-1][0] < batch.next_offset:
                aborting.add(to_come.pop()[1])
            if batch.is_control_batch:
                if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                    aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                yield batch, base, begin, end


class Listed:
    """Messages that are objects already, behind the same interface as `Packed`."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records, self._ends = records, np.cumsum([0, *map(_size_of, records)])
        self.size = int(self._ends[-1])

    def __bool__(self) -> bool:
        return bool(self._records)

    def runs(self, max_count: int, max_bytes: int) -> Iterator[Run]:
        ends, end = self._ends, 0
        while end < len(self._records):
            begin = end
            filled = int(ends.searchsorted(ends[begin] + max_bytes))
            end = min(filled, begin + max_count, len(self._records))
            yield list(self._records[begin:end]), int(ends[end] - ends[begin])


def _from(start: int, runs: Iterator[Run]) -> Iterator[Run]:
    """A broker sends the whole batch that holds the offset which was asked for."""
    for records, size in runs:
        if records[0].offset < start:
            del records[: bisect_left(records, start, key=attrgetter("offset"))]
        if records:
            yield records, size


def _size_of(record: Record) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


def _offset_after(data: bytes) -> int:
    """By the headers, since compaction may have taken the last messages of a batch."""
    last, end = None, 0
    while end + _FRAME.size <= len(data):
        begin, length = end, _FRAME.unpack_from(data, end)[1]
        if length <= 0:
            raise CorruptRecordException(f"a batch gives its length as {length}")
        end += _FRAME.size + length
        if end <= len(data):  # A last batch that was cut short comes again with the next fetch.
            last = begin
    if last is None:
        return 0
    offset: int = _FRAME.unpack_from(data, last)[0]
    if data[last + _VERSION_AT] >= _CURRENT_VERSION:
        offset += _LAST_OFFSET_DELTA.unpack_from(data, last)[0]
    return offset + 1


def _cut(batch: memoryview, max_count: int, max_bytes: int) -> Iterator[Run]:
    """Decompress a batch, and parse each stretch of whole messages under a copy of its header."""
    base, _, checks, attributes, origins, remaining = _HEADER.unpack_from(batch)
    codec, payload = attributes & _CODEC_BITS, batch[_HEADER.size :]

    def parse(messages: memoryview, count: int) -> Run:
        length = _HEADER.size - _FRAME.size + len(messages)
        data = _HEADER.pack(base, length, checks, attributes - codec, origins, count) + messages
        return _parse(MemoryRecords(data).next_batch(), data, 0, len(data)), len(messages)

    whole = decompress_whole(codec, payload)
    if whole is not None and 0 < remaining <= max_count and len(whole) <= max_bytes:
        yield parse(whole, remaining)
        return
    plain = memoryview(b"")
    for block in decompress_blocks(codec, payload) if whole is None else [whole]:
        plain = memoryview(b"".join([plain, block]) if plain else block).toreadonly()
        while plain:
            count, size = _whole_messages(np.frombuffer(plain, np.uint8), max_count, max_bytes)
            if not count:
                break
            yield parse(plain[:size], count)
            plain, remaining = plain[size:], remaining - count
    if remaining or plain:
        raise CorruptRecordException(f"the batch at offset {base} does not match its header")


@kernel
def _whole_messages(plain: Array, max_count: int, max_bytes: int) -> tuple[int, int]:
    """The count and size of the first messages in uint8 [n], each after its length as a varint."""
    count = size = 0
    while count < max_count and size < max_bytes:
        at, zigzag, shift, is_whole = size, 0, 0, False
        while not is_whole and at < len(plain) and shift < _VARINT_BITS:
            zigzag |= (plain[at] & 0x7F) << shift
            at, shift, is_whole = at + 1, shift + 7, plain[at] < 0x80
        end = at + (zigzag >> 1)
        if not is_whole or end > len(plain):
            break
        count, size = count + 1, end
    return count, size


def load_kernel() -> None:
    """Load or compile what cutting a batch needs."""
    _whole_messages(np.frombuffer(b"", np.uint8), 0, 0)


def _parse(batch: Any, data: bytes, begin: int, end: int) -> list[Record]:
    """The messages of `batch`, which is aiokafka's view of `data[begin:end]`."""
    try:
        return [*batch]
    except UnicodeDecodeError:
        return _with_mended_headers(data[begin:end])


def _with_mended_headers(data: bytes) -> list[Record]:
    """Read a batch in which a header's name is not UTF-8, with aiokafka's Python parser."""
    batch = iter(_DefaultRecordBatchPy(data))
    batch._buffer = _Lenient(batch._buffer)
    return list(batch)


class _Lenient(bytearray):
    """Bytes whose slices decode with U+FFFD in place of what is not UTF-8."""

    def __getitem__(self, at: Any) -> Any:
        part = super().__getitem__(at)
        return _Lenient(part) if isinstance(at, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
