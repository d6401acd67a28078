"""What the textbook and the adaptive estimator have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import Classes, select_slots
from stream_knn.engine.context import EngineContext
from stream_knn.engine.estimators.decision import Record, Rule
from stream_knn.engine.output import OutputBuffers
from stream_knn.features.distance import DistanceParams, Units, build_distance
from stream_knn.features.scaling import Scales
from stream_knn.window import WindowColumns


class Estimator(ABC):
    """Turns searched probes into answers, and learns from those that teach."""

    def __init__(self, plan: EngineContext, classes: Classes) -> None:
        self.plan, self.classes = plan, classes
        self.records = [Record.begin(target) for target in plan.targets]
        self.note_classes()

    @abstractmethod
    def estimate(self, rows: WindowColumns, count: int, answers: OutputBuffers) -> int:
        """Handle the first `count` of `plan.probes`, in order. Returns the drift events' number."""

    def settle(self, samples: int, next_cut: int) -> bool:
        """Called at each cut. Returns whether the distance has changed."""
        return False

    def measure(self, units: Units, scales: Scales) -> DistanceParams:
        """The distance to search by, from now on."""
        layout = self.plan.layout
        return build_distance(layout, units, self.gains, np.zeros((0, layout.numbers)))

    @property
    def gains(self) -> Array:
        """Each feature's learned weight."""
        return np.ones(len(self.plan.layout.names))

    def horizon(self, size: int) -> int:
        """How many of the `size` newest samples are in effect being used."""
        return size

    def note_classes(self) -> None:
        """Call after `classes` has changed."""
        targets = enumerate(self.plan.targets)
        self.rules = [Rule.of(at, target, self.classes.slots(at)) for at, target in targets]

    def move_classes(self, target: int, former: Array) -> None:
        """Follow `Classes.resize`. A free slot must have no effect."""
        record = self.records[target]
        self.records[target] = record._replace(rates=select_slots(record.rates, former))

    def drop_class(self, target: int, slot: int) -> None:
        """Unlearn a class that has left the window. The others share its rate."""
        rates = self.records[target].rates
        rates[slot] = 0.0
        rates /= rates.sum() or 1.0

    def state(self) -> dict[str, Any]:
        return {"records": [[part.copy() for part in record] for record in self.records]}

    def restore(self, state: dict[str, Any]) -> None:
        self.records = [Record.restore(each) for each in state["records"]]
