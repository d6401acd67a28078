"""Pulls the blend toward plain votes of the whole window, as far as their record earns it.

Where labels are late, the blend must be slow to move, since it weighs what is recent against what
is old, and labels in flight together err together. Left at that, it would lose to plain nearest
neighbors wherever those are nearly exact. How far to trust the nearest few is a question about
each item and not about its time, so it can be learned at full speed however late the labels are.

The weights are a convex combination, fitted by least squares with forgetting (stacked regression,
after Breiman). For a number, the residual's sign stands in for it, which fits the absolute error.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.experts import KS
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.order_statistics import insert

# The plain votes: of the nearest 4, of the nearest 12, and a steadier one. For a number that is the
# median of those 12, and for a class the vote of the nearest 32.
NEAR: Final = 0
WIDER: Final = 1
STEADIEST: Final = 2
PLAIN_VOTES: Final = 3

# Rows of an `anchor` [PLAIN_VOTES + 2, PLAIN_VOTES], after the votes' products with one another.
_RESPONSE: Final = PLAIN_VOTES  # their products with what the blend missed by
PULLS: Final = PLAIN_VOTES + 1

MEMORY: Final = 5000  # labels
# A young model remembers only this share of its labels: it has changed much since the first ones.
_YOUNG_MEMORY: Final = 0.5
# A pull stays at zero until its slope is this many standard deviations of its vote's offsets.
THRESHOLD: Final = 0.1
# Labels of one lag's span may all err together, as after a change. So until there have been several
# spans of them, the pulls stay near these.
_CAUTIOUS: Final = (0.3, 0.3, 0.0)
_CAUTIOUS_LAGS: Final = 3.0
_RIDGE: Final = 1.0
# The blend keeps some say, so that no class is ever ruled out.
_MAX_PULL: Final = 0.98
_FARTHEST: Final = 4.0  # usual errors; votes that disagree by more are scaled down to this
_HEAVIEST: Final = 100.0  # labels that one may count for


def new_anchor() -> Array:
    return np.zeros((PLAIN_VOTES + 2, PLAIN_VOTES))


@helper
def fall_back_on_plain(anchor: Array, labels: float) -> None:
    """Begin again, as if so many labels had all favored a plain vote."""
    anchor[:] = 0.0
    anchor[WIDER, WIDER] = anchor[_RESPONSE, WIDER] = labels
    anchor[PULLS, WIDER] = _MAX_PULL


@inline
def median_of(labels: Array, ordered: Array) -> float:
    count = 0
    for label in labels:
        if label == label and count < KS[2]:
            insert(ordered, count, label)
            count += 1
    middle: float = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    return middle


@helper
def list_offsets(
    votes: Array, median: float, is_class: bool, blended: Array, offsets: Array
) -> None:
    """Write each plain vote less the blend into `offsets` [PLAIN_VOTES, columns].

    `votes` and a number's `median` are the whole window's.
    """
    for column in range(len(blended)):
        offsets[NEAR, column] = votes[1, column] - blended[column]
        offsets[WIDER, column] = votes[2, column] - blended[column]
        steadiest = votes[3, column] if is_class else median
        offsets[STEADIEST, column] = steadiest - blended[column]


@helper
def pull(anchor: Array, offsets: Array, blended: Array, anchored: Array) -> None:
    for column in range(len(blended)):
        anchored[column] = blended[column]
        for vote in range(PLAIN_VOTES):
            anchored[column] += anchor[PULLS, vote] * offsets[vote, column]


@helper
def learn_pulls(
    anchor: Array, offsets: Array, residual: Array, unit: float, seen: float, lag: float
) -> None:
    """Learn from what the anchored figure missed by, in units of `unit`, after `seen` labels."""
    pulls, kept = anchor[PULLS], 1 - 1 / min(1 + _YOUNG_MEMORY * seen, MEMORY)
    caution = _caution(seen, lag)
    for vote in range(PLAIN_VOTES + 1):
        for other in range(PLAIN_VOTES):
            anchor[vote, other] *= kept
    for column in range(len(residual)):
        scale, response = unit, (1 - caution) * residual[column]
        for vote in range(PLAIN_VOTES):
            scale = max(scale, abs(offsets[vote, column]) / _FARTHEST)
        for vote in range(PLAIN_VOTES):
            aim = pulls[vote] + caution * (_CAUTIOUS[vote] - pulls[vote])
            response += aim * offsets[vote, column] / scale
        # An absolute error grows with the offsets, so large ones must not count as small.
        weight = min(scale / unit, _HEAVIEST)
        for vote in range(PLAIN_VOTES):
            offset = weight * offsets[vote, column] / scale
            anchor[_RESPONSE, vote] += offset * response
            for other in range(PLAIN_VOTES):
                anchor[vote, other] += offset * offsets[other, column] / scale
    _descend(anchor)


@helper
def shift_response(anchor: Array, offsets: Array, change: Array, seen: float, lag: float) -> None:
    """Allow for a change in a class label that was learned from."""
    for column in range(len(change)):
        for vote in range(PLAIN_VOTES):
            shift = offsets[vote, column] * change[column]
            anchor[_RESPONSE, vote] += (1 - _caution(seen, lag)) * shift
    _descend(anchor)


@inline
def _caution(seen: float, lag: float) -> float:
    return (lag / (lag + (seen + 1) / _CAUTIOUS_LAGS)) ** 2


@inline
def _slope(anchor: Array, vote: int) -> float:
    slope: float = anchor[_RESPONSE, vote] - _RIDGE * anchor[PULLS, vote]
    slope -= THRESHOLD * math.sqrt(anchor[vote, vote])
    for other in range(PLAIN_VOTES):
        slope -= anchor[vote, other] * anchor[PULLS, other]
    return slope


@inline
def _descend(anchor: Array) -> None:
    """One sweep of coordinate descent: from the blend to each vote, and from vote to vote."""
    pulls = anchor[PULLS]
    for vote in range(PLAIN_VOTES):
        spare = _MAX_PULL - pulls[NEAR] - pulls[WIDER] - pulls[STEADIEST]
        move = _slope(anchor, vote) / (anchor[vote, vote] + _RIDGE)
        pulls[vote] += max(min(move, spare), -pulls[vote])
        other = (vote + 1) % PLAIN_VOTES
        curvature = anchor[vote, vote] + anchor[other, other] - 2 * anchor[vote, other] + 2 * _RIDGE
        move = (_slope(anchor, vote) - _slope(anchor, other)) / curvature
        move = max(min(move, pulls[other]), -pulls[vote])
        pulls[vote] += move
        pulls[other] -= move
