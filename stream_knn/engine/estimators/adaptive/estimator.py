"""Owns the adaptive estimator's state, for each target of one model."""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import Classes, select_slots
from stream_knn.engine.context import EngineContext
from stream_knn.engine.estimators.adaptive.anchor import new_anchor
from stream_knn.engine.estimators.adaptive.checkpoints import RINGS, History, slots_for
from stream_knn.engine.estimators.adaptive.drift import moved_features, new_watch
from stream_knn.engine.estimators.adaptive.experts import PER_HORIZON
from stream_knn.engine.estimators.adaptive.linear import count_terms, make_basis
from stream_knn.engine.estimators.adaptive.nca import MIN_SAMPLES, Metric
from stream_knn.engine.estimators.adaptive.stacking import PIECES, new_fit
from stream_knn.engine.estimators.adaptive.state import (
    BASE_RATE,
    SEEN,
    WEIGHTS,
    WORK_ROWS,
    Skills,
    Work,
)
from stream_knn.engine.estimators.adaptive.step import step_all
from stream_knn.engine.estimators.base import Estimator
from stream_knn.engine.estimators.decision import BAND
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.stats import DriftEvent
from stream_knn.features.distance import WIDE, DistanceParams, Units, build_distance
from stream_knn.features.scaling import Scales
from stream_knn.index.search_batch import FROM, LEARNED_SO_FAR, NONE, TEACHES
from stream_knn.window import KNOWN_AT, WindowColumns


def _new_work(plan: EngineContext, columns: int) -> Work:
    capacity, horizons, k = plan.probes.seqs.shape
    layout, experts = plan.layout, horizons * PER_HORIZON
    products = layout.numbers**2 * plan.config.model.projection
    line = max(2 * len(layout.owners) + 3, experts, len(layout.names) + products)
    return Work(
        np.empty((experts, columns)),
        np.empty((WORK_ROWS, columns)),
        np.empty((horizons + 2, k)),
        np.empty((5, line + WIDE)),
        np.empty((PIECES, PIECES)),
        np.empty(capacity, np.int64),
    )


def _grown(array: Array, *shape: int) -> Array:
    if array.shape == shape:
        return array
    grown = np.zeros(shape, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


class Adaptive(Estimator):
    def __init__(self, plan: EngineContext, classes: Classes, key: str | None) -> None:
        super().__init__(plan, classes)
        self._key = key
        horizons, terms = len(plan.probes.horizons), count_terms(plan.layout)
        self._histories = [
            History(
                np.zeros((2, WEIGHTS + terms, max(len(record.rates), 1))),
                np.zeros((2, horizons * PER_HORIZON + BAND + 4)),
                np.array([0] * RINGS + [NONE]),
            )
            for record in self.records
        ]
        self._skills = [
            Skills(
                new_fit(),
                np.zeros(terms),
                new_watch(horizons),
                np.eye(horizons)[-1].copy(),
                np.zeros((2, horizons)),
                new_anchor(),
            )
            for _ in self.records
        ]
        self._metric = Metric(plan.layout, plan.config.model.projection)

    def estimate(self, rows: WindowColumns, count: int, answers: OutputBuffers) -> int:
        drifts = 0
        for at, rule in enumerate(self.rules):
            if found := step_all(
                rows,
                self.plan.probes,
                count,
                rule,
                self.records[at],
                self.classes.debuts,
                self._histories[at],
                self._skills[at],
                self._basis,
                self._geometry,
                self._metric.gradient,
                self._work[at],
                answers.sheet,
                answers.columns[at].figures,
            ):
                self._report_drift(rows, self._work[at].drifts[:count])
                drifts += found
        return drifts

    def _report_drift(self, rows: WindowColumns, drifts: Array) -> None:
        probes = self.plan.probes
        for probe in np.flatnonzero(drifts != NONE):
            lo, seq, learned = probes.plan[probe, [FROM, TEACHES, LEARNED_SO_FAR]].tolist()
            time = float(rows.times[seq - rows.base, KNOWN_AT])
            moved = moved_features(self.plan.layout, rows, lo, seq)
            horizon = int(probes.horizons[drifts[probe]])
            event = DriftEvent(self._key, learned, time if time > -np.inf else None, horizon, moved)
            self.plan.drift_events.append(event)

    def note_classes(self) -> None:
        super().note_classes()
        shared, self._work = self.plan.shared, []
        for at in range(len(self.records)):
            if (columns := max(len(self.classes.slots(at)), 1)) not in shared:
                shared[columns] = _new_work(self.plan, columns)
            self._work.append(shared[columns])

    def move_classes(self, target: int, former: Array) -> None:
        super().move_classes(target, former)
        history = self._histories[target]
        self._histories[target] = history._replace(beliefs=select_slots(history.beliefs, former))

    def drop_class(self, target: int, slot: int) -> None:
        super().drop_class(target, slot)
        beliefs, losses, _ = self._histories[target]
        beliefs[:, :, slot] = 0.0
        # What is left of the base rate rests on the other classes' labels alone.
        left = beliefs[:, BASE_RATE].sum(axis=1)
        beliefs[:, BASE_RATE] /= np.where(left > 0, left, 1.0)[:, None]
        losses[:, SEEN] *= left

    def settle(self, samples: int, next_cut: int) -> bool:
        slots = slots_for(next_cut)
        for at, (beliefs, losses, saves) in enumerate(self._histories):
            beliefs = _grown(beliefs, slots, *beliefs.shape[1:])
            self._histories[at] = History(beliefs, _grown(losses, slots, losses.shape[1]), saves)
        if (
            learns := samples >= MIN_SAMPLES
            and len(self.plan.layout.names) > 1
            and not self.plan.layout.cosine
        ):
            self._metric.step()
        return learns

    def measure(self, units: Units, scales: Scales) -> DistanceParams:
        layout = self.plan.layout
        scale = np.where(units.discrete, 0.0, units.multiplier * layout.weights)
        gains, directions = self._metric.split(scale[layout.owners[: layout.numbers]])
        self._basis = make_basis(layout, scales)
        self._geometry = build_distance(layout, units, gains, directions)
        return self._geometry

    @property
    def gains(self) -> Array:
        return self._metric.weights

    def horizon(self, size: int) -> int:
        lengths = np.minimum(self.plan.probes.horizons, size)
        return round(float(np.prod(lengths ** self._skills[0].horizon)))

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "histories": [[part.copy() for part in each] for each in self._histories],
            "skills": [[part.copy() for part in each] for each in self._skills],
            "metric": self._metric.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._histories = [History._make(map(np.array, each)) for each in state["histories"]]
        self._skills = [Skills._make(map(np.array, each)) for each in state["skills"]]
        self._metric.restore(state["metric"])
