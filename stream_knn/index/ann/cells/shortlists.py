"""The candidates that each point keeps while cells are read.

Codes give only a range for each distance, so candidates are ranked by the low end of theirs. Where
samples are closer together than their codes can tell, as near copies are, that ranking is a guess.
Such a list is *blurred*, and a second reading *gathers* every node that could belong in it.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.ann.cells.quantizer import LIST_BLOCK, rounding
from stream_knn.index.topk import LIST_LANES, most_promising
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.simd import bits, greater, lesser, load, repeat, shift_in, store, trailing_zeros

# A candidate is in doubt if an unlisted node could be nearer than this far up its range, which is
# about two standard deviations past the middle. Over one in twenty of the first k blur a list.
_DOUBTFUL: Final = 0.75
_ONE_IN: Final = 20

_EMPTY: Final = 2**63 - 1
_NODE_BITS: Final = 20
_NODE: Final = 2**_NODE_BITS - 1


class Shortlists(NamedTuple):
    entries: Array
    """int64 [points, wanted or more], ascending: the bits of a range's low end, the leading bits of
    its width, then the node. When gathering, nodes alone, in no order."""
    counts: Array
    """int64 [points]: the nodes gathered."""
    bounds: Array
    """float32 [points]: no candidate further than this is of use."""
    wanted: int
    """0 to gather."""

    @classmethod
    def to_rank(cls, within: Array, wanted: int) -> Shortlists:
        entries = np.full((len(within), -(-wanted // LIST_LANES) * LIST_LANES), _EMPTY)
        return cls(entries, np.zeros(len(within), np.int64), within.astype(np.float32), wanted)

    @classmethod
    def to_gather(cls, within: Array, most: int) -> Shortlists:
        entries = np.empty((len(within), most), np.int64)
        return cls(entries, np.zeros(len(within), np.int64), within.astype(np.float32), 0)


@inline
def square_limit(bound: np.float32, step: np.float32, other: np.float32, size: int) -> np.float32:
    """The largest square that codes with these steps could give for a distance within `bound`."""
    error, noise = rounding(step, other, size)
    return (bound + error) * (bound + error) + noise


@inline
def _low_end(entry: int) -> np.float32:
    low: np.float32 = np.int32(entry >> 32).view(np.float32)
    return low


@inline
def _width(entry: int) -> np.float32:
    width: np.float32 = np.int32(entry | _NODE).view(np.float32)
    return width


@helper
def keep(
    lists: Shortlists,
    at: np.uint16,
    squares: Array,
    members: Array,
    steps: Array,
    step: np.float32,
    coarsest: np.float32,
    size: int,
) -> np.float32:
    """Offer a block to a point that was rounded by `step`. Returns its new `square_limit`.

    `steps` are those of the block's members, and none exceeds `coarsest`.
    """
    entries, bound, zero = lists.entries[at], lists.bounds[at], np.float32(0)
    some, limit = load(squares, 0, LIST_BLOCK), square_limit(bound, step, coarsest, size)
    lanes = bits(some <= limit)
    while lanes:
        wave = most_promising(some, lanes, lists.wanted or LIST_BLOCK)
        lanes ^= wave
        while wave:
            lane = trailing_zeros(wave)
            wave &= wave - np.uint64(1)
            error, noise = rounding(step, steps[lane], size)
            low = max(np.sqrt(max(squares[lane] - noise, zero)) - error, zero)
            if lists.wanted:
                width = np.sqrt(max(squares[lane], zero)) + error - low
                entry = np.int64(np.float32(low).view(np.int32)) << 32 | members[lane]
                _insert(entries, entry | np.float32(width).view(np.int32) & ~_NODE)
            else:
                entries[lists.counts[at]] = members[lane]
                lists.counts[at] += low <= bound
        if lists.wanted and entries[lists.wanted - 1] != _EMPTY:
            lists.bounds[at] = bound = min(bound, _low_end(entries[lists.wanted - 1]))
            limit = square_limit(bound, step, coarsest, size)
            lanes &= bits(some <= limit)
    return limit


@inline
def _insert(entries: Array, entry: int) -> None:
    before = repeat(np.int64(0), LIST_LANES)
    for start in range(0, len(entries), LIST_LANES):
        old = load(entries, start, LIST_LANES)
        # With `lesser` outermost this would become a masked store, which some CPUs do slowly.
        store(entries, start, greater(shift_in(before, old), lesser(old, entry)))
        before = old


@kernel
def unpack(entries: Array, k: int, nodes: Array, lengths: Array, blurs: Array) -> None:
    """Write out ranked lists, and in `blurs` how far to gather for each that is blurred, or NaN."""
    for at in range(len(nodes)):
        narrowest, furthest, doubtful = np.float32(np.inf), np.float32(0), 0
        for place in range(nodes.shape[1]):
            entry = entries[at, place]
            nodes[at, place] = NONE if entry == _EMPTY else entry & _NODE
            lengths[at, place] = low = _low_end(entry)
            narrowest, furthest = min(narrowest, _width(entry)), max(furthest, low + _width(entry))
        unlisted = lengths[at, -1] + narrowest / 2
        for place in range(k):
            doubtful += lengths[at, place] + _DOUBTFUL * _width(entries[at, place]) > unlisted
        blurs[at] = furthest if nodes[at, -1] != NONE and doubtful > k // _ONE_IN else np.nan
