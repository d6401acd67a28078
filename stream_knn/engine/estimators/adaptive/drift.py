"""Notices when the trusted horizon collapses, and names the features that moved.

One horizon is trusted. Every other keeps a running sum of how much better it has voted, which
never falls below zero (CUSUM). A shorter one must win by a margin to take over, and that is a drift
event. A longer one takes over quietly as soon as it does about as well. This part changes no
answer, and follows only the first target.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.context import MAX_HORIZONS
from stream_knn.engine.estimators.adaptive.forecast import WIDEST, Forecast
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import helper
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

_MARGIN: Final = 0.02  # of loss, on each label
_THRESHOLD: Final = 10.0  # of loss in all

# The change began an unknown time ago, so several spans are tried.
_RECENT = (16, 32, 64, 128, 256)
_BEFORE = 1024
# A feature has moved if its mean did by this many standard errors.
_SIGNIFICANT = 4.5
_NAMED = 3  # features, at most


class DriftWatch(Struct):
    trusted: int = NONE
    """NONE stands for the whole window, until another has taken over."""
    sums: Array = np.zeros(MAX_HORIZONS)
    horizon_shares: Array = np.zeros(MAX_HORIZONS)
    """Those of the latest forecast that was evaluated."""


class State(NamedTuple):
    watch: Structs[DriftWatch]


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    return State(DriftWatch.new())


@helper
def update(state: State, forecast: Forecast) -> None:
    watch, item, horizons = state.watch[0], forecast.item, len(forecast.votes)
    if not item.is_first_target:
        return
    copy_row(item.horizon_shares, watch.horizon_shares)
    trusted = horizons - 1 if watch.trusted == NONE else watch.trusted
    for horizon in range(min(trusted + 2, horizons)):
        gain = item.losses[trusted, WIDEST] - item.losses[horizon, WIDEST]
        margin = _MARGIN * np.sign(trusted - horizon)
        watch.sums[horizon] = max(0.0, watch.sums[horizon] + gain - margin)
        if watch.sums[horizon] > _THRESHOLD:
            fill(watch.sums, 0.0)
            watch.trusted, item.collapsed_to = horizon, horizon if horizon < trusted else NONE
            return


def latest_horizon(state: State, lengths: Array) -> int:
    """The geometric mean of the horizons' `lengths`, each by its share of the latest vote."""
    shares = state.watch["horizon_shares"][0, : len(lengths)]
    return round(float(np.prod(lengths**shares) if shares.any() else lengths[-1]))


def _shift(new: Array, old: Array) -> float:
    """The distance between two groups' means, in standard errors."""
    new, old = (part[~np.isnan(part[:, 0])] for part in (new, old))
    if not (len(new) and len(old) and (variance := np.vstack([new, old]).var(axis=0).sum())):
        return 0.0
    error = np.sqrt(variance * (1 / len(new) + 1 / len(old)))
    return float(np.linalg.norm(new.mean(axis=0) - old.mean(axis=0)) / error)


def moved_features(
    encoding: FeatureEncoding, samples: WindowColumns, lo: int, seq: int
) -> list[str]:
    """The features in which the samples just before `seq` differ most from earlier ones."""
    rows = slice(max(lo, seq - _BEFORE) - samples.base, seq - samples.base)
    shifts = {}
    for at, name in enumerate(encoding.names):
        stored, start = (
            samples.vectors if encoding.is_long[at] else samples.scalars,
            encoding.starts[at],
        )
        values = stored[rows, start : start + encoding.widths[at]].astype(float)
        values = encoding.geometries[at].coordinates(encoding.features[at], values)
        shifts[name] = max(_shift(values[-recent:], values[:-recent]) for recent in _RECENT)
    moved = [name for name, shift in shifts.items() if shift > _SIGNIFICANT]
    return sorted(moved, key=lambda name: -shifts[name])[:_NAMED]
