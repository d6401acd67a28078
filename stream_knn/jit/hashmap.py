"""A hash table from 64-bit keys to integers, for use inside kernels.

A table is int64 [slots, 2] of key and value, with a power of two of slots. Keys are already
well mixed, and odd, so that 0 marks an empty slot. Callers keep it at most `LOAD` full.
"""

from collections.abc import Iterator, Sized
from typing import Final

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_knn.arrays import Array
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.simd import prefetch

ABSENT: Final = -1
LOAD: Final = 0.6
_GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)


def hash_ids(ids: Array) -> Iterator[int]:
    """A uint64 for each id; `| 1` makes it a key. Ids are told apart by these alone."""
    return map(xxh3_64_intdigest, map(str.encode, ids.tolist()))


def new_table(entries: int) -> Array:
    return np.zeros((1 << int(entries / LOAD + 8).bit_length(), 2), np.int64)


@inline
def mix(bits: int) -> int:
    """A key from an integer that is not yet well mixed."""
    product = np.uint64(bits) * _GOLDEN
    product = (product ^ (product >> np.uint64(32))) * _GOLDEN
    return int(np.int64(product ^ (product >> np.uint64(29)))) | 1


@inline
def home(table: Sized, key: int) -> int:
    return (key >> 1) & (len(table) - 1)


@inline
def expect(table: Array, key: int) -> None:
    """Start loading the slot of a key that will be needed soon."""
    prefetch(table[np.uint64(home(table, key))], 0)


@inline
def _slot(table: Array, key: int) -> int:
    slot = home(table, key)
    while table[slot, 0] != key and table[slot, 0] != 0:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@inline
def lookup(table: Array, key: int) -> int:
    slot = _slot(table, key)
    value: int = table[slot, 1]
    return value if table[slot, 0] == key else ABSENT


@inline
def store(table: Array, key: int, value: int) -> None:
    slot = _slot(table, key)
    table[slot, 0], table[slot, 1] = key, value


@helper
def remove(table: Array, key: int) -> None:
    """Delete a key, moving later entries back so that no tombstone is needed."""
    mask = len(table) - 1
    hole = _slot(table, key)
    slot = (hole + 1) & mask
    while table[slot, 0] != 0:
        if (slot - home(table, table[slot, 0])) & mask >= (slot - hole) & mask:
            table[hole, 0], table[hole, 1] = table[slot, 0], table[slot, 1]
            hole = slot
        slot = (slot + 1) & mask
    table[hole, 0] = 0


@kernel
def store_all(table: Array, entries: Array) -> None:
    """Store each (key, value) of int64 [n, 2] whose key is not 0."""
    for at in range(len(entries)):
        if entries[at, 0] != 0:
            store(table, entries[at, 0], entries[at, 1])
