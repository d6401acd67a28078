"""AUC, calibration and thresholds from a histogram, so that memory does not grow with the file."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array

# Probabilities closer than one cell count as tied, which moves an AUC in its fifth decimal at most
# unless nearly all of them are that close.
CELLS: Final = 1 << 16
CALIBRATION_BINS: Final = 10


class Decisions(NamedTuple):
    """For each threshold, what acting on every probability at or above it gives."""

    precision: Array
    recall: Array
    false_positives: Array
    false_negatives: Array
    """As shares of all predictions."""


class RiskHistogram:
    """Predicted probabilities of one class, with whether it came true."""

    def __init__(self) -> None:
        self._counts = np.zeros(2 * (CELLS + 1), np.int64)

    def add(self, probabilities: Array, happened: Array) -> None:
        np.add.at(self._counts, 2 * np.rint(probabilities * CELLS).astype(np.intp) + happened, 1)

    def _cells(self) -> tuple[Array, Array, Array]:
        """For each cell in use, in order: its probability, negatives and positives."""
        negatives, positives = self._counts[::2], self._counts[1::2]
        used = np.flatnonzero(negatives + positives)
        return used / CELLS, negatives[used].astype(float), positives[used].astype(float)

    def rate(self) -> float | None:
        total = self._counts.sum()
        return float(self._counts[1::2].sum() / total) if total else None

    def auc(self) -> float | None:
        _, negatives, positives = self._cells()
        pairs = negatives.sum() * positives.sum()
        return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs) if pairs else None

    def calibration(self) -> tuple[Array, Array]:
        """The mean probability and the observed rate in bins of equal count. Ties are shared."""
        probabilities, negatives, positives = self._cells()
        counts = negatives + positives
        if not len(counts):
            return counts, counts
        edges = np.linspace(0, counts.sum(), CALIBRATION_BINS + 1)

        def means(sums: Array) -> Array:
            below = np.interp(edges, np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(sums)])
            return np.asarray(np.diff(below) / edges[1])

        return means(probabilities * counts), means(positives)

    def calibration_error(self) -> float | None:
        predicted, observed = self.calibration()
        return float(np.abs(predicted - observed).mean()) if len(predicted) else None

    def decisions(self, thresholds: Array) -> Decisions:
        probabilities, negatives, positives = self._cells()
        first = np.searchsorted(probabilities, thresholds - 0.5 / CELLS)
        wrong, right = (
            each.sum() - np.r_[0, np.cumsum(each)][first] for each in (negatives, positives)
        )
        total = negatives.sum() + positives.sum()
        with np.errstate(invalid="ignore"):
            missed = (positives.sum() - right) / total
            return Decisions(
                right / (right + wrong), right / positives.sum(), wrong / total, missed
            )
