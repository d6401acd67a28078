"""The partition of a key, as Kafka's Java client chooses it, for many keys at once."""

import random
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import kernel

# Murmur2's constants, as that client has them.
_SEED: Final = 0x9747B28C
_MIX: Final = 0x5BD1E995
_UINT32: Final = 0xFFFFFFFF


def partitions_of(keys: Sequence[bytes | None], count: int) -> Array:
    """int64 [n]. The messages without a key go together to any one partition."""
    given = [key or b"" for key in keys]
    hashes = np.fromiter(map(len, given), np.int64, len(given))
    _murmur2(np.frombuffer(b"".join(given), np.uint8), hashes)
    hashes %= count
    if None in keys:
        hashes[[key is None for key in keys]] = random.randrange(count)
    return hashes


def partitions_of_texts(keys: Iterable[str], count: int) -> Array:
    return partitions_of(list(map(str.encode, keys)), count)


@kernel
def _murmur2(data: Array, hashes: Array) -> None:
    """data: uint8, the keys end to end. hashes: int64 [n], each key's length, then its hash."""
    at = 0
    for row in range(len(hashes)):
        end = at + hashes[row]
        state = _SEED ^ hashes[row]
        while at < end:
            width = min(4, end - at)
            word = np.int64(0)
            for byte in range(width):
                word |= np.int64(data[at + byte]) << 8 * byte
            at += width
            if width == 4:
                word = word * _MIX & _UINT32
                state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _UINT32
            else:
                state = (state ^ word) * _MIX & _UINT32
        state = (state ^ state >> 13) * _MIX & _UINT32
        hashes[row] = (state ^ state >> 15) & (_UINT32 >> 1)
