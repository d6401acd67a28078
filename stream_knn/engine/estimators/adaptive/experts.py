"""The experts: for each horizon, the votes of its nearest 1, 4, 12 and 32 samples.

A vote is a row of class shares or, for a number, of one mean. Nearer neighbors count for more, by
rank, so that distances of any scale give the same vote.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.decision import brier
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import helper
from stream_knn.window import WindowColumns

KS: Final = (1, 4, 12, 32)
PER_HORIZON: Final = len(KS)
# The agile mix remembers about 50 samples, so a sudden change takes over within a few dozen.
DISCOUNT: Final = 0.98
EAGERNESS: Final = 2.0
# The steady mix leaves out the horizons that are hardly longer than the widest vote, or than
# the labels' lag.
SHORTEST_STEADY: Final = 128
LAGS: Final = 0.75


@helper
def gather_labels(
    rows: WindowColumns, seqs: Array, horizons: Array, target: int, labels: Array
) -> None:
    """Write each neighbor's label, or NaN, into `labels` [horizons, k].

    A horizon that forgetting has nearly emptied has no labels, or its few would have its whole say.
    """
    for horizon in range(len(seqs)):
        half = min(horizons[horizon], seqs.shape[1]) // 2
        is_hollow = seqs[horizon, half - 1] == NONE and seqs[-1, half - 1] != NONE
        for place in range(seqs.shape[1]):
            seq = seqs[horizon, place]
            known = seq != NONE and not is_hollow
            labels[horizon, place] = (
                rows.labels[np.uint64(seq - rows.base), target] if known else np.nan
            )


@helper
def cast_votes(labels: Array, is_class: bool, votes: Array) -> bool:
    """Fill `votes` [horizons * PER_HORIZON, columns]. False if no neighbor has a label.

    Adding up the running totals weighs the j-th of k neighbors by k - j. A horizon with no label
    votes as the next longer one does.
    """
    columns = votes.shape[1]
    for horizon in range(len(labels) - 1, -1, -1):
        for each in range(PER_HORIZON):
            vote, rank, total = votes[horizon * PER_HORIZON + each], 0, 0.0
            vote[:], summed = 0.0, 0.0  # a number's sum stays in a register
            for label in labels[horizon]:
                if label == label:
                    weight = KS[each] - rank
                    if is_class:
                        vote[np.uint64(label)] += weight
                    else:
                        summed += weight * label
                    total += weight
                    rank += 1
                    if rank == KS[each]:
                        break
            vote[0] += summed
            if total == 0 and horizon == len(labels) - 1:
                return False
            longer = votes[min((horizon + 1) * PER_HORIZON + each, len(votes) - 1)]
            for column in range(columns):
                vote[column] = vote[column] / total if total else longer[column]
    return True


@helper
def mix_agile(votes: Array, losses: Array, mixed: Array, by_horizon: Array) -> None:
    """Mix all votes by their recent loss, and write each horizon's share of the mix."""
    lowest, total = np.inf, 0.0
    for expert in range(len(votes)):
        lowest = min(lowest, losses[expert])
    mixed[:], by_horizon[:] = 0.0, 0.0
    for expert in range(len(votes)):
        behind = EAGERNESS * (losses[expert] - lowest)
        if behind < 12:
            weight = math.exp(-behind)
            total += weight
            by_horizon[expert // PER_HORIZON] += weight
            for column in range(len(mixed)):
                mixed[column] += weight * votes[expert, column]
    for column in range(len(mixed)):
        mixed[column] /= total
    for horizon in range(len(by_horizon)):
        by_horizon[horizon] /= total


@helper
def first_steady(horizons: Array, lag: float) -> int:
    """The shortest horizon in the steady mix. One shorter than the labels' lag is old news."""
    first = 0
    while first < len(horizons) - 1 and horizons[first] < max(SHORTEST_STEADY, LAGS * lag):
        first += 1
    return first


@helper
def mix_steady(votes: Array, first: int, mixed: Array) -> None:
    """Average the widest votes of the longer horizons. With nothing to learn, it cannot overfit."""
    horizons = len(votes) // PER_HORIZON
    mixed[:] = 0.0
    for horizon in range(first, horizons):
        for column in range(len(mixed)):
            mixed[column] += votes[(horizon + 1) * PER_HORIZON - 1, column] / (horizons - first)


@helper
def loss_of(vote: Array, is_class: bool, truth: float, error: float) -> float:
    """From 0 to 1. For a number, `error` is the size of an ordinary miss."""
    if is_class:
        return brier(vote, int(truth))
    miss: float = abs(vote[0] - truth)
    return miss / (miss + 3 * error) if miss else 0.0
