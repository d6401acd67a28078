"""Weighs a few pieces of evidence into one calibrated figure.

Each piece is a row of offsets from the base rate: in log-probability for a class, in units of the
labels' spread for a number. Their coefficients are fitted by online Newton steps, held near a
plain average until the record says otherwise. Labels that are in flight together tend to err
together, so the longer labels take, the more evidence it takes to move.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import helper

AGILE: Final = 0
STEADY: Final = 1
TREND: Final = 2
LEVEL: Final = 3  # the trend's recent mean: the part of it that is about the time, not the item
BASE: Final = 4
PIECES: Final = 5
# The coefficients before any label: the steady mix and the trend, half each.
PLAIN: Final = (0.02, 0.5, 0.5, -0.1, 0.0)

# Rows of a `fit` [PIECES + 3, PIECES], after the curvature matrix.
COEFFICIENTS: Final = PIECES
_GRADIENT: Final = PIECES + 1
_PENDING: Final = PIECES + 2  # the samples since the last step, and how stiff that step was

_STEP_EVERY: Final = 8
MEMORY: Final = 30_000
STIFFNESS: Final = 5.0
# The prior weighs (lag / STIFF_LAG) squared: bursts and the wait for feedback both grow.
STIFF_LAG: Final = 4.0


def new_fit() -> Array:
    fit = np.zeros((PIECES + 3, PIECES))
    fit[COEFFICIENTS] = PLAIN
    return fit


@helper
def reset_fit(fit: Array) -> None:
    fit[:] = 0.0
    for piece in range(PIECES):
        fit[COEFFICIENTS, piece] = PLAIN[piece]


@helper
def add_gradient(fit: Array, evidence: Array, residual: Array) -> None:
    for column in range(len(residual)):
        for piece in range(PIECES):
            fit[_GRADIENT, piece] += residual[column] * evidence[piece, column]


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


@helper
def add_evidence(fit: Array, evidence: Array, scores: Array) -> None:
    for piece in range(PIECES):
        for column in range(len(scores)):
            scores[column] += fit[COEFFICIENTS, piece] * evidence[piece, column]


@helper
def refit(
    fit: Array, evidence: Array, shares: Array, residual: Array, lag: float, work: Array
) -> None:
    """Learn from one label. `shares` is empty for a number. `work` is square scratch."""
    means = work[0]
    for piece in range(PIECES):
        means[piece] = 0.0
        for column in range(len(shares)):
            means[piece] += shares[column] * evidence[piece, column]
    for column in range(len(residual)):
        share = shares[column] if len(shares) else 1.0
        for piece in range(PIECES):
            offset = share * (evidence[piece, column] - means[piece])
            for other in range(PIECES):
                fit[piece, other] += offset * (evidence[other, column] - means[other])
    add_gradient(fit, evidence, residual)
    fit[_PENDING, 0] += 1
    if fit[_PENDING, 0] == _STEP_EVERY:
        fit[_PENDING, 0] = 0
        _step(fit, STIFFNESS + (lag / STIFF_LAG) ** 2, work)


@helper
def _step(fit: Array, stiffness: float, work: Array) -> None:
    """Solve (curvature + stiffness) * move = gradient by elimination, and move."""
    fading, move = _STEP_EVERY / MEMORY, fit[_GRADIENT]
    # What was fitted before the labels were known to be this late is pulled back as if it had been.
    stiffening = stiffness - fit[_PENDING, 1] if fit[_PENDING, 1] else 0.0
    fit[_PENDING, 1] = stiffness
    for piece in range(PIECES):
        move[piece] -= (fading * stiffness + stiffening) * (fit[COEFFICIENTS, piece] - PLAIN[piece])
        for other in range(PIECES):
            work[piece, other] = fit[piece, other] + stiffness * (piece == other)
            fit[piece, other] *= 1 - fading
    for pivot in range(PIECES):
        for piece in range(PIECES):
            if piece != pivot:
                factor = work[piece, pivot] / work[pivot, pivot]
                move[piece] -= factor * move[pivot]
                for other in range(PIECES):
                    work[piece, other] -= factor * work[pivot, other]
    for piece in range(PIECES):
        fit[COEFFICIENTS, piece] += move[piece] / work[piece, piece]
        move[piece] = 0.0
