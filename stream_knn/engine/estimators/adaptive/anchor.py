"""Pulls the stacker's figure toward plain votes of the whole window, as far as they earn it.

Where labels are late, the stacker must be slow to move, since it weighs what is recent against
what is old, and labels in flight together err together. Left at that, it would lose to plain
nearest neighbors wherever those are nearly exact. How far to trust the nearest few is a question
about each item and not about its time, so it can be learned at full speed however late the labels
are.

The weights are a convex combination, fitted by least squares with forgetting (stacked regression,
after Breiman). For a number, the residual's sign stands in for it, which fits the absolute error.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.forecast import (
    NEAR,
    PLAIN_VOTES,
    WIDER,
    WIDEST,
    Forecast,
    LabelSummary,
    correction_of,
)
from stream_knn.engine.estimators.label_level import LEVEL_LABELS, TINY
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import helper, inline
from stream_knn.structs import Struct, Structs

# The plain votes: of the nearest 4, of the nearest 12, and a steadier one. For a number that is the
# median of those 12, and for a class the vote of the nearest 32.
_NEAR_VOTE: Final = 0
_WIDER_VOTE: Final = 1
_STEADIEST_VOTE: Final = 2

_MEMORY: Final = 5000  # labels
# A young model remembers only this share of its labels: it has changed much since the first ones.
_YOUNG_MEMORY: Final = 0.5
# A pull stays at zero until its slope is this many standard deviations of its vote's offsets.
_THRESHOLD: Final = 0.1
# Labels of one lag's span may all err together, as after a change. So until there have been several
# spans of them, the pulls stay near these.
_CAUTIOUS: Final = (0.3, 0.3, 0.0)
_CAUTIOUS_LAGS: Final = 3.0
_RIDGE: Final = 1.0  # labels
# The stacker keeps some say, so that no class is ever ruled out.
_MAX_PULL: Final = 0.98
_FARTHEST: Final = 4.0  # usual errors; votes that disagree by more are scaled down to this
_HEAVIEST: Final = 100.0  # labels that one may count for


class AnchorFit(Struct):
    """The normal equations and their solution. An *offset* is a plain vote less the stacked."""

    products: Array = np.zeros((PLAIN_VOTES, PLAIN_VOTES))
    """Of the offsets with one another."""
    response: Array = np.zeros(PLAIN_VOTES)
    """Of the offsets with what the stacker missed by."""
    pulls: Array = np.zeros(PLAIN_VOTES)


class State(NamedTuple):
    fit: Structs[AnchorFit]


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(AnchorFit.new())


@helper
def predict(state: State, forecast: Forecast) -> None:
    votes, item = forecast.votes[-1], forecast.item
    for at, column in enumerate(forecast.columns):
        offsets, column.anchored = column.offsets, column.stacked
        offsets[_NEAR_VOTE] = votes[NEAR, at] - column.stacked
        offsets[_WIDER_VOTE] = votes[WIDER, at] - column.stacked
        offsets[_STEADIEST_VOTE] = (
            votes[WIDEST, at] if item.is_class else item.median
        ) - column.stacked
        for vote in range(PLAIN_VOTES):
            column.anchored += state.fit[0].pulls[vote] * offsets[vote]


@helper
def update(state: State, forecast: Forecast) -> None:
    fit, item, caution = state.fit[0], forecast.item, _caution(forecast.now)
    kept = 1 - 1 / min(1 + _YOUNG_MEMORY * forecast.now.seen, _MEMORY)
    for vote in range(PLAIN_VOTES):
        fit.response[vote] *= kept
        for other in range(PLAIN_VOTES):
            fit.products[vote, other] *= kept
    for at, column in enumerate(forecast.columns):
        if item.is_class:
            unit, residual = 1.0, (at == item.truth) - column.anchored
        else:
            unit, residual = (
                max(item.error, TINY),
                np.sign(item.truth - column.anchored - item.shift),
            )
        offsets, scale, response = column.offsets, unit, (1 - caution) * residual
        for vote in range(PLAIN_VOTES):
            scale = max(scale, abs(offsets[vote]) / _FARTHEST)
        for vote in range(PLAIN_VOTES):
            aim = fit.pulls[vote] + caution * (_CAUTIOUS[vote] - fit.pulls[vote])
            response += aim * offsets[vote] / scale
        # An absolute error grows with the offsets, so large ones must not count as small.
        weight = min(scale / unit, _HEAVIEST)
        for vote in range(PLAIN_VOTES):
            offset = weight * offsets[vote] / scale
            fit.response[vote] += offset * response
            for other in range(PLAIN_VOTES):
                fit.products[vote, other] += offset * offsets[other] / scale
    _descend(fit)


@helper
def retract(state: State, forecast: Forecast) -> None:
    fit, trust = state.fit[0], 1 - _caution(forecast.now)
    for at, column in enumerate(forecast.columns):
        for vote in range(PLAIN_VOTES):
            fit.response[vote] += trust * (column.offsets[vote] * correction_of(forecast.item, at))
    _descend(fit)


_UNFITTED: Final = AnchorFit.new()


@inline
def restart(state: State, forecast: Forecast) -> None:
    """Begin again, as if the newest labels had all favored a plain vote."""
    state.fit[0] = _UNFITTED[0]
    fit = state.fit[0]
    fit.products[_WIDER_VOTE, _WIDER_VOTE] = fit.response[_WIDER_VOTE] = LEVEL_LABELS
    fit.pulls[_WIDER_VOTE] = _MAX_PULL


@inline
def _caution(now: LabelSummary) -> float:
    return (now.lag / (now.lag + (now.seen + 1) / _CAUTIOUS_LAGS)) ** 2


@inline
def _slope(fit: AnchorFit, vote: int) -> float:
    slope: float = fit.response[vote] - _RIDGE * fit.pulls[vote]
    slope -= _THRESHOLD * math.sqrt(fit.products[vote, vote])
    for other in range(PLAIN_VOTES):
        slope -= fit.products[vote, other] * fit.pulls[other]
    return slope


@helper
def _descend(fit: AnchorFit) -> None:
    """One sweep of coordinate descent: from the stacker to each vote, and from vote to vote."""
    pulls, products = fit.pulls, fit.products
    for vote in range(PLAIN_VOTES):
        spare = _MAX_PULL - pulls[_NEAR_VOTE] - pulls[_WIDER_VOTE] - pulls[_STEADIEST_VOTE]
        move = _slope(fit, vote) / (products[vote, vote] + _RIDGE)
        pulls[vote] += max(min(move, spare), -pulls[vote])
        other = (vote + 1) % PLAIN_VOTES
        curvature = (
            products[vote, vote] + products[other, other] - 2 * products[vote, other] + 2 * _RIDGE
        )
        move = (_slope(fit, vote) - _slope(fit, other)) / curvature
        move = max(min(move, pulls[other]), -pulls[vote])
        pulls[vote] += move
        pulls[other] -= move
