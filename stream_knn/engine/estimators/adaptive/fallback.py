"""Falls back on the whole window for a query that only older samples resemble.

When classes come in long runs, as in a table sorted by its label, the recent samples predict
perfectly and all that is learned favors them. They say nothing about a query from elsewhere. If the
whole window's nearest neighbors have a good record, they answer it instead. This is for classes.
"""

import math
from typing import Final, NamedTuple

from stream_knn.arrays import Array
from stream_knn.engine.context import MAX_HORIZONS
from stream_knn.engine.estimators.adaptive.forecast import DISCOUNT, NEAR, Forecast, ForecastItem
from stream_knn.engine.estimators.adaptive.stacking import MIX_DOUBT
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.structs import Struct, Structs

_RANK: Final = 2  # the neighbor whose distance is compared
_MEMORY: Final = 100  # labels
# A query strays from a horizon at this many mean deviations below the usual closeness.
_STRAYS_AT: Final = 3.0
_SHARPNESS: Final = 4.0  # of the switch, for each mean deviation
_LEAST_DEVIATION: Final = 0.02
# The fallback is wholly trusted up to this share of the baseline's loss, and not from twice that.
_GOOD_RECORD: Final = 0.25


class UsualCloseness(Struct):
    mean: float
    deviation: float


class State(NamedTuple):
    usual: Structs[UsualCloseness]
    """[MAX_HORIZONS]"""


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(UsualCloseness.new(MAX_HORIZONS))


@inline
def _closeness(distances: Array, horizon: int) -> float:
    """How near a horizon's neighbors are beside the whole window's, from 0 to 1."""
    ratio: float = distances[-1, _RANK] / distances[horizon, _RANK]
    return ratio if ratio == ratio else 1.0


@spliced
def _share(state: State, item: ForecastItem, distances: Array) -> float:
    """The fallback's share of the answer."""
    trust = 2 - item.near_loss * (1 - DISCOUNT) / (_GOOD_RECORD * item.baseline_loss + 1e-9)
    if trust <= 0:
        return 0.0
    furthest = 0.0
    for horizon in range(len(distances) - 1):
        usual = state.usual[horizon]
        shortfall = usual.mean - _closeness(distances, horizon)
        furthest = max(furthest, shortfall / (usual.deviation + _LEAST_DEVIATION))
    return min(trust, 1.0) / (1 + math.exp(_SHARPNESS * (_STRAYS_AT - furthest)))


@helper
def predict(state: State, forecast: Forecast) -> None:
    item, horizons, known = forecast.item, len(forecast.votes), 0
    if not item.is_class:
        return
    share = _share(state, item, forecast.distances)
    for at, column in enumerate(forecast.columns):
        column.combined += share * (forecast.votes[-1, NEAR, at] - column.combined)
        column.vote += share * (forecast.votes[-1, NEAR, at] - column.vote)
        known += column.is_known
    # No class is ever ruled out.
    doubt = max(1 / (forecast.then.seen + 3), share * MIX_DOUBT)
    for column in forecast.columns:
        column.combined += doubt * (1 / known - column.combined) * column.is_known
    for horizon in range(horizons):
        item.horizon_shares[horizon] += share * (
            (horizon == horizons - 1) - item.horizon_shares[horizon]
        )


@helper
def update(state: State, forecast: Forecast) -> None:
    seen = forecast.now.seen
    step = 1 / min(seen + 1, _MEMORY)
    for horizon in range(len(forecast.distances) - 1):
        usual = state.usual[horizon]
        surprise = _closeness(forecast.distances, horizon) - usual.mean
        usual.mean += step * surprise
        usual.deviation += step * (abs(surprise) * (seen > 0) - usual.deviation)
