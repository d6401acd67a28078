"""Scores one target's predictions, and the baselines' for the same queries."""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.auc import RiskHistogram
from stream_knn.backtest.baselines import Baselines
from stream_knn.backtest.summary import Scores
from stream_knn.config import Target
from stream_knn.prediction import TargetColumns

_PREDICTORS: Final = 3  # the model, then two baselines
MEASURE_ROWS: Final = 1 + 2 * _PREDICTORS


class Measures:
    """Names the rows of a [MEASURE_ROWS, n] table, which has a column for each query or group.

    `errors` (wrong, or absolute) and `squares` (Brier, or squared) have a row for each predictor.
    """

    def __init__(self, table: Array) -> None:
        self.scored = table[0]
        self.errors, self.squares = table[1 : 1 + _PREDICTORS], table[1 + _PREDICTORS :]


class ClassScorer:
    baselines = ("running_rate", "last_label")

    def __init__(self, target: Target, classes: dict[str, int]) -> None:
        self._classes, self._width = classes, max(len(classes), 1)
        self._baselines = Baselines(self._width)
        self.positive: str | None = None
        if len(classes) == 2:
            self.positive = target.positive_among(classes) or max(classes)
        self.risks = [RiskHistogram() for _ in range(_PREDICTORS)]
        self._predicted, self._queries = 0.0, 0

    def measure(
        self, answers: TargetColumns, truth: Array, labels: Array, seen: Array, start: int
    ) -> Array:
        """The table of `Measures` for a batch's queries. The totals count those from `start` on.

        `labels` are those that the batch brings, and `seen` how many came before each query.
        """
        one_hot = (labels[:, None] == np.arange(self._width)).astype(np.float64)
        running, last = self._baselines.advance(one_hot, seen)
        choice, model = answers.among(list(self._classes) or [""])
        model[np.isnan(answers.value)] = np.nan
        scored = ~np.isnan(truth)
        actual, each = np.where(scored, truth, 0).astype(np.intp), np.arange(len(truth))
        counted = np.flatnonzero(scored[start:]) + start
        measures = Measures(table := np.ones((MEASURE_ROWS, len(truth))))
        for at, shares in enumerate((model, running, last)):
            silent = np.isnan(shares[:, 0])  # No answer counts as wrong, and as even odds.
            shares[silent] = 1 / self._width
            measures.errors[at] = silent | ((shares.argmax(axis=1) if at else choice) != actual)
            if self.positive is None:
                squares = np.einsum("ij,ij->i", shares, shares)
                measures.squares[at] = squares - 2 * shares[each, actual] + 1
            else:
                position = self._classes[self.positive]
                risk, happened = shares[:, position], actual == position
                measures.squares[at] = (risk - happened) ** 2
                self.risks[at].add(risk[counted], happened[counted])
        if self.positive is not None:
            self._predicted += model[start:, self._classes[self.positive]].sum()
            self._queries += len(model[start:])
        return table * scored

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
