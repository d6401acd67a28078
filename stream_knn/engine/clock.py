"""A clock of event time that no single record can move.

It reads the lower quartile of the last `CLOCK_MEMORY` times, so three records in four must agree
that a time has passed. One that is stamped far ahead moves nothing, and nor does a producer whose
clock is wrong, unless it sends most of the stream. The price is a lag of two dozen records.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.order_statistics import remember
from stream_knn.structs import Struct, Structs

CLOCK_MEMORY: Final = 32


class Clock(Struct):
    ring: Array = np.zeros(CLOCK_MEMORY)
    ordered: Array = np.zeros(CLOCK_MEMORY)
    seen: int
    reading: float = -np.inf
    """Minus infinity until two times have been seen."""


@inline
def advance(clock: Clock, time: float) -> float:
    """Take in a record's time, and return the reading. It falls back if the times do."""
    remember(clock.ring[:], clock.ordered[:], clock.seen, time)
    clock.seen += 1
    if clock.seen > 1:
        clock.reading = clock.ordered[min(clock.seen, CLOCK_MEMORY) // 4]
    return clock.reading


@kernel
def advance_all(clocks: Structs[Clock], times: Array) -> None:
    for time in times:
        advance(clocks[0], time)
