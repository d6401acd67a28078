"""The prior that the other parts start from: each class's running rate, or a number's mean.

This part learns last, since the others learn against it. So `prequential.py` calls its
updates, and it has no `update` of its own.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.checkpoints import NOW
from stream_knn.engine.estimators.adaptive.forecast import Forecast, LabelSummary
from stream_knn.engine.estimators.label_level import LEVEL_LABELS, OUTLIER, TINY, Level, is_off
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.structs import Structs

_MEMORY: Final = 20_000  # labels
_SPREAD_MEMORY: Final = 2000
_LAG_MEMORY: Final = 2000
_MAX_SEEN: Final = 1e6  # so that dropping a class can still lower it


class State(NamedTuple):
    summaries: Structs[LabelSummary]
    rates: Array
    """float64 [checkpoints, columns]"""


CHECKPOINTED = ("summaries", "rates")
PER_CLASS = ("rates",)


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(LabelSummary.new(), np.zeros((1, columns)))


def drop_class(state: State) -> None:
    """Once a class's rate is zero, what is left rests on the other classes' labels alone."""
    left = state.rates.sum(axis=1)
    state.rates[:] /= np.where(left > 0, left, 1.0)[:, None]
    state.summaries["seen"] *= left


@inline
def smoothed(rate: float, seen: float) -> float:
    """With half a label added, so that no class is ruled out."""
    seen = min(seen, _MEMORY)
    return (rate * seen + 0.5) / (seen + 1)


@helper
def predict(state: State, forecast: Forecast) -> None:
    for at, column in enumerate(forecast.columns):
        rate, column.base_now = state.rates[forecast.item.checkpoint, at], state.rates[NOW, at]
        column.prior = smoothed(rate, forecast.then.seen) if forecast.item.is_class else rate


@spliced
def update_lag(now: LabelSummary, late_by: int) -> None:
    now.lag += (late_by - now.lag) / min(now.seen + 1, _LAG_MEMORY)


@spliced
def update_rates(state: State, truth: float) -> None:
    rates, now = state.rates[NOW], state.summaries[NOW]
    now.seen = min(now.seen + 1, _MAX_SEEN)
    step = 1 / min(now.seen, _MEMORY)
    for column in range(len(rates)):
        rates[column] += step * ((column == truth) - rates[column])


@spliced
def update_mean(state: State, truth: float, level: Level, spike: float) -> bool:
    """Move a number's mean and spread toward a label. True if they begin again from `level`."""
    mean, now = state.rates[NOW], state.summaries[NOW]
    now.seen = min(now.seen + 1, _MAX_SEEN)
    if is_off(now.spread, now.seen, level) and (level.spread or not spike):
        begin_from(state, level)
        return True
    step, surprise = (
        1 / min(now.seen, _MEMORY),
        clip(truth - mean[0], OUTLIER * max(now.spread, spike)),
    )
    mean[0] += step * surprise
    now.spread += (abs(surprise) - now.spread) * max(step, 1 / _SPREAD_MEMORY)
    now.spread *= now.spread > TINY
    return False


@inline
def begin_from(state: State, level: Level) -> None:
    now, state.rates[NOW, 0] = state.summaries[NOW], level.center
    now.spread, now.seen = level.spread, min(now.seen, LEVEL_LABELS)


@helper
def retract(state: State, forecast: Forecast) -> None:
    rates, old = state.rates[NOW], forecast.item.retracted
    moved = min(1 / max(min(forecast.now.seen, _MEMORY), 1), rates[old])
    rates[int(forecast.item.truth)] += moved
    rates[old] -= moved
