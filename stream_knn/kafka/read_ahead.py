"""Bounds what a feed holds ahead of the engine, in decompressed bytes. It does no I/O.

Each feed has an equal share of `READ_AHEAD_BYTES`. A chunk of messages counts against the share
from when it is unpacked until the feed's cursor has passed it, whether its messages became rows or
failures. A feed that is below its share may unpack one more chunk, so every feed can show the merge
a message, however large that is.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from stream_knn.kafka.unpacking import Listed, Packed, Record, Run

# With the steps in flight, this leaves most of a 600 MB worker to the interpreter and the model.
READ_AHEAD_BYTES: Final = 128 << 20
# Enough for the whole lookahead in messages of 4 KB. A larger share would only go unused.
MAX_SHARE_BYTES: Final = 32 << 20
# Messages decoded at a time: enough to hide the cost of each call, few enough to stay in cache.
CHUNK: Final = 4096
# A share is freed a chunk at a time, so small chunks keep most of it filled with lookahead.
_CHUNKS_IN_SHARE: Final = 8
# Python's objects for a message, its key, value and id, and the columns that every row has.
MESSAGE_OVERHEAD_BYTES: Final = 400


def share_of(feeds: int) -> int:
    return min(MAX_SHARE_BYTES, READ_AHEAD_BYTES // max(1, feeds))


class _Chunk(NamedTuple):
    end: int
    """The offset after its last message."""
    size: int


@dataclass(slots=True)
class ReadAhead:
    share: int = MAX_SHARE_BYTES
    overhead: int = MESSAGE_OVERHEAD_BYTES
    """What a decoded message takes besides its own bytes."""
    responses: deque[Packed | Listed] = field(default_factory=deque)
    """Those that are not yet unpacked to their end."""
    unpacked_to: int = 0
    """The offset after the last message that was unpacked."""
    held: int = 0
    """The bytes of the chunks that the cursor has not passed."""
    _chunks: deque[_Chunk] = field(default_factory=deque)
    _runs: Iterator[Run] | None = None
    """The rest of the first response."""

    @property
    def is_full(self) -> bool:
        return self.held >= self.share

    @property
    def packed_bytes(self) -> int:
        return sum(response.size for response in self.responses)

    @property
    def first_chunk_end(self) -> int:
        """The offset that the cursor must reach to free any of the share."""
        return self._chunks[0].end

    def next_chunk(self) -> list[Record]:
        """The next messages. There are none if only transaction markers were left."""
        max_bytes = max(1, self.share // _CHUNKS_IN_SHARE)
        max_count = min(CHUNK, max(1, max_bytes // self.overhead))
        records: list[Record] = []
        size = 0
        while self.responses and len(records) < max_count and size < max_bytes:
            self._runs = self._runs or self.responses[0].runs(max_count, max_bytes)
            for run, run_size in self._runs:
                records += run
                size += run_size
                if len(records) >= max_count or size >= max_bytes:
                    break
            else:
                self.responses.popleft()
                self._runs = None
        if records:
            self.unpacked_to = records[-1].offset + 1
            self._chunks.append(_Chunk(self.unpacked_to, size + len(records) * self.overhead))
            self.held += self._chunks[-1].size
        return records

    def release(self, cursor: int) -> None:
        while self._chunks and self._chunks[0].end <= cursor:
            self.held -= self._chunks.popleft().size
