"""Gives each row of a partition its *place*, the number by which the merge sorts it.

A place is twice the event time in microseconds, plus 1 for a query. A partition is never
reordered, so a row that is stamped ahead would hold up all those behind it. The next `WITNESSES`
rows that have a time show whether it is:

- If none of them is earlier, its own time stands. So a partition in order goes by time alone.
- If any is earlier, it comes no later than its Kafka timestamp.
- If most are earlier, it comes no later than any of them. This takes a majority so that one row
  that is stamped in the past does not pull forward those before it.

A tombstone has only its Kafka timestamp, which in a backfill is far ahead of the events. It comes
no later than the next row that has a time. Nor do a message's milestones count: they are old news
in a change stream, so the message's last row places all of its rows.
"""

import sys
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, Batch
from stream_knn.event_time import event_times
from stream_knn.jit.compile import inline, kernel

# Enough to outvote 16 wrong times in a row, and few enough to compare with each row.
WITNESSES: Final = 32
PLACES_A_SECOND: Final = 2e6
_EARLIEST: Final = -1e12  # seconds; keeps places within an int64
FIRST_PLACE: Final = int(_EARLIEST * PLACES_A_SECOND)
LAST_PLACE: Final = sys.maxsize


def merge_order(batch: Batch, offsets: Array, timestamps: Array) -> tuple[Array, int, int]:
    """Returns the places, int64 [n] that never decrease, and two counts of leading rows.

    The first counts the rows whose places no later message can change. The second counts the rows
    up to the last one that has a time.
    """
    times, order = event_times(batch), np.empty(len(batch), np.int64)
    times[:-1][offsets[:-1] == offsets[1:]] = np.nan
    return order, *_fill_order(times, timestamps, batch.roles, np.empty(WITNESSES), order)


@kernel
def _fill_order(
    times: Array, timestamps: Array, roles: Array, witnesses: Array, order: Array
) -> tuple[int, int]:
    """times, timestamps: float64 [n]. roles: uint8 [n]. order: int64 [n], to be filled.

    witnesses: float64 [WITNESSES], scratch for a ring of the times that follow a row.
    """
    following, earliest_following = LAST_PLACE, np.inf
    seen = final_count = timed_count = 0
    for row in range(len(order) - 1, -1, -1):
        time, is_query = times[row], roles[row] <= ASK
        if np.isnan(time):
            order[row] = min(_place_at(timestamps[row]) + is_query, following)
            continue
        following = _place_at(time) + is_query
        if time > earliest_following:
            earlier, earliest = 0, time
            for witness in witnesses[: min(seen, WITNESSES)]:
                earlier += witness < time
                earliest = min(earliest, witness)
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
def _place_at(seconds: float) -> int:
    """An unknown time comes first."""
    return int(np.rint(seconds * 1e6)) * 2 if seconds > _EARLIEST else FIRST_PLACE
