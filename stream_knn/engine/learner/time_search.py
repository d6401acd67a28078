"""Finds places in the window by time: what was known when, and what has grown too old.

Samples lie in order of arrival, and their own times mostly rise with it, but not always: one may be
stamped far ahead, and a backfill begins again from long ago. Neither may hide or evict the others.
"""

import numpy as np

from stream_knn.engine.clock import RECENT
from stream_knn.jit.compile import helper, inline
from stream_knn.window import ALIVE, CLOCK_AT, DIED, KNOWN_AT, WindowColumns


@helper
def known_by(rows: WindowColumns, lo: int, hi: int, time: float) -> int:
    """The end of the window as it stood at `time`; a label known at that very time is in.

    The search gallops back from the newest sample, so that within a backfill it stays there.
    """
    stride = 1
    while hi - stride >= lo and rows.times[hi - stride - rows.base, KNOWN_AT] > time:
        hi, stride = hi - stride, 2 * stride
    lo = max(lo, hi - stride + 1)
    while lo < hi:
        middle = (lo + hi) >> 1
        if rows.times[middle - rows.base, KNOWN_AT] > time:
            hi = middle
        else:
            lo = middle + 1
    return lo


@helper
def is_older(rows: WindowColumns, seq: int, hi: int, cutoff: float) -> bool:
    """Whether a sample was learned before `cutoff`. One with no time at all never was.

    It was learned no earlier than the labels' clock read when it came. Its own time is doubted if
    three in four of the next samples are older.
    """
    row = seq - rows.base
    known = rows.times[row, KNOWN_AT]
    if known == -np.inf or not rows.times[row, CLOCK_AT] < cutoff:
        return False
    older = 0
    for later in range(row + 1, row + 1 + RECENT * (known >= cutoff and seq + RECENT < hi)):
        older += max(rows.times[later, KNOWN_AT], rows.times[later, CLOCK_AT]) < cutoff
    is_before: bool = known < cutoff
    return is_before or 4 * older >= 3 * RECENT


@inline
def _is_fresh(rows: WindowColumns, seq: int, hi: int, cutoff: float) -> bool:
    is_alive: bool = rows.stamps[seq - rows.base, DIED] == ALIVE
    return is_alive and not is_older(rows, seq, hi, cutoff)


@helper
def first_since(rows: WindowColumns, lo: int, hi: int, cutoff: float) -> int:
    """The start of the window less the samples that were learned before `cutoff`."""
    if lo == hi or not is_older(rows, lo, hi, cutoff):
        return lo
    first, last = lo, hi
    while first < last:
        middle = (first + last) >> 1
        if is_older(rows, middle, hi, cutoff):
            first = middle + 1
        else:
            last = middle
    # Near the boundary, samples may be out of order or dead.
    while first < hi and not _is_fresh(rows, first, hi, cutoff):
        first += 1
    seq = first - 1
    while seq >= max(lo, first - RECENT):
        first = seq if _is_fresh(rows, seq, hi, cutoff) else first
        seq -= 1
    return first
