"""Corrects the curve's risk by what else is known, as far as each stage's record supports that.

It is a logistic regression on top of the curve's own log odds, fitted by online Newton steps. Its
inputs are a constant, those log odds, how far the window's own model differed from the curve when
the item was new, the stage's pace, and how far the curve differs when it is blurred. A risk is
scored only once its due time has passed, or items that are on time, which are known sooner, would
count for more than their share.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.kaplan_meier import Curve, survival_at, time_at
from stream_knn.engine.survival.spells import RISK_INPUTS, Spell
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import scratch
from stream_knn.structs import Struct

# Items that are open together are late together, so thousands of them may be a few episodes. An
# item therefore counts for one over the spells that entered while it was open, or at least so many.
_EPISODE: Final = 32
# At first the window's model has a quarter of the say, and half the pace raises the odds 1.4-fold.
_PRIOR_MEANS: Final = (0.0, 0.0, 0.25, -0.17, 0.15)
_PRIOR_VARIANCES: Final = (0.1, 0.3, 1.25, 1.25, 2.5)
_FORGETTING: Final = 0.00125  # of variance, added with each episode
_LEAST_CURVATURE: Final = 0.01
_BLURS: Final = (-0.4, -0.16, 0.0, 0.16, 0.4)  # in shares of the curve's middle half
_SUREST: Final = 1e-4
_MAX_INPUT: Final = 3.0
# These bring the inputs to about the size of the coefficients that they need.
_LOG_ODDS_UNIT: Final = 0.25
_PACE_UNIT: Final = 3.0


class RiskFit(Struct):
    coefficients: Array = np.array(_PRIOR_MEANS)
    covariance: Array = np.diag(_PRIOR_VARIANCES)


@inline
def bounded(risk: float) -> float:
    return min(max(risk, _SUREST), 1 - _SUREST)


@inline
def log_odds_of(risk: float) -> float:
    return math.log(bounded(risk) / (1 - bounded(risk)))


@spliced
def read_curve(curve: Curve, left: float) -> tuple[float, float]:
    """The log odds of going on for longer than `left`: plain, and averaged over times near that.

    The second depends less on which side of the due time one neighbor fell. But it is too high
    where many items end just in time.
    """
    width, total = min(time_at(curve, 0.25) - time_at(curve, 0.75), left), 0.0
    for blur in _BLURS:
        total += survival_at(curve, left + blur * width)
    return log_odds_of(survival_at(curve, left)), log_odds_of(total / len(_BLURS))


@spliced
def write_inputs(
    log_odds: tuple[float, float], disagreement: float, log_pace: float, inputs: Array
) -> None:
    plain, blurred = log_odds
    inputs[0], inputs[1] = 1.0, _LOG_ODDS_UNIT * plain
    inputs[2] = clip(disagreement, _MAX_INPUT)
    inputs[3] = clip(_PACE_UNIT * log_pace, _MAX_INPUT)
    inputs[4] = clip(blurred - plain, _MAX_INPUT)


@helper
def stacked_risk(fit: RiskFit, log_odds: float, inputs: Array) -> float:
    for at in range(RISK_INPUTS):
        log_odds += fit.coefficients[at] * inputs[at]
    return bounded(1 / (1 + math.exp(-log_odds)))


@helper
def learn_risk(fit: RiskFit, spell: Spell, lag: int) -> None:
    """Score the risk of a spell whose due time has passed, `lag` spells after it entered."""
    spell.is_unscored = False
    if spell.closed <= spell.due and not spell.has_ended:
        return
    risk = stacked_risk(fit, spell.log_odds, spell.inputs[:])
    step = 1 / max(lag, _EPISODE)
    curvature = step * max(risk * (1 - risk), _LEAST_CURVATURE)
    gain, spread = scratch(np.float64, RISK_INPUTS), 1.0
    for row in range(RISK_INPUTS):
        gain[row] = 0.0
        for column in range(RISK_INPUTS):
            gain[row] += fit.covariance[row, column] * spell.inputs[column]
        spread += curvature * gain[row] * spell.inputs[row]
    for row in range(RISK_INPUTS):
        fit.coefficients[row] += step * gain[row] / spread * ((spell.closed > spell.due) - risk)
        for column in range(RISK_INPUTS):
            fit.covariance[row, column] -= curvature * gain[row] * gain[column] / spread
        fit.covariance[row, row] += (
            _FORGETTING * step * (fit.covariance[row, row] < _PRIOR_VARIANCES[row])
        )
