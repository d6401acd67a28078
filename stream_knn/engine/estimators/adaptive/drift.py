"""Notices when the trusted horizon collapses, and names the features that moved.

One horizon is trusted. Every other keeps a running sum of how much better it has voted, which
never falls below zero. A shorter one must win by a margin to take over, and that is a drift event.
A longer one takes over quietly as soon as it does about as well.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.experts import PER_HORIZON
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import helper
from stream_knn.window import WindowColumns

MARGIN: Final = 0.02
THRESHOLD: Final = 10.0

# The change began an unknown time ago, so several spans are tried.
_RECENT = (16, 32, 64, 128, 256)
_BEFORE = 1024
# A feature has moved if its mean did by this many standard errors.
_SIGNIFICANT = 4.5
_NAMED = 3


def new_watch(horizons: int) -> Array:
    """Each horizon's sum, then the trusted horizon."""
    return np.append(np.zeros(horizons), horizons - 1)


@helper
def watch_horizons(watch: Array, losses: Array) -> int:
    """Take in each expert's loss on one label. Return the horizon collapsed to, or NONE."""
    trusted = int(watch[-1])
    for horizon in range(min(trusted + 2, len(watch) - 1)):
        gain = losses[(trusted + 1) * PER_HORIZON - 1] - losses[(horizon + 1) * PER_HORIZON - 1]
        margin = MARGIN * np.sign(trusted - horizon)
        watch[horizon] = max(0.0, watch[horizon] + gain - margin)
        if watch[horizon] > THRESHOLD:
            watch[:] = 0.0
            watch[-1] = horizon
            return horizon if horizon < trusted else NONE
    return NONE


def _shift(new: Array, old: Array) -> float:
    """The distance between two groups' means, in standard errors."""
    new, old = (part[~np.isnan(part[:, 0])] for part in (new, old))
    if not (len(new) and len(old) and (variance := np.vstack([new, old]).var(axis=0).sum())):
        return 0.0
    error = np.sqrt(variance * (1 / len(new) + 1 / len(old)))
    return float(np.linalg.norm(new.mean(axis=0) - old.mean(axis=0)) / error)


def moved_features(layout: FeatureEncoding, rows: WindowColumns, lo: int, seq: int) -> list[str]:
    """The features in which the samples just before `seq` differ most from earlier ones."""
    start, stop = max(lo, seq - _BEFORE) - rows.base, seq - rows.base
    shifts = {}
    for feature, name in enumerate(layout.names):
        first = layout.starts[feature]
        stored = rows.vectors if layout.is_long[feature] else rows.scalars
        values = stored[start:stop, first : first + layout.widths[feature]].astype(float)
        if layout.is_category[feature]:
            common, counts = np.unique(values, return_counts=True)
            values = 1.0 * (values == common[np.argsort(-counts, kind="stable")[:16]])
        elif layout.periods[feature] < np.inf:
            angles = values * (2 * np.pi / layout.periods[feature])
            values = np.hstack([np.cos(angles), np.sin(angles)])
        shifts[name] = max(_shift(values[-recent:], values[:-recent]) for recent in _RECENT)
    moved = [name for name, shift in shifts.items() if shift > _SIGNIFICANT]
    return sorted(moved, key=lambda name: -shifts[name])[:_NAMED]
