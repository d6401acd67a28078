"""Scores one target's predictions, and the baselines' for the same queries."""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.auc import RiskHistogram
from stream_knn.backtest.baselines import Baselines
from stream_knn.backtest.summary import Scores
from stream_knn.config import Target
from stream_knn.prediction import TargetColumns

# What is measured of each query: whether it is scored, then for the model and each baseline its
# error (wrong, or absolute) and its square error (the Brier score, for classes).
SCORED: Final = 0
PREDICTORS: Final = 3
ERROR: Final = 1
SQUARE: Final = ERROR + PREDICTORS
MEASURES: Final = SQUARE + PREDICTORS


class ClassScorer:
    baselines = ("running_rate", "last_label")

    def __init__(self, target: Target, classes: dict[str, int]) -> None:
        self._classes, self._width = classes, max(len(classes), 1)
        self._baselines = Baselines(self._width)
        self.positive: str | None = None
        if len(classes) == 2:
            self.positive = target.positive_among(classes) or max(classes)
        self.risks = [RiskHistogram() for _ in range(PREDICTORS)]
        self._predicted, self._queries = 0.0, 0

    def measure(
        self, answers: TargetColumns, truth: Array, labels: Array, seen: Array, start: int
    ) -> Array:
        """[MEASURES, n] for a batch's queries, of which those from `start` on count in the totals.

        `labels` are those that the batch brings, and `seen` how many came before each query.
        """
        one_hot = (labels[:, None] == np.arange(self._width)).astype(np.float64)
        running, last = self._baselines.advance(one_hot, seen)
        model, choice = self._read(answers)
        scored = ~np.isnan(truth)
        actual, each = np.where(scored, truth, 0).astype(np.intp), np.arange(len(truth))
        counted = np.flatnonzero(scored[start:]) + start
        measures = np.empty((MEASURES, len(truth)))
        measures[SCORED] = 1
        for at, shares in enumerate((model, running, last)):
            silent = np.isnan(shares[:, 0])  # With nothing to go on: no answer, and even odds.
            shares[silent] = 1 / self._width
            measures[ERROR + at] = silent | ((shares.argmax(axis=1) if at else choice) != actual)
            if self.positive is None:
                squares = np.einsum("ij,ij->i", shares, shares)
                measures[SQUARE + at] = squares - 2 * shares[each, actual] + 1
            else:
                position = self._classes[self.positive]
                risk, happened = shares[:, position], actual == position
                measures[SQUARE + at] = (risk - happened) ** 2
                self.risks[at].add(risk[counted], happened[counted])
        if self.positive is not None:
            self._predicted += model[start:, self._classes[self.positive]].sum()
            self._queries += len(model[start:])
        return measures * scored

    def _read(self, answers: TargetColumns) -> tuple[Array, Array]:
        """The model's probabilities and answers, with classes in the file's order."""
        choices, shares = answers.among(list(self._classes) or [""])
        shares[np.isnan(answers.value)] = np.nan
        return shares, choices

    def scores(self, predictor: int, error: float, square: float) -> Scores:
        return Scores(accuracy=1 - error, auc=self.risks[predictor].auc(), brier=square)

    def details(self) -> dict[str, Any]:
        return {
            "positive": self.positive,
            "mean_predicted": float(self._predicted / self._queries) if self._queries else None,
            "observed_rate": self.risks[0].rate(),
            "calibration_error": self.risks[0].calibration_error(),
        }


class NumberScorer:
    baselines = ("running_mean", "last_label")

    def __init__(self) -> None:
        self._baselines = Baselines(1)
        self._intervals = self._covered = 0

    def measure(
        self, answers: TargetColumns, truth: Array, labels: Array, seen: Array, start: int
    ) -> Array:
        """As `ClassScorer.measure`. A query is scored only if every predictor answers it."""
        running, last = self._baselines.advance(labels[:, None], seen)
        errors = np.abs(np.stack([answers.value, running[:, 0], last[:, 0]]) - truth)
        scored = ~np.isnan(errors.sum(axis=0))
        errors[:, ~scored] = 0
        (lower, upper), actual = answers.interval[start:].T, truth[start:]
        self._intervals += int(np.count_nonzero(scored[start:] & ~np.isnan(lower)))
        self._covered += int(
            np.count_nonzero(scored[start:] & (lower <= actual) & (actual <= upper))
        )
        return np.vstack([scored, errors, errors**2])

    def scores(self, predictor: int, error: float, square: float) -> Scores:
        return Scores(mae=error, rmse=square**0.5)

    def details(self) -> dict[str, Any]:
        return {"interval_coverage": self._covered / self._intervals if self._intervals else None}
