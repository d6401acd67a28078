"""Gives each row of a partition its place in the merge.

A row's place is its event time. A partition is never reordered, so a row that is stamped ahead
would hold up all those behind it. Such a row is told by the next `WITNESSES` rows that have a time:

- If none of them is earlier, its own time stands. So a partition in order is placed by time alone.
- If any is earlier, it comes no later than its Kafka timestamp.
- If most are earlier, it comes no later than any of them. This takes a majority so that one row
  that is stamped in the past does not pull forward those before it.

A tombstone has only its Kafka timestamp, which in a backfill is far ahead of the events. It comes
no later than the next row that has a time.
"""

import sys
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, Batch
from stream_knn.jit.compile import inline, kernel

# Enough to outvote a burst of 16 wrong times, and few enough to compare with each row.
WITNESSES: Final = 32
_EARLIEST: Final = -1e12  # seconds; keeps microseconds within an int64
_LAST_PLACE: Final = sys.maxsize
FIRST_PLACE: Final = int(_EARLIEST * 1e6) * 2


class Placing(NamedTuple):
    order: Array
    """int64 [n]: `Rows.order` if no rows follow. Twice the microseconds, plus 1 for a query."""
    final_count: int
    """The first rows, whose places no message that is still to come can change."""
    timed_count: int
    """The rows up to the last one that has a time."""


def place(batch: Batch, timestamps: Array) -> Placing:
    """`timestamps` are in seconds, and NaN where a message has none."""
    by_time = (batch.roles <= ASK) | np.isnan(batch.label_time)
    times, order = np.where(by_time, batch.time, batch.label_time), np.empty(len(batch), np.int64)
    return Placing(order, *_place(times, timestamps, batch.roles, np.empty(WITNESSES), order))


@kernel
def _place(
    times: Array, timestamps: Array, roles: Array, witnesses: Array, order: Array
) -> tuple[int, int]:
    """times, timestamps: float64 [n]. roles: uint8 [n]. order: int64 [n], to be filled.

    witnesses: float64 [WITNESSES], scratch for a ring of the times that follow a row.
    """
    following, earliest_following = _LAST_PLACE, np.inf
    seen = final_count = timed_count = 0
    for row in range(len(order) - 1, -1, -1):
        time, is_query = times[row], roles[row] <= ASK
        if np.isnan(time):
            order[row] = min(_place_at(timestamps[row]) + is_query, following)
            continue
        following = _place_at(time) + is_query
        if time > earliest_following:
            earlier, earliest = _count_earlier(witnesses[: min(seen, WITNESSES)], time)
            if earlier and timestamps[row] >= 0:
                following = min(following, _place_at(timestamps[row]) + is_query)
            if 2 * earlier > min(seen, WITNESSES):
                following = min(following, _place_at(earliest))
        order[row] = following
        timed_count = row + 1 if seen == 0 else timed_count
        final_count = row + 1 if seen == WITNESSES else final_count
        witnesses[seen % WITNESSES] = time
        seen, earliest_following = seen + 1, min(earliest_following, time)
    for row in range(1, len(order)):
        order[row] = max(order[row], order[row - 1])
    return final_count, timed_count


@inline
def _count_earlier(witnesses: Array, time: float) -> tuple[int, float]:
    """How many of float64 [n] are before `time`, and the earliest."""
    count, earliest = 0, time
    for witness in witnesses:
        count += witness < time
        earliest = min(earliest, witness)
    return count, earliest


@inline
def _place_at(seconds: float) -> int:
    """An unknown time comes first."""
    return int(np.rint(seconds * 1e6)) * 2 if seconds > _EARLIEST else FIRST_PLACE
