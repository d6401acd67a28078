"""What the textbook and the adaptive estimator have in common."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import Classes, ClassSlot, first_slots, select_slots
from stream_knn.engine.context import EngineContext
from stream_knn.engine.estimators.class_target import DecisionRule, decision_rule
from stream_knn.engine.estimators.conformal import Intervals
from stream_knn.engine.estimators.running_loss import TargetStats
from stream_knn.engine.output import OutputBuffers, TargetOutput
from stream_knn.features.distance import DistanceParams, Units, build_distance
from stream_knn.features.scaling import Scales
from stream_knn.jit.basics import fill
from stream_knn.jit.compile import inline
from stream_knn.prediction import TOO_FEW
from stream_knn.structs import Structs, assign
from stream_knn.window import WindowColumns


class TargetState(NamedTuple):
    """What every estimator keeps for one target."""

    rule: Structs[DecisionRule]
    stats: Structs[TargetStats]
    intervals: Structs[Intervals]
    """Empty for a class."""
    class_rates: Array
    """float64 [slots]: the running share of each class. Empty for a number."""
    class_slots: Structs[ClassSlot]


@inline
def write_no_answer(output: TargetOutput, row: int) -> None:
    """For a query none of whose neighbors has this target's label."""
    answer, output.flags[row, TOO_FEW] = output.answers[row], True
    answer.value = answer.lower = answer.upper = answer.vote = np.nan
    for plane in range(output.shares.shape[1]):
        fill(output.shares[row, plane], np.nan)


class Estimator(ABC):
    """Turns the neighbors that searches found into answers, and learns from evaluated labels."""

    def __init__(self, context: EngineContext, classes: Classes) -> None:
        self.context, self.classes = context, classes
        self.targets = [
            TargetState(
                decision_rule(at, target, classes.slots(at)),
                TargetStats.new(),
                Intervals.new(int(not target.is_class), miss_rate=1 - target.coverage),
                np.zeros(first_slots(target)),
                classes.table[at],
            )
            for at, target in enumerate(context.targets)
        ]
        for each in self.targets:
            each.intervals["level"] = each.intervals["miss_rate"]

    @abstractmethod
    def predict_and_update(self, samples: WindowColumns, count: int, output: OutputBuffers) -> int:
        """Handle the first `count` searches, in order. Returns the count of drift events."""

    def refresh(self, samples: int, next_refresh: int) -> bool:
        """Called at each refresh point. Returns whether the distance has changed."""
        return False

    def build_distance(self, units: Units, scales: Scales) -> DistanceParams:
        """The distance to search by, from now on."""
        encoding = self.context.encoding
        return build_distance(encoding, units, self.gains, np.zeros((0, encoding.numbers)))

    @property
    def gains(self) -> Array:
        """Each feature's learned weight."""
        return np.ones(len(self.context.encoding.names))

    def horizon(self, size: int) -> int:
        """How many of the `size` newest samples are in effect being used."""
        return size

    def note_classes(self) -> None:
        """Call after `classes` has changed."""
        for at, target in enumerate(self.context.targets):
            rule = decision_rule(at, target, self.classes.slots(at))
            self.targets[at] = self.targets[at]._replace(
                rule=rule, class_slots=self.classes.table[at]
            )

    def move_classes(self, target: int, former: Array) -> None:
        """Follow `Classes.resize`. A free slot must have no effect."""
        state = self.targets[target]
        self.targets[target] = state._replace(class_rates=select_slots(state.class_rates, former))

    def drop_class(self, target: int, slot: int) -> None:
        """Unlearn a class that has left the window. The others share its rate."""
        rates = self.targets[target].class_rates
        rates[slot] = 0.0
        rates /= rates.sum() or 1.0

    def state(self) -> dict[str, Any]:
        saved = "stats", "intervals", "class_rates"
        return {
            "targets": [
                {name: getattr(each, name).copy() for name in saved} for each in self.targets
            ]
        }

    def restore(self, state: dict[str, Any]) -> None:
        for at, saved in enumerate(state["targets"]):
            target = self.targets[at]
            assign(target.stats, saved["stats"])
            assign(target.intervals, saved["intervals"])
            target.intervals["miss_rate"] = 1 - self.context.targets[at].coverage
            self.targets[at] = target._replace(class_rates=np.array(saved["class_rates"]))
