"""Keeps a number's outlying labels from swaying the votes of their neighbors.

Each function changes `labels` [horizons, k] in place. Its rows are nearest first, with NaN for no
label, and the last is the whole window's.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.forecast import Forecast
from stream_knn.engine.estimators.label_level import WILD
from stream_knn.engine.estimators.running_loss import TargetStats
from stream_knn.jit.compile import helper, inline, spliced

# So few labels of a kind may be mistakes. More, if they are most of a horizon, are a change.
_FEW: Final = 2
# A label is a lone extreme this many spreads beyond all the other neighbors'.
_LONE: Final = 3.0


@spliced
def tame_labels(forecast: Forecast, seqs: Array, mean: float, stats: TargetStats) -> bool:
    """Drop wild labels and pull in lone extremes. `seqs` [horizons, k] are the neighbors.

    Returns whether the nearest labels are wild, as in a small pocket of very large ones.
    """
    labels, spread, is_pocket = forecast.labels, max(forecast.now.spread, stats.spike), False
    if stats.level_since > 0:
        _mute_old_level(labels, seqs, stats.level_since, mean, WILD * spread)
    if forecast.now.seen:
        _drop_beyond(labels, mean, WILD * spread)
        is_pocket = _count_nearest(labels[-1], mean, WILD * spread) >= _FEW
    if stats.last_spike:
        usual = _nearly_constant(labels[-1])
        if usual == usual:
            _drop_beyond(labels, usual, 0.0)
    _trim_extremes(labels, forecast.then.spread or spread)
    return is_pocket


@spliced
def _mute_old_level(labels: Array, seqs: Array, since: int, center: float, limit: float) -> None:
    """Wild labels from before the level changed say nothing, however many or near they are."""
    for horizon in range(len(labels)):
        for place in range(labels.shape[1]):
            if seqs[horizon, place] < since and abs(labels[horizon, place] - center) > limit:
                labels[horizon, place] = center


@inline
def _count(row: Array, center: float, limit: float) -> tuple[int, int]:
    """The labels in a row, and those further than `limit` from `center`."""
    count = odd = 0
    for label in row:
        count += label == label
        odd += abs(label - center) > limit
    return count, odd


@inline
def _count_nearest(row: Array, center: float, limit: float) -> int:
    """The labels further than `limit` from `center` that a row begins with."""
    nearest = 0
    for label in row:
        if abs(label - center) <= limit:
            break
        nearest += label == label
    return nearest


@helper
def _drop_beyond(labels: Array, center: float, limit: float) -> None:
    """Leave out the labels further than `limit` from `center`, where they are a minority.

    They stay if they are the nearest, in their horizon and in the whole window, or all there is.
    """
    nearest = _count_nearest(labels[-1], center, limit)
    if nearest and nearest == _count(labels[-1], center, limit)[0]:
        return
    for horizon in range(len(labels)):
        row = labels[horizon]
        count, odd = _count(row, center, limit)
        are_nearest = nearest >= _FEW and _count_nearest(row, center, limit) >= _FEW
        if 0 < odd <= max(_FEW, count // 2) and not are_nearest:
            for place in range(len(row)):
                row[place] = np.nan if abs(row[place] - center) > limit else row[place]


@spliced
def _nearly_constant(row: Array) -> float:
    """The value of a row whose labels are equal but for a few spikes; otherwise NaN."""
    usual, lead = np.nan, 0
    for label in row:  # Boyer and Moore's majority vote
        if label == label:
            usual = usual if lead else label
            lead += 1 if label == usual else -1
    count, odd = _count(row, usual, 0.0)
    return usual if odd <= _FEW < count - odd else np.nan


@spliced
def _trim_extremes(labels: Array, spread: float) -> None:
    """In each horizon, pull a lone extreme number in toward the next, so that it sways no mean."""
    for horizon in range(len(labels)):
        row = labels[horizon]
        highest, high, lowest, low = -np.inf, -np.inf, np.inf, np.inf
        for label in row:
            if label == label:
                highest, high = max(highest, label), max(high, min(highest, label))
                lowest, low = min(lowest, label), min(low, max(lowest, label))
        if low <= high and max(highest - high, low - lowest) > _LONE * spread > 0:
            for place in range(len(row)):
                if row[place] == row[place]:
                    row[place] = min(max(row[place], low - _LONE * spread), high + _LONE * spread)
