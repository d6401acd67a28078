"""What the textbook and the adaptive estimator have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from stream_knn.batch import Array
from stream_knn.engine.answers import Answers
from stream_knn.engine.plan import Plan
from stream_knn.engine.verdict import Record
from stream_knn.features.geometry import Geometry, Units, build_geometry
from stream_knn.features.scales import Scales
from stream_knn.index.window import Rows


class Estimator(ABC):
    """Turns searched probes into answers, and learns from those that teach."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.records = [Record.begin(target) for target in plan.config.targets.values()]
        self.drift_events = 0

    @abstractmethod
    def estimate(self, rows: Rows, count: int, debuts: Array, answers: Answers) -> None:
        """Handle the first `count` of `plan.probes`, in order."""

    def settle(self, samples: int, next_cut: int) -> bool:
        """Called at each cut. Returns whether the distance has changed."""
        return False

    def measure(self, units: Units, scales: Scales) -> Geometry:
        """The distance to search by, from now on."""
        layout = self.plan.layout
        return build_geometry(layout, units, self.gains, np.zeros((0, layout.numbers)))

    @property
    def gains(self) -> Array:
        """Each feature's learned weight."""
        return np.ones(len(self.plan.layout.names))

    def horizon(self, size: int) -> int:
        """How many of the `size` newest samples are in effect being used."""
        return size

    def widen(self) -> None:
        """Make room for the plan's classes. One that is not yet learned must have no effect."""
        for at, (record, count) in enumerate(
            zip(self.records, self.plan.class_counts, strict=True)
        ):
            if count is not None:
                rates = np.concatenate([record.rates, np.zeros(count - len(record.rates))])
                self.records[at] = record._replace(rates=rates)

    def state(self) -> dict[str, Any]:
        return {"records": [[part.copy() for part in record] for record in self.records]}

    def restore(self, state: dict[str, Any]) -> None:
        self.records = [Record.restore(each) for each in state["records"]]
