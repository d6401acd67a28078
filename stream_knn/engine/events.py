"""Events as kernels see them, stamped with the engine's clock."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.kernel import inline

# Columns of `Events.marks`.
ROLE: Final = 0
ID: Final = 1  # the key of the id
ANSWER: Final = 2  # the row of the answer, or -1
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

    def take(self, rows: Array) -> "Events":
        return Events._make([column.take(rows, 0) for column in self])


@inline
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(target)):
        target[column] = source[column]
