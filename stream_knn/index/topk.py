"""Keeps the k nearest in a sorted list, with SIMD and no branches."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline
from stream_knn.jit.simd import (
    Vec,
    bits,
    count_bits,
    load,
    lowest,
    repeat,
    shift_in,
    store,
    unless_cleared,
    where,
)

LIST_LANES: Final = 8  # lists are handled this many entries at a time
# Picking out the best is not worth it for a few spare lanes, or for more than a few halvings.
_SPARE_LANES: Final = 4
_BISECTIONS: Final = 6


@inline
def most_promising(bounds: Vec, lanes: np.uint64, k: int) -> np.uint64:
    """At least k of these lanes, with the lowest bounds. Measuring them may rule out the rest."""
    if count_bits(lanes) <= k + _SPARE_LANES:
        return lanes
    low, high = np.float32(0), -lowest(unless_cleared(lanes, bounds * -1, 0))
    for _ in range(_BISECTIONS):
        middle = (low + high) / np.float32(2)
        nearer = lanes & bits(bounds <= middle)
        enough = count_bits(nearer) >= k
        lanes = nearer if enough else lanes
        low, high = (low, middle) if enough else (middle, high)
    return lanes


@inline
def insert_neighbor(seqs: Array, distances: Array, seq: int, length: float) -> None:
    """Put a neighbor in its place in a list, pushing out the last."""
    seqs_before, lengths_before = repeat(seq, LIST_LANES), repeat(-1.0, LIST_LANES)
    for at in range(0, len(seqs), LIST_LANES):
        old_seqs, lengths = load(seqs, at, LIST_LANES), load(distances, at, LIST_LANES)
        left_seqs, left_lengths = shift_in(seqs_before, old_seqs), shift_in(lengths_before, lengths)
        yields = (lengths > length) | ((lengths == length) & (old_seqs < seq))
        pushed = (left_lengths > length) | ((left_lengths == length) & (left_seqs < seq))
        store(seqs, at, where(yields, where(pushed, left_seqs, seq), old_seqs))
        store(distances, at, where(yields, where(pushed, left_lengths, length), lengths))
        seqs_before, lengths_before = old_seqs, lengths
