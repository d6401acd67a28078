"""The items that each threshold would raise an `at_risk` alert for, and how early."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.items.follower import ItemStep
from stream_knn.backtest.summary import ThresholdSummary
from stream_knn.config.base import SECONDS
from stream_knn.structs import Structs

_TRIED: Final = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# Leads are kept in cells that are 0.2% wide, out to some centuries on either side of zero.
_CELLS_A_FOLD: Final = 512
_FOLDS: Final = 24


def first_alerts(steps: Structs[ItemStep], threshold: float) -> Array:
    """Which steps raise their item's first alert."""
    return np.asarray((steps["peak"] < threshold) & (steps["alert_risk"] >= threshold))


class _Leads:
    def __init__(self) -> None:
        self._counts, self._sums = np.zeros((2, 2 * _FOLDS * _CELLS_A_FOLD + 1))
        self.negative = 0

    def add(self, seconds: Array) -> None:
        seconds = seconds[~np.isnan(seconds)]
        self.negative += int(np.count_nonzero(seconds < 0))
        folds = np.arcsinh(seconds).clip(-_FOLDS, _FOLDS) + _FOLDS
        cells = np.rint(folds * _CELLS_A_FOLD).astype(np.intp)
        np.add.at(self._counts, cells, 1)
        np.add.at(self._sums, cells, seconds)

    def median_hours(self) -> float | None:
        below = np.cumsum(self._counts)
        if not below[-1]:
            return None
        middle = np.searchsorted(below, [(below[-1] - 1) // 2, below[-1] // 2], "right")
        return float(np.mean(self._sums[middle] / self._counts[middle])) / SECONDS["h"]


class ThresholdScores:
    def __init__(self, configured: float) -> None:
        self._configured, self._thresholds = configured, sorted({*_TRIED, configured})
        self._leads = [_Leads() for _ in self._thresholds]
        self._alerts, self._right = np.zeros((2, len(self._thresholds)), np.int64)
        self._late = 0

    def add(self, steps: Structs[ItemStep], late_items: int) -> None:
        """`late_items` counts the late items that have opened since the last call."""
        self._late += late_items
        steps = steps[steps["alert_risk"] > steps["peak"]]
        late, leads = steps["fate"]["late"] == 1, steps["fate"]["due"] - steps["sent"]
        for at, threshold in enumerate(self._thresholds):
            raises = first_alerts(steps, threshold)
            self._alerts[at] += np.count_nonzero(raises)
            self._right[at] += np.count_nonzero(raises & late)
            self._leads[at].add(leads[raises])

    def summary(self) -> list[ThresholdSummary]:
        columns = self._thresholds, self._alerts.tolist(), self._right.tolist(), self._leads
        return [
            ThresholdSummary(
                threshold=threshold,
                configured=threshold == self._configured,
                alerts=alerts,
                right=right,
                precision=right / alerts if alerts else None,
                recall=right / self._late if self._late else None,
                median_lead_hours=leads.median_hours(),
                after_deadline=leads.negative,
            )
            for threshold, alerts, right, leads in zip(*columns, strict=True)
        ]
