"""Events as kernels see them, stamped with the engine's clocks."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline

# Columns of `Events.marks`.
ROLE: Final = 0
ID: Final = 1  # the key of the id
ANSWER: Final = 2  # the row of the answer, or -1
MODEL: Final = 3  # the number of the key
ROW: Final = 4  # the row of the batch that brought its labels, or -1
MARKS: Final = 5

# Columns of `Events.times`. A clock reads minus infinity until it has begun.
TIME: Final = 0
MOMENT: Final = 1  # when the event itself happened, or NaN
KNOWN: Final = 2  # the same, but no earlier than recent labels agree on, and never NaN
WRITTEN: Final = 3  # its timestamp, or NaN
LABEL_CLOCK: Final = 4  # how far the labels have come
QUERY_CLOCK: Final = 5
PREVIOUS: Final = 6  # the moment of the last event before it that had one
TIMES: Final = 7


class Events(NamedTuple):
    marks: Array
    """int64 [n, MARKS]"""
    times: Array
    """float64 [n, TIMES]"""
    scalars: Array
    vectors: Array
    labels: Array
    """float64 [n, targets]: a number, or a class's `category_code`; NaN if unknown."""

    @classmethod
    def allocate(cls, rows: int, scalars: int, vectors: int, targets: int) -> "Events":
        return cls(
            np.empty((rows, MARKS), np.int64),
            np.empty((rows, TIMES)),
            np.empty((rows, scalars)),
            np.empty((rows, vectors), np.float32),
            np.empty((rows, targets)),
        )

    def take(self, rows: Array) -> "Events":
        return Events._make([column.take(rows, 0) for column in self])


@inline
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(target)):
        target[column] = source[column]


@inline
def has_features(events: Events, at: int) -> bool:
    present = 0
    for value in events.scalars[at]:
        present += value == value
    for component in events.vectors[at]:
        present += component == component
    return present > 0
