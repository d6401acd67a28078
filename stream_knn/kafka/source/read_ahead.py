"""Bounds what a buffer holds ahead of the engine, in decompressed bytes. It does no I/O.

Each buffer has an equal share of `READ_AHEAD_BYTES`. A chunk of messages counts against the share
from when it is unpacked until the buffer's cursor has passed it. A buffer that is below its share
may unpack one more chunk, so each can show the merge a message, however large that is.
"""

from collections import deque
from collections.abc import Iterator
from typing import Final

from stream_knn.kafka.messages import KafkaRecord
from stream_knn.kafka.source.record_batches import RecordBatches, Run

# With the steps in flight, this leaves most of a 600 MB worker to the interpreter and the model.
READ_AHEAD_BYTES: Final = 128 << 20
# Enough for the whole lookahead in messages of 4 KB. A larger share would only go unused.
_MAX_SHARE_BYTES: Final = 32 << 20
# Enough to hide the cost of each call to the decoder, and few enough to stay in cache.
CHUNK_MESSAGES: Final = 4096
# A share is freed a chunk at a time, so small chunks keep most of it filled with lookahead.
_CHUNKS_IN_SHARE: Final = 8
# Python's objects for a message, its key, value and id, and the columns that every row has.
_ROW_BYTES: Final = 400
_FEATURE_BYTES: Final = 8  # Every row has a float64 for each feature, even a tombstone's.


class ReadAhead:
    def __init__(self, width: int) -> None:
        self.share = _MAX_SHARE_BYTES
        self.responses: deque[RecordBatches] = deque()
        """Those that are not yet unpacked to their end."""
        self.unpacked_to = 0
        """The offset after the last message that was unpacked."""
        self.held = 0
        """The bytes of the chunks that the cursor has not passed."""
        self._overhead = _ROW_BYTES + width * _FEATURE_BYTES
        self._chunks: deque[tuple[int, int]] = deque()  # the end offset and bytes of each
        self._runs: Iterator[Run] | None = None  # the rest of the first response

    @property
    def is_full(self) -> bool:
        return self.held >= self.share

    @property
    def first_chunk_end(self) -> int:
        """The offset that the cursor must reach to free any of the share."""
        return self._chunks[0][0]

    def share_among(self, buffers: int) -> None:
        self.share = min(_MAX_SHARE_BYTES, READ_AHEAD_BYTES // buffers)

    def has_fetched_enough(self, responses: int) -> bool:
        packed = sum(each.size for each in self.responses)
        return len(self.responses) >= responses or packed >= self.share

    def next_chunk(self) -> list[KafkaRecord]:
        """The next messages. There are none if only transaction markers were left."""
        max_bytes = max(1, self.share // _CHUNKS_IN_SHARE)
        max_count = min(CHUNK_MESSAGES, max(1, max_bytes // self._overhead))
        records: list[KafkaRecord] = []
        size = 0
        while self.responses and len(records) < max_count and size < max_bytes:
            self._runs = self._runs or self.responses[0].runs(max_count, max_bytes)
            if run := next(self._runs, None):
                records += run[0]
                size += run[1]
            else:
                self.responses.popleft()
                self._runs = None
        if records:
            size += len(records) * self._overhead
            self.unpacked_to = records[-1].offset + 1
            self._chunks.append((self.unpacked_to, size))
            self.held += size
        return records

    def release(self, offset: int) -> None:
        while self._chunks and self.first_chunk_end <= offset:
            self.held -= self._chunks.popleft()[1]
