"""Finds places in the window by time: what was known when, and what has grown too old.

Samples lie in order of arrival, and their own times mostly rise with it, but not always: one may be
stamped far ahead, and a backfill begins again from long ago. Neither may hide or evict the others.

The functions here take and return rows of the window, not sequence numbers.
"""

import numpy as np

from stream_knn.engine.clock import CLOCK_MEMORY
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.structs import Structs
from stream_knn.window import ALIVE, SampleHeader


@spliced
def known_by(headers: Structs[SampleHeader], lo: int, hi: int, time: float) -> int:
    """The end of the window as it stood at `time`; a label known at that very time is in.

    The search gallops back from the newest sample, so that within a backfill it stays there.
    """
    stride = 1
    while hi - stride >= lo and headers[hi - stride].known_at > time:
        hi, stride = hi - stride, 2 * stride
    lo = max(lo, hi - stride + 1)
    while lo < hi:
        middle = (lo + hi) >> 1
        if headers[middle].known_at > time:
            hi = middle
        else:
            lo = middle + 1
    return lo


@helper
def is_older(headers: Structs[SampleHeader], row: int, hi: int, cutoff: float) -> bool:
    """Whether a sample was learned before `cutoff`. One with no time at all never was.

    It was learned no earlier than the labels' clock read when it came. Its own time is doubted if
    three in four of the next samples are older.
    """
    known = headers[row].known_at
    if known == -np.inf or not headers[row].label_clock < cutoff:
        return False
    older = 0
    for later in range(
        row + 1, row + 1 + CLOCK_MEMORY * (known >= cutoff and row + CLOCK_MEMORY < hi)
    ):
        older += max(headers[later].known_at, headers[later].label_clock) < cutoff
    return known < cutoff or 4 * older >= 3 * CLOCK_MEMORY


@inline
def _is_fresh(headers: Structs[SampleHeader], row: int, hi: int, cutoff: float) -> bool:
    return headers[row].died_at == ALIVE and not is_older(headers, row, hi, cutoff)


@spliced
def first_since(headers: Structs[SampleHeader], lo: int, hi: int, cutoff: float) -> int:
    """The start of the window less the samples that were learned before `cutoff`."""
    if lo == hi or not is_older(headers, lo, hi, cutoff):
        return lo
    first, last = lo, hi
    while first < last:
        middle = (first + last) >> 1
        if is_older(headers, middle, hi, cutoff):
            first = middle + 1
        else:
            last = middle
    # Near the boundary, samples may be out of order or dead.
    while first < hi and not _is_fresh(headers, first, hi, cutoff):
        first += 1
    row = first - 1
    while row >= max(lo, first - CLOCK_MEMORY):
        first = row if _is_fresh(headers, row, hi, cutoff) else first
        row -= 1
    return first
