"""Predictors that know no features. Like the model, they see a label only once it is known."""

import numpy as np

from stream_knn.arrays import Array


class Baselines:
    """The running mean and the last of a stream of labels: numbers, or classes as one-hot rows."""

    def __init__(self, width: int) -> None:
        self._count, self._sum, self._last = 0, np.zeros(width), np.full(width, np.nan)

    def advance(self, labels: Array, seen: Array) -> tuple[Array, Array]:
        """Learn `labels` [m, width], and predict for queries that had each `seen` so many of them.

        Gives the means and the last labels, [n, width], as NaN before the first label.
        """
        sums = np.cumsum(np.vstack([self._sum, labels]), axis=0)
        lasts = np.vstack([self._last, labels])
        counts = np.where(self._count + seen > 0, self._count + seen, np.nan)
        self._count, self._sum, self._last = self._count + len(labels), sums[-1], lasts[-1]
        return sums.take(seen, axis=0) / counts[:, None], lasts.take(seen, axis=0)
