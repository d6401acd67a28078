"""Lets the experts' mix overrule the fitted figure, which is slow to follow a sudden change.

It also settles what the neighbors alone say: the mix and the long-horizon average, in the
proportion that the stacker gives them.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.checkpoints import NOW
from stream_knn.engine.estimators.adaptive.forecast import DISCOUNT, Forecast, loss_of
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import helper, inline

# The mix has half the say once its discounted loss is lower by this much.
_DECISIVE_LEAD: Final = 2.0
# The fitted figure earns its say, and has half of it after this many labels.
_TRIAL: Final = 20
_LEAST_WEIGHT: Final = 0.01  # since a coefficient can be negative


class State(NamedTuple):
    leads: Array
    """float64 [checkpoints]: how much better than the anchored figure the mix has lately done."""


CHECKPOINTED = ("leads",)


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(np.zeros(1))


@helper
def predict(state: State, forecast: Forecast) -> None:
    item, horizons = forecast.item, len(forecast.votes)
    overruled = 1 / (1 + math.exp(2 * (_DECISIVE_LEAD - state.leads[item.checkpoint])))
    overruled = max(overruled, 1 / (1 + (forecast.then.seen / _TRIAL) ** 2))
    if not (item.is_class or forecast.then.spread):  # the stacker has no unit to weigh inputs in
        overruled = 1.0
    mix, average = max(item.mix_weight, _LEAST_WEIGHT), max(item.average_weight, _LEAST_WEIGHT)
    averaged = (1 - overruled) * average / (mix + average)
    for column in forecast.columns:
        column.combined = column.mix + (1 - overruled) * (column.anchored - column.mix)
        column.vote = column.mix + averaged * (column.average - column.mix)
    for horizon in range(horizons):
        share = (horizon >= item.first_long) / (horizons - item.first_long)
        item.horizon_shares[horizon] += averaged * (share - item.horizon_shares[horizon])


@helper
def update(state: State, forecast: Forecast) -> None:
    """Labels that are in flight together tell of the same change, so each counts for less."""
    item = forecast.item
    lead = loss_of(item, forecast.columns["anchored"]) - loss_of(item, forecast.columns["mix"])
    state.leads[NOW] = DISCOUNT * state.leads[NOW] + lead / (1 + item.lag * (1 - DISCOUNT))


@inline
def restart(state: State, forecast: Forecast) -> None:
    state.leads[NOW] = 0.0
