"""How long an item's features say that it should take, so that neighbors' times can be rescaled.

A neighbor that had twice as far to go says more once its time is halved. Each stage has a linear
model of the logarithm of the stay, and another of the rest of the way (an accelerated failure time
model). The promise is among their inputs. Each slope shrinks to nothing unless the record supports
it, and a neighbor's time then counts as it was.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.spells import Spell
from stream_knn.engine.survival.stages.table import REST, STAY, Stages, TrendColumn, slot_of
from stream_knn.features.geometries import CYCLIC, DISCRETE
from stream_knn.jit.basics import NONE, clip
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import mix_bits
from stream_knn.structs import Structs

_MAX_DEVIATIONS: Final = 4.0  # a feature counts for no more, so that nothing is extrapolated far
_MAX_LOG_SCALE: Final = 3.0
_PASSES: Final = 3
_FIRST_RIDGE: Final = 10.0
# A slope needs about the root of this many standard errors to survive.
_EVIDENCE: Final = 2.0
_HUBER: Final = 1.5  # median absolute residuals, beyond which one counts for less
_PRIOR_SPELLS: Final = 10.0  # a category's effect is half its mean residual after this many


@inline
def _terms(column: TrendColumn, value: float) -> tuple[float, float]:
    if value != value or column.comparison in (NONE, DISCRETE):
        return 0.0, 0.0
    if column.comparison == CYCLIC:
        angle = 2 * math.pi * value / column.period
        return math.cos(angle), math.sin(angle)
    return clip((value - column.center) * column.multiplier, _MAX_DEVIATIONS), 0.0


@inline
def _bucket(at: int, code: float, buckets: int) -> int:
    return mix_bits((int(code) if code == code else NONE) + (at << 52)) >> 1 & buckets - 1


@helper
def scales_of(stages: Stages, slot: int, point: Array) -> tuple[float, float]:
    """The expected stay and rest of the way, as multiples of the stage's usual ones."""
    if not slot:
        return 1.0, 1.0
    slopes, effects = stages.slopes[slot], stages.effects[slot]
    stay, rest = slopes[STAY, -1], slopes[REST, -1]
    for at, column in enumerate(stages.columns):
        first, second = _terms(column, point[at])
        stay += first * slopes[STAY, 2 * at] + second * slopes[STAY, 2 * at + 1]
        rest += first * slopes[REST, 2 * at] + second * slopes[REST, 2 * at + 1]
        if column.comparison == DISCRETE:
            bucket = _bucket(at, point[at], effects.shape[1])
            stay, rest = stay + effects[STAY, bucket], rest + effects[REST, bucket]
    return math.exp(clip(stay, _MAX_LOG_SCALE)), math.exp(clip(rest, _MAX_LOG_SCALE))


@kernel
def rescale_spells(stages: Stages, spells: Structs[Spell], points: Array) -> None:
    for at, spell in enumerate(spells):
        spell.slot = 0 if spell.is_gone else slot_of(stages.rows, spell.stage)
        spell.stay_scale, spell.rest_scale = scales_of(stages, spell.slot, points[at])


@kernel
def _design(
    columns: Structs[TrendColumn], points: Array, terms: Array, buckets: Array, size: int
) -> None:
    """terms: float64 [n, 2 * scalars]. buckets: int64 [scalars, n], each below `size`."""
    for row in range(len(points)):
        for at, column in enumerate(columns):
            terms[row, 2 * at], terms[row, 2 * at + 1] = _terms(column, points[row, at])
            is_category = column.comparison == DISCRETE
            buckets[at, row] = _bucket(at, points[row, at], size) if is_category else 0


def fit_trends(stages: Stages, slot: int, points: Array, log_times: dict[int, Array]) -> None:
    """Fit a stage's models to some of its spells. `log_times` has those of STAY, REST or both."""
    terms = np.empty((len(points), 2 * len(stages.columns)))
    buckets = np.empty((len(stages.columns), len(points)), np.int64)
    _design(stages.columns, points, terms, buckets, stages.effects.shape[2])
    used = np.flatnonzero(np.ptp(terms, axis=0))
    terms, buckets = terms.take(used, axis=1), buckets[stages.columns["comparison"] == DISCRETE]
    means = terms.mean(axis=0)
    for part, logs in log_times.items():
        slopes = _fit(terms - means, buckets, logs, stages.effects[slot, part])
        stages.slopes[slot, part, used], stages.slopes[slot, part, -1] = slopes, -means @ slopes


def _fit(terms: Array, buckets: Array, logs: Array, effects: Array) -> Array:
    """Huber regression with an adaptive ridge, and the categories' `effects` by backfitting."""
    weights, ridge = np.ones(len(logs)), np.full(terms.shape[1], _FIRST_RIDGE)
    left = logs - np.median(logs)  # all but the slopes' share
    for _ in range(_PASSES):
        weighted = terms.T * weights
        slopes: Array = np.linalg.solve(weighted @ terms + np.diag(ridge), weighted @ left)
        explained = terms @ slopes
        residuals = left - explained
        residuals -= np.median(residuals)
        sizes = np.abs(residuals) + 1e-12
        weights = np.minimum(1, _HUBER * np.median(sizes) / sizes)
        ridge = 1 + _EVIDENCE * np.mean(weights * sizes**2) / (slopes**2 + 1e-18)
        for bucket in buckets:
            counts = np.bincount(bucket, weights, len(effects))
            totals = np.bincount(bucket, weights * (residuals + effects[bucket]), len(effects))
            change = np.where(counts > 0, totals / (counts + _PRIOR_SPELLS) - effects, 0.0)
            effects += change
            residuals -= change[bucket]
        left = residuals + explained
    return slopes
