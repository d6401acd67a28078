"""The stacker: weighs the experts and the linear model into one calibrated figure.

Each input is an offset from the prior: in log-probability for a class, and in units of the labels'
spread for a number. Their coefficients are fitted by online Newton steps, and held near a plain
average until the record says otherwise. Labels that are in flight together tend to err together, so
the longer labels take, the more evidence it takes to move.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.forecast import (
    STACKER_INPUTS,
    Forecast,
    ForecastColumn,
    correction_of,
    residual_of,
    softmax,
)
from stream_knn.engine.estimators.label_level import WILD
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import fill
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import scratch
from stream_knn.structs import Struct, Structs

# The inputs.
_MIX: Final = 0
_AVERAGE: Final = 1
_LINEAR: Final = 2
_LINEAR_LEVEL: Final = 3
_LOG_PRIOR: Final = 4
# Their coefficients before any label: the long-horizon average and the linear model, half each.
_PLAIN: Final = (0.02, 0.5, 0.5, -0.1, 0.0)

# The share of the prior in a vote, so that a unanimous one is finite evidence.
MIX_DOUBT: Final = 0.04
_AVERAGE_DOUBT: Final = 0.2
_STEP_EVERY: Final = 8  # labels; a step costs more than taking one in
_MEMORY: Final = 30_000  # labels
# The pull toward the plain coefficients weighs as much as this many labels, plus (lag / _STIFF_LAG)
# squared: bursts and the wait for feedback both grow with the lag.
_STIFFNESS: Final = 5.0
_STIFF_LAG: Final = 4.0


class NewtonFit(Struct):
    coefficients: Array = np.array(_PLAIN)
    curvature: Array = np.zeros((STACKER_INPUTS, STACKER_INPUTS))
    gradient: Array = np.zeros(STACKER_INPUTS)
    """Of the log-likelihood, since the last step."""
    pending: int
    """The labels since the last step."""
    stiffness: float
    """At the last step."""


class State(NamedTuple):
    fit: Structs[NewtonFit]


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(NewtonFit.new())


@helper
def predict(state: State, forecast: Forecast) -> None:
    item, coefficients, spread = forecast.item, state.fit[0].coefficients, forecast.then.spread
    scores = scratch(np.float64, len(forecast.columns))
    for at, column in enumerate(forecast.columns):
        inputs, prior = column.inputs, column.prior
        inputs[_LINEAR], inputs[_LINEAR_LEVEL] = column.linear, column.linear_level
        if not item.is_class:
            per_spread = 1 / spread if spread else 0.0
            inputs[_MIX] = (column.mix - prior) * per_spread
            inputs[_AVERAGE] = (column.average - prior) * per_spread
            inputs[_LOG_PRIOR] = scores[at] = 0.0
        elif column.is_known:
            inputs[_MIX] = math.log(column.mix / prior * (1 - MIX_DOUBT) + MIX_DOUBT)
            inputs[_AVERAGE] = math.log(
                column.average / prior * (1 - _AVERAGE_DOUBT) + _AVERAGE_DOUBT
            )
            inputs[_LOG_PRIOR] = scores[at] = math.log(prior)
        else:
            fill(inputs, 0.0)
            scores[at] = -np.inf
        for each in range(STACKER_INPUTS):
            scores[at] += coefficients[each] * inputs[each]
    if item.is_class:
        softmax(scores)
    for at, column in enumerate(forecast.columns):
        column.stacked = scores[at] if item.is_class else column.prior + scores[at] * spread
    item.mix_weight, item.average_weight = coefficients[_MIX], coefficients[_AVERAGE]


@inline
def _add_gradient(fit: NewtonFit, column: ForecastColumn, residual: float) -> None:
    for each in range(STACKER_INPUTS):
        fit.gradient[each] += residual * column.inputs[each]


@helper
def update(state: State, forecast: Forecast) -> None:
    fit, item, columns = state.fit[0], forecast.item, forecast.columns
    # A class that is new, or a wild label among the neighbors, says nothing about the coefficients.
    is_tame = max(abs(columns[0].inputs[_AVERAGE]), abs(columns[0].inputs[_MIX])) < WILD
    if not (columns[int(item.truth)].is_known > 0 if item.is_class else is_tame):
        return
    means = scratch(np.float64, STACKER_INPUTS)
    for each in range(STACKER_INPUTS):
        means[each] = 0.0
        for at in range(len(columns) * item.is_class):
            means[each] += columns[at].stacked * columns[at].inputs[each]
    for at, column in enumerate(columns):
        share = column.stacked if item.is_class else 1.0
        for each in range(STACKER_INPUTS):
            offset = share * (column.inputs[each] - means[each])
            for other in range(STACKER_INPUTS):
                fit.curvature[each, other] += offset * (column.inputs[other] - means[other])
        _add_gradient(fit, column, residual_of(item, at, column.stacked, forecast.then.spread))
    fit.pending += 1
    if fit.pending == _STEP_EVERY:
        _step(fit, _STIFFNESS + (item.lag / _STIFF_LAG) ** 2)


@spliced
def _step(fit: NewtonFit, stiffness: float) -> None:
    """Solve (curvature + stiffness) * move = gradient by Gauss-Jordan elimination, and move."""
    size, fading, move = STACKER_INPUTS, _STEP_EVERY / _MEMORY, fit.gradient
    system = scratch(np.float64, size * size)  # row by row
    # What was fitted before the labels were known to be this late is pulled back as if it had been.
    stiffening = stiffness - fit.stiffness if fit.stiffness else 0.0
    fit.stiffness, fit.pending = stiffness, 0
    for row in range(size):
        move[row] -= (fading * stiffness + stiffening) * (fit.coefficients[row] - _PLAIN[row])
        for other in range(size):
            system[row * size + other] = fit.curvature[row, other] + stiffness * (row == other)
            fit.curvature[row, other] *= 1 - fading
    for pivot in range(size):
        for row in range(size):
            if row != pivot:
                factor = system[row * size + pivot] / system[pivot * size + pivot]
                move[row] -= factor * move[pivot]
                for other in range(size):
                    system[row * size + other] -= factor * system[pivot * size + other]
    for row in range(size):
        fit.coefficients[row] += move[row] / system[row * size + row]
        move[row] = 0.0


@helper
def retract(state: State, forecast: Forecast) -> None:
    item, columns = forecast.item, forecast.columns
    if columns[item.retracted].is_known and columns[int(item.truth)].is_known:
        for at, column in enumerate(columns):
            _add_gradient(state.fit[0], column, correction_of(item, at))


_UNFITTED: Final = NewtonFit.new()


@inline
def restart(state: State, forecast: Forecast) -> None:
    state.fit[0] = _UNFITTED[0]
