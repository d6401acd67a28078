"""When an event happened. Files are sorted by this time, partitions merged, and clocks moved.

A query happened at its `time`. A sample, an outcome or a forget happened at its `label_time` or,
if it has none, at its `time`. At equal times labels come first, so that a query sees all that was
known when it was asked.
"""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, Batch
from stream_knn.jit.compile import inline, kernel


@inline
def event_time(role: int, time: float, label_time: float) -> float:
    """NaN for an event with no time at all."""
    return time if role <= ASK or np.isnan(label_time) else label_time


def event_times(batch: Batch) -> Array:
    """float64 [n]: the `event_time` of each row."""
    times = np.empty(len(batch))
    _event_times(batch.roles, batch.time, batch.label_time, times)
    return times


@kernel
def _event_times(roles: Array, time: Array, label_time: Array, out: Array) -> None:
    for row in range(len(out)):
        out[row] = event_time(roles[row], time[row], label_time[row])
