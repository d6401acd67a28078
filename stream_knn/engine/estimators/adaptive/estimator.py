"""Owns the adaptive estimator's state, for each target of one model."""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import Classes
from stream_knn.engine.context import EngineContext
from stream_knn.engine.estimators.adaptive import drift, prequential
from stream_knn.engine.estimators.adaptive.checkpoints import checkpoints_for
from stream_knn.engine.estimators.adaptive.nca import OnlineNCA
from stream_knn.engine.estimators.adaptive.parts import TargetParts
from stream_knn.engine.estimators.base import Estimator
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.stats import DriftEvent
from stream_knn.features.distance import DistanceParams, Units
from stream_knn.features.scaling import Scales
from stream_knn.jit.basics import NONE
from stream_knn.window import WindowColumns


class AdaptiveEstimator(Estimator):
    def __init__(self, context: EngineContext, classes: Classes, key: str | None) -> None:
        super().__init__(context, classes)
        self._key = key
        self._nca = OnlineNCA(context.encoding, context.config.model.projection)
        self._begin_parts()

    def _begin_parts(self) -> None:
        columns = [max(len(each.class_rates), 1) for each in self.targets]
        self._parts = [TargetParts(self.context.encoding, each) for each in columns]

    def predict_and_update(self, samples: WindowColumns, count: int, output: OutputBuffers) -> int:
        searches, rooms, drifts = self.context.searches, self.context.forecast_scratch, 0
        for at, target in enumerate(self.targets):
            if (columns := len(target.class_rates) or 1) not in rooms:
                rooms[columns] = prequential.new_scratch(searches, columns)
            room, model, out = rooms[columns], self._parts[at].model[:], output.targets[at][:]
            if found := prequential.predict_and_update(
                samples[:], searches[:], count, target[:], model, self._distance, room[:], out
            ):
                self._report_drift(samples, room.collapses[:count])
                drifts += found
        return drifts

    def _report_drift(self, samples: WindowColumns, collapses: Array) -> None:
        searches = self.context.searches
        for search in np.flatnonzero(collapses != NONE):
            request: Any = searches.requests[search]
            seq, learned = int(request["evaluates"]), int(request["learned"])
            time = float(samples.headers["known_at"][seq - samples.base])
            moved = drift.moved_features(self.context.encoding, samples, request["start"], seq)
            horizon = int(searches.horizons[collapses[search]])
            event = DriftEvent(self._key, learned, time if time > -np.inf else None, horizon, moved)
            self.context.drift_events.append((event, None))

    def move_classes(self, target: int, former: Array) -> None:
        super().move_classes(target, former)
        self._parts[target].move_classes(former)

    def drop_class(self, target: int, slot: int) -> None:
        super().drop_class(target, slot)
        self._parts[target].drop_class(slot)

    def refresh(self, samples: int, next_refresh: int) -> bool:
        for parts in self._parts:
            parts.reserve(checkpoints_for(next_refresh))
        return self._nca.step(samples)

    def build_distance(self, units: Units, scales: Scales) -> DistanceParams:
        for parts in self._parts:
            parts.call("rescale", self.context.encoding, scales)
        metric = self._nca.predict(units)
        self._distance = self._nca.gradient[:], metric[:]
        return metric

    @property
    def gains(self) -> Array:
        return self._nca.weights

    def horizon(self, size: int) -> int:
        lengths = np.minimum(self.context.searches.horizons, size)
        return drift.latest_horizon(self._parts[0].state_of(drift), lengths)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "parts": [each.state() for each in self._parts],
            "nca": self._nca.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._begin_parts()
        for parts, saved in zip(self._parts, state["parts"], strict=True):
            parts.restore(saved)
        self._nca.restore(state["nca"])
