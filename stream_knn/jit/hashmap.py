"""A hash map from 64-bit keys to integers, with linear probing, for use inside kernels.

Keys are already well mixed, and odd, so that 0 marks an empty bucket. The number of buckets is a
power of two, and callers keep them at most `MAX_LOAD` full.
"""

from collections.abc import Iterator
from typing import Final, cast

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_knn.arrays import Array
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.simd import prefetch
from stream_knn.structs import Struct, Structs

ABSENT: Final = -1
MAX_LOAD: Final = 0.6
_GOLDEN_RATIO: Final = np.uint64(0x9E3779B97F4A7C15)


class Bucket(Struct):
    key: int
    value: int


HashMap = Structs[Bucket]


def hash_ids(ids: Array) -> Iterator[int]:
    """A uint64 for each id; `| 1` makes it a key. Ids are told apart by these alone."""
    return map(xxh3_64_intdigest, map(str.encode, ids.tolist()))


def new_map(entries: int) -> HashMap:
    return cast(HashMap, np.zeros(1 << int(entries / MAX_LOAD + 8).bit_length(), Bucket.dtype))


@inline
def mix_bits(bits: int) -> int:
    """A key from an integer that is not yet well mixed."""
    product = np.uint64(bits) * _GOLDEN_RATIO
    product = (product ^ (product >> np.uint64(32))) * _GOLDEN_RATIO
    return int(np.int64(product ^ (product >> np.uint64(29)))) | 1


@inline
def first_bucket(table: HashMap, key: int) -> int:
    return (key >> 1) & (len(table) - 1)


@inline
def expect(table: HashMap, key: int) -> None:
    """Start loading the bucket of a key that will be needed soon."""
    prefetch(table, first_bucket(table, key))


@inline
def _find(table: HashMap, key: int) -> int:
    at = first_bucket(table, key)
    while table[at].key != key and table[at].key != 0:
        at = (at + 1) & (len(table) - 1)
    return at


@inline
def lookup(table: HashMap, key: int) -> int:
    bucket = table[_find(table, key)]
    return bucket.value if bucket.key == key else ABSENT


@inline
def put(table: HashMap, key: int, value: int) -> None:
    bucket = table[_find(table, key)]
    bucket.key, bucket.value = key, value


@helper
def remove(table: HashMap, key: int) -> None:
    """Delete a key, moving later entries back so that no tombstone is needed."""
    mask = len(table) - 1
    hole = _find(table, key)
    at = (hole + 1) & mask
    while table[at].key != 0:
        if (at - first_bucket(table, table[at].key)) & mask >= (at - hole) & mask:
            table[hole] = table[at]
            hole = at
        at = (at + 1) & mask
    table[hole].key = 0


@kernel
def put_all(table: HashMap, entries: HashMap) -> None:
    """Copy the entries of another map, or of any array of buckets."""
    for entry in entries:
        if entry.key != 0:
            put(table, entry.key, entry.value)
