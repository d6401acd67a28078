"""The columns that a batch's answers are written into."""

from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Rejection
from stream_knn.engine.context import EngineContext
from stream_knn.prediction import (
    CLASS_LIST,
    FEATURE_FLAGS,
    VOTE,
    ClassNames,
    Predictions,
    TargetColumns,
)


class OutputColumns(NamedTuple):
    """What kernels write, whatever the targets are; see `Predictions`."""

    flags: Array
    counts: Array
    support: Array
    distances: Array
    labels: Array
    """float64 [targets, answers, listed]"""
    places: Array
    """int64, the same: a class target's labels as slots, with NONE where there is none."""


class OutputBuffers:
    __slots__ = ("_entered", "_lists", "columns", "predictions", "sheet")

    def __init__(self, plan: EngineContext, count: int) -> None:
        model, features = plan.config.model, plan.layout.names
        shape = len(plan.targets), count, model.listed
        self.sheet = sheet = OutputColumns(
            np.empty((count, FEATURE_FLAGS + len(features)), np.uint8),
            np.empty((count, CLASS_LIST + 1), np.int64),
            np.empty(count),
            np.empty(shape[1:]),
            np.empty(shape),
            np.empty(shape, np.int64),
        )
        self.columns = [
            TargetColumns(
                [] if target.is_class else None,
                sheet.counts[:, CLASS_LIST],
                np.empty((count, 1 if target.is_class else VOTE + 1)),
                (sheet.places if target.is_class else sheet.labels)[at],
            )
            for at, target in enumerate(plan.targets)
        ]
        self._entered: list[ClassNames | None] | None = None
        self._lists = 0
        self.predictions = Predictions(
            np.empty(count, np.int64),
            np.empty(count, object),
            dict(zip(plan.config.targets, self.columns, strict=True)),
            np.empty(shape[1:], object),
            sheet.distances,
            sheet.support,
            sheet.flags,
            sheet.counts,
            features,
            model.adaptive,
            [],
        )

    def enter(self, classes: list[ClassNames | None]) -> int:
        """Make room for answers in a model's classes, and return the number of their list."""
        if classes is not self._entered:
            self._entered = classes
            self._lists += 1
            for columns, names in zip(self.columns, classes, strict=True):
                if columns.classes is not None and names is not None:
                    columns.classes.append(names)
                    if (lack := 1 + 2 * len(names.slots) - columns.figures.shape[1]) > 0:
                        columns.figures = np.pad(columns.figures, ((0, 0), (0, lack)))
        return self._lists - 1

    def refuse(self, row: int, cause: str) -> None:
        self.predictions.refused.append(Rejection(row, cause))

    def clear(self) -> None:
        """Make ready to be written again."""
        self.predictions.refused = []
        if self._lists > 1:
            self._entered, self._lists = None, 0
            for columns in self.columns:
                columns.classes = None if columns.classes is None else []
