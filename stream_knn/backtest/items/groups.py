"""The scores of one group of predictions, such as a stage's: the model's and the baselines'."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.auc import RiskHistogram
from stream_knn.backtest.items.follower import ItemStep
from stream_knn.backtest.summary import CurveScores, GroupSummary
from stream_knn.config.base import SECONDS
from stream_knn.structs import Structs

_BASELINES: Final = ("stage_rate", "promise")


class GroupScores:
    def __init__(self) -> None:
        self._risks = [RiskHistogram() for _ in ("model", *_BASELINES)]
        self._squares, self._errors = np.zeros((2, len(self._risks)))
        self._scored = self._etas = self._by_p90 = self._within = 0
        self._age = 0.0

    def add(self, steps: Structs[ItemStep], stage_risks: Array, stage_etas: Array) -> None:
        """A risk that is missing counts as even odds, and a stage's missing ETA as the due time."""
        timing, fate = steps["timing"], steps["fate"]
        due, end, late = timing["due"], fate["end"], fate["late"] == 1
        risks = np.stack([steps["risk"], stage_risks, due <= steps["time"]])
        risks[np.isnan(risks)] = 0.5
        for histogram, each in zip(self._risks, risks, strict=True):
            histogram.add(each, late)
        self._squares += ((risks - late) ** 2).sum(axis=1)
        etas = np.stack([timing["p50"], np.where(np.isnan(stage_etas), due, stage_etas), due])
        has_eta, by_p90 = ~np.isnan(timing["p50"] + end), end <= timing["p90"]
        self._errors += np.abs(etas - end)[:, has_eta].sum(axis=1)
        self._scored += len(steps)
        self._etas += int(np.count_nonzero(has_eta))
        self._by_p90 += int(np.count_nonzero(by_p90))
        self._within += int(np.count_nonzero(by_p90 & (end >= timing["p10"])))
        self._age += float(np.nansum(steps["entered"] - fate["began"]))

    @property
    def mean_age(self) -> float:
        """How old the items were when they entered their stage."""
        return self._age / self._scored

    def summary(self) -> GroupSummary:
        hours = self._etas * SECONDS["h"]
        model, *baselines = (
            CurveScores(risks.auc(), square / self._scored, error / hours if hours else None)
            for risks, square, error in zip(
                self._risks, self._squares.tolist(), self._errors.tolist(), strict=True
            )
        )
        if self._etas:
            model.p90_coverage = self._by_p90 / self._etas
            model.interval_coverage = self._within / self._etas
        named = dict(zip(_BASELINES, baselines, strict=True))
        return GroupSummary(self._scored, self._risks[0].rate() or 0.0, model, named)
