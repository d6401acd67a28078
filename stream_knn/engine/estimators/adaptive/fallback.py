"""Notices a query that only older samples resemble.

When classes come in long runs, as in a table sorted by its label, the recent samples predict
perfectly and all that is learned favors them. They say nothing about a query from elsewhere. If the
whole window's nearest neighbors have a good record, they answer it instead.
"""

import math
from typing import Final

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.experts import DISCOUNT, PER_HORIZON
from stream_knn.jit.compile import helper, inline

FALLBACK: Final = 1 - PER_HORIZON  # the expert: the whole window's nearest four
_RANK: Final = 2  # the neighbor whose distance is compared
_MEMORY: Final = 100
# A query strays from a horizon at this many mean deviations below the usual closeness.
_STRAYS_AT: Final = 3.0
_LEAST_DEVIATION: Final = 0.02
# The fallback is wholly trusted up to this share of the baseline's loss, and not from twice that.
_GOOD_RECORD: Final = 0.25

# Rows of `usual` [2, horizons].
_MEAN: Final = 0
_DEVIATION: Final = 1


@inline
def _closeness(distances: Array, horizon: int) -> float:
    """How near a horizon's neighbors are beside the whole window's, from 0 to 1."""
    ratio: float = distances[-1, _RANK] / distances[horizon, _RANK]
    return ratio if ratio == ratio else 1.0


@helper
def strayness(usual: Array, distances: Array, loss: float, baseline_loss: float) -> float:
    """The fallback's share of the answer, given its discounted `loss`."""
    trust = 2 - loss * (1 - DISCOUNT) / (_GOOD_RECORD * baseline_loss + 1e-9)
    if trust <= 0:
        return 0.0
    furthest = 0.0
    for horizon in range(len(distances) - 1):
        shortfall = usual[_MEAN, horizon] - _closeness(distances, horizon)
        furthest = max(furthest, shortfall / (usual[_DEVIATION, horizon] + _LEAST_DEVIATION))
    return min(trust, 1.0) / (1 + math.exp(4 * (_STRAYS_AT - furthest)))


@helper
def note_closeness(usual: Array, distances: Array, seen: float) -> None:
    step = 1 / min(seen + 1, _MEMORY)
    for horizon in range(len(distances) - 1):
        surprise = _closeness(distances, horizon) - usual[_MEAN, horizon]
        usual[_MEAN, horizon] += step * surprise
        usual[_DEVIATION, horizon] += step * (
            abs(surprise) * (seen > 0) - usual[_DEVIATION, horizon]
        )
