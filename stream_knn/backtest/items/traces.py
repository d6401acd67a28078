"""Keeps the whole lives of an evenly spread share of the items, and picks telling ones."""

from typing import Any, Final, Literal, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.items.follower import ItemStep
from stream_knn.backtest.items.thresholds import first_alerts
from stream_knn.structs import Structs

MAX_TRACED_STEPS: Final = 50_000
# A life of this many stages and steps is rich enough to show; more only crowd its chart.
_RICH_STAGES: Final = 3
_RICH_STEPS: Final = 8

type Story = Literal["caught", "recovered", "on time", "missed"]


class Trace(NamedTuple):
    story: Story
    id: str
    steps: Structs[ItemStep]
    """In order."""
    stages: list[str]
    """The name of each step's stage; empty if the config has none."""
    threshold: float


class Traces:
    def __init__(self) -> None:
        self._steps: Any = ItemStep.new(0)
        self._ids, self._stride = np.empty(0, object), 1

    def add(self, steps: Structs[ItemStep], ids: Array) -> None:
        kept = (steps["fate"]["number"] % self._stride == 0) & ~np.isnan(steps["sent"])
        self._steps = np.concatenate([self._steps, steps[kept]])
        self._ids = np.concatenate([self._ids, ids[kept]])
        while len(self._steps) > MAX_TRACED_STEPS:
            self._stride *= 2
            kept = self._steps["fate"]["number"] % self._stride == 0
            self._steps, self._ids = self._steps[kept], self._ids[kept]

    def pick(self, threshold: float, stages: list[str]) -> list[Trace]:
        """For each story that some item has, the item that tells it best."""
        if not len(self._steps):
            return []
        order = np.argsort(self._steps["fate"]["number"], kind="stable")
        steps, ids = self._steps[order], self._ids[order]
        _, starts, counts = np.unique(steps["fate"]["number"], True, return_counts=True)
        fate, raises = steps["fate"][starts], first_alerts(steps, threshold)
        alerted_at = np.fmin.reduceat(np.where(raises, steps["sent"], np.nan), starts)
        has_fallen = (steps["alert_risk"] > 0) & (steps["alert_risk"] < threshold / 2)
        recovers = np.logical_or.reduceat(has_fallen & (steps["peak"] >= threshold), starts)
        late, alerted = fate["late"] == 1, ~np.isnan(alerted_at)

        promise = np.fmax(fate["due"] - fate["began"], 1)
        merit = np.minimum(np.add.reduceat(steps["enters"], starts) / _RICH_STAGES, 1)
        merit += np.minimum(counts / _RICH_STEPS, 1) + (steps["risk"][starts] < threshold)
        merit += np.nan_to_num((fate["due"] - alerted_at) / promise).clip(0, 0.5) * 2
        merit += ~late & (steps["risk"][starts + counts - 1] < threshold)
        # An end that is far from the due time would squeeze the rest into a corner.
        merit -= np.fmax(np.abs(fate["closed_at"] - fate["due"]) / promise, 0.25)
        stories: dict[Story, Array] = {
            "caught": late & (alerted_at < fate["due"]),
            "recovered": ~late & recovers,
            "on time": ~late & ~alerted,
            "missed": late & ~alerted & (fate["began"] < fate["due"]),
        }
        traces = []
        for story, fits in stories.items():
            if len(items := np.flatnonzero(fits)[::-1]):  # Of equals, the latest is taken.
                best = items[merit[items].argmax()]
                own = steps[starts[best] : starts[best] + counts[best]]
                names = [stages[each] for each in own["stage"].tolist()] if stages else []
                traces.append(Trace(story, ids[starts[best]], own, names, threshold))
        return traces
