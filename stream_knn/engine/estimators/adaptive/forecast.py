"""One forecast as it passes through the parts of the model, each of which fills in its fields.

A forecast has a *column* for each class of its target, or one column for a number.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.context import MAX_HORIZONS
from stream_knn.engine.estimators.class_target import brier
from stream_knn.engine.estimators.conformal import Band
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline
from stream_knn.structs import Struct, Structs

# Each horizon has an expert for each of these counts of neighbors.
KS: Final = (1, 4, 12, 32)
# Places in `KS`.
NEAR: Final = 1
WIDER: Final = 2
WIDEST: Final = 3
# Recent losses remember about 50 samples, so a sudden change takes over within a few dozen.
DISCOUNT: Final = 0.98

STACKER_INPUTS: Final = 5
PLAIN_VOTES: Final = 3
_MAX_RESIDUAL: Final = 3.0  # spreads
_ORDINARY_MISSES: Final = 3.0  # a miss of so many usual errors has half the greatest loss


class ForecastColumn(Struct):
    is_known: bool
    """Whether the class had been learned when the query came."""
    prior: float
    """From `base_rate`: the class's smoothed rate or the number's mean, as of the query."""
    base_now: float
    """The same as of now, and not smoothed."""
    mix: float
    """From `experts`: the exponentially weighted mix of all the votes."""
    average: float
    """The average of the long horizons' widest votes."""
    linear: float
    linear_level: float
    """From `linear`: its offset from the prior, and the recent mean of that."""
    inputs: Array = np.zeros(STACKER_INPUTS)
    stacked: float
    """From `stacking`."""
    offsets: Array = np.zeros(PLAIN_VOTES)
    anchored: float
    """From `anchor`."""
    combined: float
    """From `overrule` and `fallback`: a class's probability, or a number yet to be bounded."""
    vote: float
    """What the neighbors alone say."""


class ForecastItem(Struct):
    """What all the columns share."""

    is_class: bool
    is_first_target: bool
    horizons: Array = np.zeros(MAX_HORIZONS, np.int64)
    version: int
    """Of the window, when the query came."""
    checkpoint: int
    """The state that is to predict; see `checkpoints`."""
    lag: float
    """The mean count of samples learned between a query and its label."""
    baseline_loss: float
    median: float
    """For a number: that of the whole window's nearest labels."""

    horizon_shares: Array = np.zeros(MAX_HORIZONS)
    """Each horizon's share of `vote`."""
    first_long: int
    """The shortest horizon in the long-horizon average."""
    near_loss: float
    """The discounted loss of the whole window's NEAR expert."""
    mix_weight: float
    average_weight: float
    """The stacker's coefficients for the two."""

    # The rest is set only once there is a label.
    truth: float
    retracted: int
    """The class that `truth` corrects."""
    error: float
    """For a number: the size of an ordinary miss."""
    shift: float
    """For a number: what its answer added to the center, so as to aim at the median."""
    losses: Array = np.zeros((MAX_HORIZONS, len(KS)))
    """Each expert's loss on the label."""
    collapsed_to: int
    """From `drift`: the horizon that the trusted one just collapsed to, or NONE."""


class LabelSummary(Struct):
    """What every part may know of a target's labels. There is one for each checkpoint."""

    seen: float
    spread: float
    """For a number: the mean absolute deviation."""
    lag: float
    band: Band


class Forecast(NamedTuple):
    item: ForecastItem
    columns: Structs[ForecastColumn]
    point: Array
    """The scalars of the point that was searched for."""
    labels: Array
    """float64 [horizons, k]: its neighbors' labels or NaN. The last horizon is the whole window."""
    distances: Array
    votes: Array
    """float64 [horizons, len(KS), columns], from `experts`."""
    then: LabelSummary
    """As of the query."""
    now: LabelSummary


@inline
def in_spreads(difference: float, spread: float) -> float:
    return clip(difference / spread, _MAX_RESIDUAL) if spread else 0.0


@inline
def residual_of(item: ForecastItem, column: int, predicted: float, spread: float) -> float:
    """What one column missed the label by. For a number this is in spreads, and clipped."""
    if item.is_class:
        return (column == item.truth) - predicted
    return in_spreads(item.truth - predicted, spread)


@inline
def correction_of(item: ForecastItem, column: int) -> float:
    """What the correction of a class label adds to a column's residual."""
    return 1.0 * (column == item.truth) - (column == item.retracted)


@inline
def loss_of(item: ForecastItem, predicted: Array) -> float:
    """The loss of a figure for each column, from 0 to 1."""
    if item.is_class:
        return brier(predicted, int(item.truth))
    miss: float = abs(predicted[0] - item.truth)
    return miss / (miss + _ORDINARY_MISSES * item.error) if miss else 0.0


@helper
def softmax(scores: Array) -> None:
    highest, total = -np.inf, 0.0
    for score in scores:
        highest = max(highest, score)
    for at in range(len(scores)):
        scores[at] = math.exp(scores[at] - highest)
        total += scores[at]
    for at in range(len(scores)):
        scores[at] /= total
