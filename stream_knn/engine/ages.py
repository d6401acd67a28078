"""Finds places in the window by time: what was known when, and what has grown too old.

Samples lie in order of arrival, and their own times mostly rise with it, but not always: one may be
stamped far ahead, and a backfill begins again from long ago. Neither may hide or evict the others.
"""

import numpy as np

from stream_knn.engine.clock import RECENT
from stream_knn.index.window import CLOCK_AT, KNOWN_AT, Rows
from stream_knn.kernel import inline, inner


@inner
def known_by(rows: Rows, lo: int, hi: int, time: float) -> int:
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


@inline
def is_older(rows: Rows, seq: int, hi: int, cutoff: float) -> bool:
    """Whether a sample was learned before `cutoff`. One with no time at all never was.

    Its own time is believed only within what the labels' clock read then, and `RECENT` later.
    """
    times = rows.times[seq - rows.base]
    latest = rows.times[seq + RECENT - rows.base, CLOCK_AT] if seq + RECENT < hi else np.inf
    is_before: bool = max(times[CLOCK_AT], min(times[KNOWN_AT], latest)) < cutoff
    return is_before and times[KNOWN_AT] > -np.inf


@inner
def first_since(rows: Rows, lo: int, hi: int, cutoff: float) -> int:
    """The start of the window less the samples that were learned before `cutoff`."""
    if lo == hi or not is_older(rows, lo, hi, cutoff):
        return lo
    first, last = lo, hi
    while first < last:
        middle = (first + last) >> 1
        if rows.times[middle - rows.base, CLOCK_AT] < cutoff:
            first = middle + 1
        else:
            last = middle
    first = max(lo, first - RECENT)
    while first < hi and is_older(rows, first, hi, cutoff):
        first += 1
    return first
