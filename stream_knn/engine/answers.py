"""The columns that a batch's answers are written into."""

from typing import NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.prediction import FEATURE_FLAGS, VOTE


class Sheet(NamedTuple):
    """What kernels write, whatever the targets are; see `Predictions`."""

    flags: Array
    counts: Array
    support: Array
    distances: Array
    labels: Array
    """float64 [targets, answers, listed]"""


class Answers:
    __slots__ = ("figures", "neighbor_ids", "sheet")

    def __init__(self, count: int, listed: int, features: int, classes: list[int | None]) -> None:
        """`classes` has the size of each target's vocabulary, or None for a number."""
        self.sheet = Sheet(
            np.zeros((count, FEATURE_FLAGS + features), np.uint8),
            np.empty((count, 4), np.int64),
            np.empty(count),
            np.empty((count, listed)),
            np.empty((len(classes), count, listed)),
        )
        self.neighbor_ids = np.empty((count, listed), object)
        self.figures = [
            np.empty((count, VOTE + 1 if size is None else 1 + 2 * size)) for size in classes
        ]
