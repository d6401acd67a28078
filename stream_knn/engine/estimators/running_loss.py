"""A target's recent loss beside a baseline's, and what else is kept about its labels."""

from typing import Final

import numpy as np

from stream_knn.jit.compile import inline
from stream_knn.structs import Struct

LOSS_MEMORY: Final = 1000  # labels


class TargetStats(Struct):
    scored: int
    loss: float
    baseline_loss: float

    # The rest is for a number.
    mean: float
    lowest: float = np.inf
    highest: float = -np.inf
    """The range of its labels, rounded outward."""
    spike: float
    last_spike: float
    """How far a label may differ where most are equal; see `check_level`."""
    level_since: int
    """The sample at which the adaptive model's mean last began again."""


@inline
def count_loss(stats: TargetStats, loss: float, baseline_loss: float) -> float:
    """Take in one label's losses. Returns the step for any other running mean of the labels."""
    stats.scored += 1
    step = 1 / min(stats.scored, LOSS_MEMORY)
    stats.loss += step * (loss - stats.loss)
    stats.baseline_loss += step * (baseline_loss - stats.baseline_loss)
    return step
