"""Derives the label to learn. That of a deadline or a duration is given as a time."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.config.base import SECONDS
from stream_knn.jit.compile import inline, kernel

# A target's unit is one of these two or, for a duration, the seconds in its unit.
PLAIN: Final = 0.0
DEADLINE: Final = -1.0


def target_units(config: Config) -> Array:
    """float64 [targets]"""
    units = {"deadline": DEADLINE, "class": PLAIN, "number": PLAIN}
    targets = config.targets.values()
    return np.array([units.get(target.kind, SECONDS[target.unit or "s"]) for target in targets])


@inline
def resolve_label(unit: float, start: float, label: float) -> float:
    """`start` is the due time of a deadline, or the beginning of a duration."""
    if unit == PLAIN:
        return label
    elapsed = label - start
    if unit == DEADLINE:
        return 1.0 * (elapsed > 0) if elapsed == elapsed else np.nan
    return elapsed / unit


@kernel
def resolve_labels(units: Array, starts: Array, labels: Array) -> None:
    """Resolve `labels` in place. Both it and `starts` are float64 [n, targets]."""
    for row in range(len(labels)):
        for target, unit in enumerate(units):
            labels[row, target] = resolve_label(unit, starts[row, target], labels[row, target])
