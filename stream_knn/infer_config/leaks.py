"""Spots columns that would not be known at query time, and so would give the answer away."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.infer_config.profile import Profile

# Honest features stay well below this: the best in the breast cancer table has an AUC of 0.975.
_SUSPICIOUS: Final = 0.98
_PERFECT_AUC: Final = 0.995
# With fewer rows, or fewer gaps, any of these signs could be chance.
_FEWEST_ROWS: Final = 50
_FEWEST_GAPS: Final = 10
_BINS: Final = 64


def leak(column: Profile, target: Profile, is_class: bool, waits: Array | None) -> str | None:
    """Why a column looks like a leak, if it does. `waits` is how long each label took to come."""
    gaps, unlabeled = np.isnan(column.values), np.isnan(target.values)
    shared = np.count_nonzero(gaps & unlabeled)
    if (
        shared >= max(_FEWEST_GAPS, _SUSPICIOUS * gaps.sum(), unlabeled.sum() / 2)
        and unlabeled.mean() < _SUSPICIOUS
    ):
        return f"it is empty only when {target.name} is, so it seems to come with the outcome"
    if column.content == "number" and waits is not None and _moves_with(column.values, waits):
        return "it measures the wait for the outcome"
    both = ~gaps & ~unlabeled
    if both.sum() >= _FEWEST_ROWS and column.content != "vector":
        values, answers = column.values[both], target.values[both]
        if is_class:
            tells = _tells_class(values, answers, column.content == "number")
        else:
            tells = column.content == "number" and _moves_with(values, answers)
        if tells:
            return f"it gives {target.name} away almost exactly"
    return None


def _ranks(values: Array) -> Array:
    """From 0, with ties at their mean."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(counts) - (counts + 1) / 2)[group]
    return ranks


def _moves_with(first: Array, second: Array) -> bool:
    both = ~np.isnan(first + second)
    if both.sum() < _FEWEST_ROWS or not np.ptp(first[both]) or not np.ptp(second[both]):
        return False
    return bool(abs(np.corrcoef(_ranks(first[both]), _ranks(second[both]))[0, 1]) > _SUSPICIOUS)


def _tells_class(values: Array, answers: Array, ordered: bool) -> bool:
    classes, labels = np.unique(answers, return_inverse=True)
    if ordered and len(classes) == 2:
        positives = labels.sum()
        auc = (_ranks(values)[labels == 1].mean() - (positives - 1) / 2) / (len(labels) - positives)
        return bool(max(auc, 1 - auc) > _PERFECT_AUC)
    if ordered and len(np.unique(values)) > _BINS:
        values = _ranks(values) * _BINS // len(values)
    groups = np.unique(values, return_inverse=True)[1]
    # Each group's usual class is taken from the even rows and tried on the odd ones.
    table = np.zeros((groups.max() + 1, len(classes)), np.int32)
    np.add.at(table, (groups[::2], labels[::2]), 1)
    wrong = np.count_nonzero(table.argmax(axis=1)[groups[1::2]] != labels[1::2])
    guessing = len(labels[1::2]) - np.bincount(labels[1::2]).max()
    return bool(wrong < (1 - _SUSPICIOUS) * guessing)
