"""Events as kernels see them, stamped with the engine's clock."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import ASK, FORGET, HOLD, Array
from stream_knn.index.probes import NONE
from stream_knn.kernel import inline, kernel

# Columns of `Events.marks`.
ROLE: Final = 0
ID: Final = 1  # the key of the id
ANSWER: Final = 2  # the row of the answer, or NONE
MODEL: Final = 3

# Columns of `Events.times`.
TIME: Final = 0
MOMENT: Final = 1  # when the event itself happened
CLOCK: Final = 2  # the latest moment so far; minus infinity before the first


class Events(NamedTuple):
    marks: Array
    """int64 [n, 4]"""
    times: Array
    """float64 [n, 3]"""
    scalars: Array
    vectors: Array
    labels: Array
    """float64 [n, targets]: a number, or a class's position in its vocabulary; NaN if unknown."""

    @classmethod
    def allocate(cls, rows: int, scalars: int, vectors: int, targets: int) -> "Events":
        return cls(
            np.empty((rows, 4), np.int64),
            np.empty((rows, 3)),
            np.empty((rows, scalars)),
            np.empty((rows, vectors), np.float32),
            np.empty((rows, targets)),
        )

    def take(self, rows: Array | slice) -> "Events":
        return Events._make(column[rows] for column in self)


@kernel
def stamp(
    roles: Array,
    hashes: Array,
    time: Array,
    label_time: Array,
    clock: float,
    marks: Array,
    times: Array,
    answered: Array,
) -> tuple[int, float]:
    """Fill in `marks` and `times`, and list the rows to answer. Returns how many, and the clock."""
    answers = 0
    for row in range(len(roles)):
        role = roles[row]
        moment = time[row] if role <= ASK or np.isnan(label_time[row]) else label_time[row]
        # A tombstone's time is when it was sent, which in a backlog is far ahead.
        if role not in (ASK, FORGET) and moment > clock:
            clock = moment
        marks[row, ROLE], marks[row, ID] = role, hashes[row] | 1
        marks[row, ANSWER], marks[row, MODEL] = NONE, 0
        times[row, TIME], times[row, MOMENT], times[row, CLOCK] = time[row], moment, clock
        if role <= ASK and role != HOLD:
            marks[row, ANSWER], answered[answers] = answers, row
            answers += 1
    return answers, clock


@inline
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(target)):
        target[column] = source[column]
