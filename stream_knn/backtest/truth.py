"""Labels as numbers that predictions can be scored against."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch
from stream_knn.config import Config
from stream_knn.engine.derived_labels import resolve_labels, target_units

# More than a model holds at once. Items of any further class are not scored.
_MAX_SCORED_CLASSES: Final = 1024


class Truth:
    def __init__(self, config: Config) -> None:
        self._targets, self._units = list(config.targets.values()), target_units(config)
        self.classes: list[dict[str, int]] = [
            {"0": 0, "1": 1} if target.kind == "deadline" else {} for target in self._targets
        ]
        """For each target, the position of each class."""

    def of(self, batch: Batch) -> Array:
        """[n, targets]: each row's own label as a number or a class's position, else NaN."""
        truth = np.empty((len(batch), len(self._targets)))
        for at, target in enumerate(self._targets):
            labels, is_text = batch.labels[at], target.kind == "class"
            truth[:, at] = self._positions(labels.tolist(), self.classes[at]) if is_text else labels
        resolve_labels(self._units, batch.starts, truth)
        return truth

    def _positions(self, labels: list[str | None], classes: dict[str, int]) -> Array:
        for label in dict.fromkeys(labels):
            if label is not None and len(classes) < _MAX_SCORED_CLASSES:
                classes.setdefault(label, len(classes))
        return np.fromiter(map(classes.get, labels), np.float64, len(labels))  # type: ignore[arg-type]
