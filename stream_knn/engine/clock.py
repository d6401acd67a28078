"""A clock of event time that no single record can move.

It reads the lower quartile of the last `RECENT` times, so three records in four must agree that a
time has passed. One that is stamped far ahead moves nothing, and nor does a producer whose clock is
wrong, unless it sends most of the stream. The price is a lag of two dozen records.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.order_statistics import remember

RECENT: Final = 32

# A clock is float64: a ring of times, the same in ascending order, and these two entries.
SEEN: Final = 2 * RECENT
READING: Final = SEEN + 1  # minus infinity until two times have been seen


def new_clock() -> Array:
    return np.append(np.zeros(READING), -np.inf)


@inline
def advance(clock: Array, time: float) -> float:
    """Take in a record's time, and return the reading. It falls back if the times do."""
    seen = int(clock[SEEN])
    remember(clock[:RECENT], clock[RECENT:SEEN], seen, time)
    clock[SEEN] += 1
    if seen:
        clock[READING] = clock[RECENT + min(seen + 1, RECENT) // 4]
    reading: float = clock[READING]
    return reading


@kernel
def advance_all(clock: Array, times: Array) -> None:
    for time in times:
        advance(clock, time)
