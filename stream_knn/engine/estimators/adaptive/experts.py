"""The experts: for each horizon, the votes of its nearest 1, 4, 12 and 32 samples.

A vote is a share for each class or, for a number, one mean. Nearer neighbors count for more, by
rank, so that distances of any scale give the same vote. The votes are combined in two ways:

- The *mix* weighs every expert exponentially by its recent loss (Hedge, with discounting), so it
  follows a sudden change.
- The *average* of the long horizons' widest votes has nothing to learn, so it cannot overfit.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.context import MAX_HORIZONS
from stream_knn.engine.estimators.adaptive.checkpoints import NOW
from stream_knn.engine.estimators.adaptive.forecast import (
    DISCOUNT,
    KS,
    NEAR,
    WIDEST,
    Forecast,
    loss_of,
)
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import fill
from stream_knn.jit.compile import helper, spliced

# An expert's weight falls by e for each 1 / _EAGERNESS of discounted loss that it is behind.
_EAGERNESS: Final = 2.0
_NEGLIGIBLE: Final = 12.0  # e to the minus this is no weight at all
# The average leaves out the horizons that are hardly longer than the widest vote, and those that
# are old news by the time labels come, at this share of the lag.
_SHORTEST_LONG: Final = 128
_LAGS: Final = 0.75


class State(NamedTuple):
    losses: Array
    """float64 [checkpoints, MAX_HORIZONS, len(KS)]: each expert's discounted loss."""


CHECKPOINTED = ("losses",)


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(np.zeros((1, MAX_HORIZONS, len(KS))))


@spliced
def _cast_vote(labels: Array, k: int, is_class: bool, vote: Array) -> float:
    """Weigh the j-th of the first k labels by k - j. Returns the total, which `vote` is times."""
    fill(vote, 0.0)
    weight, total, summed = k, 0.0, 0.0  # a number's sum stays in a register
    for label in labels:
        if label == label:
            if is_class:
                vote[np.uint64(label)] += weight
            else:
                summed += weight * label
            total += weight
            weight -= 1
            if not weight:
                break
    vote[0] += summed
    return total


@helper
def predict(state: State, forecast: Forecast) -> None:
    """The whole window must have a label. A horizon with none votes as the next longer one does."""
    item, votes, losses = forecast.item, forecast.votes, state.losses[forecast.item.checkpoint]
    horizons, lowest = len(votes), np.inf
    for horizon in range(horizons - 1, -1, -1):
        for each in range(len(KS)):
            vote, lowest = votes[horizon, each], min(lowest, losses[horizon, each])
            total = _cast_vote(forecast.labels[horizon], KS[each], item.is_class, vote)
            for at in range(len(vote)):
                vote[at] = vote[at] / total if total else votes[horizon + 1, each, at]

    first, shortest = 0, max(_SHORTEST_LONG, _LAGS * item.lag)
    while first < horizons - 1 and item.horizons[first] < shortest:
        first += 1
    item.first_long, item.near_loss = first, losses[horizons - 1, NEAR]

    for column in forecast.columns:
        column.mix = column.average = 0.0
    weights = 0.0
    for horizon in range(horizons):
        item.horizon_shares[horizon] = 0.0
        for each in range(len(KS)):
            behind = _EAGERNESS * (losses[horizon, each] - lowest)
            if behind < _NEGLIGIBLE:
                weight = math.exp(-behind)
                weights += weight
                item.horizon_shares[horizon] += weight
                for at in range(len(forecast.columns)):
                    forecast.columns[at].mix += weight * votes[horizon, each, at]
    for at, column in enumerate(forecast.columns):
        column.mix /= weights
        for horizon in range(first, horizons):
            column.average += votes[horizon, WIDEST, at] / (horizons - first)
    for horizon in range(horizons):
        item.horizon_shares[horizon] /= weights


@helper
def update(state: State, forecast: Forecast) -> None:
    losses, item = state.losses[NOW], forecast.item
    for horizon in range(len(forecast.votes)):
        for each in range(len(KS)):
            loss = item.losses[horizon, each] = loss_of(item, forecast.votes[horizon, each])
            losses[horizon, each] = DISCOUNT * losses[horizon, each] + loss
