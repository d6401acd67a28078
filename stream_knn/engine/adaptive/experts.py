"""The experts: for each horizon, the votes of its nearest 1, 4, 12 and 32 samples.

A vote is a row of class shares or, for a number, of one mean. Nearer neighbors count for more, by
rank, so that distances of any scale give the same vote.
"""

import math
from typing import Final

import numpy as np

from stream_knn.batch import Array
from stream_knn.engine.level import WILD
from stream_knn.engine.verdict import brier
from stream_knn.index.probes import NONE
from stream_knn.index.window import Rows
from stream_knn.kernel import inner

KS: Final = (1, 4, 12, 32)
PER_HORIZON: Final = len(KS)
# The agile mix remembers about 50 samples, so a sudden change takes over within a few dozen.
DISCOUNT: Final = 0.98
EAGERNESS: Final = 2.0
# The steady mix leaves out the horizons that are hardly longer than the widest vote, or than
# the labels' lag.
SHORTEST_STEADY: Final = 128
LAGS: Final = 0.75
# A label is a lone extreme this many spreads beyond all the other neighbors'.
LONE: Final = 3.0


@inner
def gather_labels(rows: Rows, seqs: Array, target: int, labels: Array) -> None:
    """Write each neighbor's label, or NaN, into `labels` [horizons, k]."""
    for horizon in range(len(seqs)):
        for place in range(seqs.shape[1]):
            seq = seqs[horizon, place]
            known = seq != NONE
            labels[horizon, place] = (
                rows.labels[np.uint64(seq - rows.base), target] if known else np.nan
            )


@inner
def drop_wild(labels: Array, center: float, spread: float) -> None:
    """In each horizon, leave out the wild numbers, unless they are most or the nearest two."""
    limit = WILD * spread
    for horizon in range(len(labels)):
        row, count, wild = labels[horizon], 0, 0
        for label in row:
            count += label == label
            wild += abs(label - center) > limit
        are_nearest = abs(row[0] - center) > limit and abs(row[1] - center) > limit
        if 0 < 2 * wild <= count and not are_nearest:
            for place in range(len(row)):
                row[place] = np.nan if abs(row[place] - center) > limit else row[place]


@inner
def drop_spikes(labels: Array) -> None:
    """In each horizon whose labels are equal but for one or two, leave those out, unless nearest."""
    for horizon in range(len(labels)):
        row, count, odd = labels[horizon], 0, 0
        usual = row[2] if row[2] == row[3] or row[2] == row[4] else row[5]
        for label in row:
            count += label == label
            odd += label == label and label != usual
        if 0 < odd <= 2 < count - odd and usual in (row[0], row[1]):
            for place in range(len(row)):
                row[place] = usual if row[place] == usual else np.nan


@inner
def trim_extremes(labels: Array, spread: float) -> tuple[float, float]:
    """In each horizon, pull a lone extreme number in toward the next, so that it sways no mean.

    Returns the range of all the labels, widened on each side by its own width.
    """
    least, most = np.inf, -np.inf
    for horizon in range(len(labels)):
        row = labels[horizon]
        highest, high, lowest, low = -np.inf, -np.inf, np.inf, np.inf
        for label in row:
            if label == label:
                highest, high = max(highest, label), max(high, min(highest, label))
                lowest, low = min(lowest, label), min(low, max(lowest, label))
        least, most = min(least, lowest), max(most, highest)
        if low <= high and max(highest - high, low - lowest) > LONE * spread > 0:
            for place in range(len(row)):
                if row[place] == row[place]:
                    row[place] = min(max(row[place], low - LONE * spread), high + LONE * spread)
    return least - (most - least), most + (most - least)


@inner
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


@inner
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


@inner
def first_steady(horizons: Array, lag: float) -> int:
    """The shortest horizon in the steady mix. One shorter than the labels' lag is old news."""
    first = 0
    while first < len(horizons) - 1 and horizons[first] < max(SHORTEST_STEADY, LAGS * lag):
        first += 1
    return first


@inner
def mix_steady(votes: Array, first: int, mixed: Array) -> None:
    """Average the widest votes of the longer horizons. With nothing to learn, it cannot overfit."""
    horizons = len(votes) // PER_HORIZON
    mixed[:] = 0.0
    for horizon in range(first, horizons):
        for column in range(len(mixed)):
            mixed[column] += votes[(horizon + 1) * PER_HORIZON - 1, column] / (horizons - first)


@inner
def loss_of(vote: Array, is_class: bool, truth: float, error: float) -> float:
    """From 0 to 1. For a number, `error` is the size of an ordinary miss."""
    if is_class:
        return brier(vote, int(truth))
    miss: float = abs(vote[0] - truth)
    return miss / (miss + 3 * error) if miss else 0.0
