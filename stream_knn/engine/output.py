"""The columns that a batch's predictions are written into."""

from typing import Any, NamedTuple

import numpy as np

from stream_knn.alert import Alerts, Timing
from stream_knn.arrays import Array, grown
from stream_knn.batch import Rejection
from stream_knn.engine.context import EngineContext
from stream_knn.prediction import (
    FEATURE_FLAGS,
    Answer,
    ClassNames,
    Moment,
    PredictionCounts,
    Predictions,
    TargetColumns,
)
from stream_knn.structs import Structs


class NeighborOutput(NamedTuple):
    """What kernels write for each prediction, whatever the targets are; see `Predictions`."""

    counts: Structs[PredictionCounts]
    flags: Array
    support: Array
    distances: Array
    labels: Array
    """float64 [targets, predictions, listed]"""
    slots: Array
    """int64, the same: a class target's labels as slots, with NONE where there is none."""


class TargetOutput(NamedTuple):
    """What an estimator writes for one target; see `TargetColumns`."""

    answers: Structs[Answer]
    shares: Array
    counts: Structs[PredictionCounts]
    flags: Array


class TimedOutput(NamedTuple):
    """What the survival model writes. A target's own columns are rows of these."""

    answers: Any
    """`Answer` [targets, predictions]"""
    timings: Any
    """`Timing`, the same."""
    shares: Array
    """float64 [targets, predictions, planes, 2], for the deadlines."""


class OutputBuffers:
    def __init__(self, context: EngineContext, count: int) -> None:
        model, features = context.config.model, context.encoding.names
        shape = len(context.targets), count, model.listed
        self.neighbors = neighbors = NeighborOutput(
            PredictionCounts.empty(count),
            np.empty((count, FEATURE_FLAGS + len(features)), np.uint8),
            np.empty(count),
            np.empty(shape[1:]),
            np.empty(shape),
            np.empty(shape, np.int64),
        )
        planes = *shape[:2], 1 + model.adaptive
        self.timed = timed = TimedOutput(
            Answer.empty(*shape[:2]), Timing.empty(*shape[:2]), np.empty((*planes, 2))
        )
        self.no_alerts = Alerts.none()
        self._columns = [
            TargetColumns(
                [] if target.is_class else None,
                neighbors.counts["class_list"],
                timed.answers[at],
                timed.shares[at] if target.kind == "deadline" else np.empty((*planes[1:], 0)),
                (neighbors.slots if target.is_class else neighbors.labels)[at],
                timed.timings[at] if target.kind == "deadline" else None,
            )
            for at, target in enumerate(context.targets)
        ]
        self.targets = [
            TargetOutput(each.answers, each.shares, neighbors.counts, neighbors.flags)
            for each in self._columns
        ]
        self._entered: list[ClassNames | None] | None = None
        self._lists = 0
        self.predictions = Predictions(
            np.empty(count, np.int64),
            np.empty(count, object),
            Moment.empty(count),
            None,
            dict(zip(context.config.targets, self._columns, strict=True)),
            np.empty(shape[1:], object),
            neighbors.distances,
            neighbors.support,
            neighbors.flags,
            neighbors.counts,
            features,
            model.adaptive,
            [],
            self.no_alerts,
            context.digest,
        )

    def enter(self, classes: list[ClassNames | None], if_none: bool = False) -> int:
        """Make room for answers in a model's classes, and return the number of their list."""
        if classes is not self._entered and not (if_none and self._lists):
            self._entered = classes
            self._lists += 1
            for at, (columns, names) in enumerate(zip(self._columns, classes, strict=True)):
                if columns.classes is not None and names is not None:
                    columns.classes.append(names)
                    if len(names.slots) > columns.shares.shape[-1]:
                        shape = (*columns.shares.shape[:-1], len(names.slots))
                        columns.shares = grown(columns.shares, shape)
                        self.targets[at] = self.targets[at]._replace(shares=columns.shares)
        return self._lists - 1

    def refuse(self, row: int, cause: str) -> None:
        self.predictions.refused.append(Rejection(row, cause))

    def clear(self) -> None:
        """Make ready to be written again."""
        self.predictions.refused = []
        if self._lists > 1:
            self._entered, self._lists = None, 0
            for columns in self._columns:
                columns.classes = None if columns.classes is None else []
