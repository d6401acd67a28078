"""The columns that a batch's answers are written into."""

from typing import NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.engine.plan import Plan
from stream_knn.prediction import FEATURE_FLAGS, VOTE, Predictions, TargetColumns


class Sheet(NamedTuple):
    """What kernels write, whatever the targets are; see `Predictions`."""

    flags: Array
    counts: Array
    support: Array
    distances: Array
    labels: Array
    """float64 [targets, answers, listed]"""
    places: Array
    """int64, the same: a class target's labels as positions, with NONE where there is none."""


class Answers:
    __slots__ = ("figures", "predictions", "sheet")

    def __init__(self, plan: Plan, count: int) -> None:
        model, features = plan.config.model, plan.layout.names
        shape = len(plan.classes), count, model.listed
        self.sheet = sheet = Sheet(
            np.empty((count, FEATURE_FLAGS + len(features)), np.uint8),
            np.empty((count, 4), np.int64),
            np.empty(count),
            np.empty(shape[1:]),
            np.empty(shape),
            np.empty(shape, np.int64),
        )
        self.figures, targets = [], {}
        for at, name in enumerate(plan.config.targets):
            classes = plan.class_names[at]
            figures = np.empty((count, VOTE + 1 if classes is None else 1 + 2 * len(classes)))
            labels = sheet.labels if classes is None else sheet.places
            targets[name] = TargetColumns(classes, figures, labels[at])
            self.figures.append(figures)
        self.predictions = Predictions(
            np.empty(count, np.int64),
            np.empty(count, object),
            targets,
            np.empty(shape[1:], object),
            sheet.distances,
            sheet.support,
            sheet.flags,
            sheet.counts,
            features,
            model.adaptive,
            [],
        )
