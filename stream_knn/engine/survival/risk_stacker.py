"""Corrects the curve's risk by what else is known, as far as each stage's record supports that.

It is a logistic regression on top of the curve's own log odds, fitted by online Newton steps. Its
inputs are a constant, those log odds, how far the window's own model differed from the curve when
the item was new, and the stage's pace. A risk is scored only once its due time has passed, or items
that are on time, which are known sooner, would count for more than their share.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.pace import log_pace
from stream_knn.engine.survival.spells import RISK_INPUTS, Spell
from stream_knn.engine.survival.stages import RiskFit, Stage
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import scratch

# Items that are open together are late together, so thousands of them may be a few episodes. The
# coefficients are therefore slow to leave 0.
_PRIOR_VARIANCE: Final = 0.003
_FORGETTING: Final = 2e-5  # of the prior variance, added with each item
_LEAST_CURVATURE: Final = 0.01
_SUREST: Final = 1e-4
_MAX_INPUT: Final = 3.0
# These bring the inputs to about the size of the coefficients that they need.
_LOG_ODDS_UNIT: Final = 0.25
_PACE_UNIT: Final = 3.0


@inline
def bounded(risk: float) -> float:
    return min(max(risk, _SUREST), 1 - _SUREST)


@inline
def log_odds_of(risk: float) -> float:
    return math.log(bounded(risk) / (1 - bounded(risk)))


@spliced
def write_inputs(stage: Stage, log_odds: float, disagreement: float, inputs: Array) -> None:
    inputs[0], inputs[1] = 1.0, _LOG_ODDS_UNIT * log_odds
    inputs[2], inputs[3] = (
        clip(disagreement, _MAX_INPUT),
        clip(_PACE_UNIT * log_pace(stage), _MAX_INPUT),
    )


@helper
def stacked_risk(fit: RiskFit, log_odds: float, inputs: Array) -> float:
    for at in range(RISK_INPUTS):
        log_odds += fit.coefficients[at] * inputs[at]
    return bounded(1 / (1 + math.exp(-log_odds)))


@helper
def learn_risk(fit: RiskFit, spell: Spell) -> None:
    """Score the risk of a spell whose due time has passed."""
    spell.is_unscored = False
    if spell.closed <= spell.due and not spell.has_ended:
        return
    risk = stacked_risk(fit, spell.log_odds, spell.inputs[:])
    curvature = _PRIOR_VARIANCE * max(risk * (1 - risk), _LEAST_CURVATURE)
    gain, spread = scratch(np.float64, RISK_INPUTS), 1.0
    for row in range(RISK_INPUTS):
        gain[row] = 0.0
        for column in range(RISK_INPUTS):
            gain[row] += fit.covariance[row, column] * spell.inputs[column]
        spread += curvature * gain[row] * spell.inputs[row]
    for row in range(RISK_INPUTS):
        fit.coefficients[row] += (
            _PRIOR_VARIANCE * gain[row] / spread * ((spell.closed > spell.due) - risk)
        )
        for column in range(RISK_INPUTS):
            fit.covariance[row, column] -= curvature * gain[row] * gain[column] / spread
        fit.covariance[row, row] += _FORGETTING * (fit.covariance[row, row] < 1)
