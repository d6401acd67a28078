"""Turns the record batches that a broker sends into their committed messages, a run at a time.

The batches stay compressed until their messages are needed. Their size says little about that of
the messages, so a batch that is too large is cut into smaller ones while it is being decompressed.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from struct import Struct
from typing import Final

import numpy as np
from aiokafka.errors import CorruptRecordException

from stream_knn.arrays import Array
from stream_knn.jit.compile import kernel
from stream_knn.kafka.aiokafka_internals import Aborted, committed_batches, parse_batch
from stream_knn.kafka.messages import KafkaRecord
from stream_knn.kafka.source.decompression import decompress

_BATCH_START: Final = Struct(">qi")  # A batch begins with its first offset and its length.
# The whole header: those two, (leader epoch, version, checksum), attributes, (offsets, times,
# producer) and the count. The groups in parentheses are copied as bytes when a batch is cut.
_BATCH_HEADER: Final = Struct(">qi9sh34si")
_CODEC_BITS: Final = 0x07
_VERSION_AT: Final = 16
_CURRENT_VERSION: Final = 2  # The formats from before Kafka 0.11 have other headers.
_LAST_OFFSET_DELTA: Final = Struct(">23xi")
_VARINT_BITS: Final = 35  # A message's length takes at most five bytes of seven bits.

Run = tuple[list[KafkaRecord], int]  # consecutive messages, and their decompressed bytes


class RecordBatches:
    """One partition's part of a response to a fetch from offset `start`."""

    def __init__(self, data: bytes, start: int, aborted: Aborted) -> None:
        self._data, self._start, self._aborted = data, start, aborted
        self.size = len(data)
        self.position = max(start, _offset_after(data))
        """The offset to fetch next."""

    def runs(self, max_count: int, max_bytes: int) -> Iterator[Run]:
        """The messages from `start` on. A run passes `max_bytes` by at most one message."""
        for records, size in self._all_runs(max_count, max_bytes):
            # A broker sends the whole batch that holds the offset which was asked for.
            if records and records[0].offset < self._start:
                del records[: bisect_left(records, self._start, key=attrgetter("offset"))]
            if records:
                yield records, size

    def _all_runs(self, max_count: int, max_bytes: int) -> Iterator[Run]:
        data = self._data
        for batch, begin, end in committed_batches(data, _find_batches(data), self._aborted):
            if data[begin + _VERSION_AT] < _CURRENT_VERSION:
                for each in batch:
                    yield [each], len(each.key or b"") + len(each.value or b"")
                continue
            _, _, _, attributes, _, count = _BATCH_HEADER.unpack_from(data, begin)
            if attributes & _CODEC_BITS or end - begin > max_bytes or count > max_count:
                yield from _cut(memoryview(data)[begin:end], max_count, max_bytes)
                continue
            try:
                records = [*batch]
            except UnicodeDecodeError:
                records = parse_batch(data[begin:end])
            yield records, end - begin


def _find_batches(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each batch's first offset, and where it begins and ends in `data`."""
    end = 0
    while end + _BATCH_START.size <= len(data):
        base, length = _BATCH_START.unpack_from(data, end)
        if length <= 0:
            raise CorruptRecordException(f"a batch gives its length as {length}")
        begin, end = end, end + _BATCH_START.size + length
        if end <= len(data):  # A last batch that was cut short comes again with the next fetch.
            yield base, begin, end


def _offset_after(data: bytes) -> int:
    """Go by the last header, since compaction may have taken the last messages of a batch."""
    for offset, begin, _ in deque(_find_batches(data), maxlen=1):
        if data[begin + _VERSION_AT] >= _CURRENT_VERSION:
            offset += _LAST_OFFSET_DELTA.unpack_from(data, begin)[0]
        return offset + 1
    return 0


def _cut(batch: memoryview, max_count: int, max_bytes: int) -> Iterator[Run]:
    """Decompress a batch, and parse each stretch of whole messages under a copy of its header."""
    base, _, checks, attributes, origins, remaining = _BATCH_HEADER.unpack_from(batch)
    codec, payload = attributes & _CODEC_BITS, batch[_BATCH_HEADER.size :]

    def parse(messages: memoryview, count: int) -> Run:
        length = _BATCH_HEADER.size - _BATCH_START.size + len(messages)
        header = _BATCH_HEADER.pack(base, length, checks, attributes - codec, origins, count)
        return parse_batch(header + messages), len(messages)

    blocks = decompress(codec, payload)
    if isinstance(blocks, memoryview):
        if 0 < remaining <= max_count and len(blocks) <= max_bytes:
            yield parse(blocks, remaining)
            return
        blocks = iter([blocks])
    plain = memoryview(b"")
    for block in blocks:
        plain = memoryview(b"".join([plain, block]) if plain else block).toreadonly()
        while plain:
            count, size = whole_messages(np.frombuffer(plain, np.uint8), max_count, max_bytes)
            if not count:
                break
            yield parse(plain[:size], count)
            plain, remaining = plain[size:], remaining - count
    if remaining or plain:
        raise CorruptRecordException(f"the batch at offset {base} does not match its header")


@kernel
def whole_messages(plain: Array, max_count: int, max_bytes: int) -> tuple[int, int]:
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
