"""Decompresses a record batch a block at a time, since a megabyte of zstd can hold gigabytes."""

from collections.abc import Iterator
from functools import partial
from struct import Struct
from typing import Final

import cramjam
import numpy as np
from aiokafka.errors import CorruptRecordException, UnsupportedCodecError

# Producers stop filling a batch at about a megabyte by default, so most batches are one block.
PLAIN_BLOCK_BYTES: Final = 1 << 20

# Codecs by their numbers in a batch's attributes.
_UNCOMPRESSED: Final = 0
_SNAPPY: Final = 2
_STREAMED: Final = {1: "gzip", 3: "lz4", 4: "zstd"}

_SNAPPY_MAX_RATIO: Final = 22  # Its longest copy takes three bytes, and gives 64.
# Java's snappy writes a header, and then blocks that each follow their length.
_XERIAL_MAGIC: Final = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES: Final = 16
_XERIAL_LENGTH: Final = Struct(">I")


def decompress(codec: int, payload: memoryview) -> memoryview | Iterator[bytes | memoryview]:
    """A batch's plain bytes if they fit one block. Else its blocks, which may cut a message."""
    if codec == _UNCOMPRESSED:
        return payload
    if codec == _SNAPPY:
        is_small = len(payload) * _SNAPPY_MAX_RATIO <= PLAIN_BLOCK_BYTES
        blocks = _snappy_blocks(payload)
        return memoryview(b"".join(blocks)) if is_small else blocks
    if (name := _STREAMED.get(codec)) is None:
        raise UnsupportedCodecError(f"a batch is compressed with the unknown codec {codec}")
    block = np.empty(PLAIN_BLOCK_BYTES, np.uint8)
    try:
        return block.data[: getattr(cramjam, name).decompress_into(payload, block)]
    except cramjam.DecompressionError:  # If it is damaged and not large, its blocks will say so.
        return _streamed_blocks(name, payload)


def _streamed_blocks(name: str, payload: memoryview) -> Iterator[bytes]:
    """Arrow, unlike cramjam, can pause in the middle of a frame."""
    import pyarrow as pa  # It is large, and most workers never meet such a batch.

    try:
        with pa.CompressedInputStream(pa.BufferReader(payload), name) as stream:
            yield from iter(partial(stream.read, PLAIN_BLOCK_BYTES), b"")
    except OSError as error:
        raise CorruptRecordException(f"a batch is not valid {name}: {error}") from None


def _snappy_blocks(payload: memoryview) -> Iterator[memoryview]:
    """Unframed snappy comes whole, which its low ratio makes bearable."""
    if bytes(payload[: len(_XERIAL_MAGIC)]) != _XERIAL_MAGIC:
        yield memoryview(cramjam.snappy.decompress_raw(payload))
        return
    end = _XERIAL_HEADER_BYTES
    while end < len(payload):
        begin = end + _XERIAL_LENGTH.size
        end = begin + _XERIAL_LENGTH.unpack_from(payload, end)[0]
        yield memoryview(cramjam.snappy.decompress_raw(payload[begin:end]))
