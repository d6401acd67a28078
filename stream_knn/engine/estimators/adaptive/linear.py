"""A linear model of how far an outcome lies from the prior, since neighbors cannot extrapolate.

For a class it is multinomial logistic regression. Its terms are a constant; each number's standard
score and that score's size, which lets the line bend; each cycle's cosine and sine; and a hashed
bucket for each category value. It learns by AdaGrad with forgetting. Long vectors take no part.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.base_rate import smoothed
from stream_knn.engine.estimators.adaptive.checkpoints import NOW
from stream_knn.engine.estimators.adaptive.forecast import (
    Forecast,
    correction_of,
    residual_of,
    softmax,
)
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.geometries import CYCLIC, DISCRETE
from stream_knn.features.scaling import Scales
from stream_knn.jit.basics import clip
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.hashmap import mix_bits
from stream_knn.jit.simd import scratch
from stream_knn.structs import Struct, Structs

_BUCKETS_PER_CATEGORY = 128
_MAX_BUCKETS = 512
# Each scalar has two terms for its value, and one for being missing.
_PER_SCALAR: Final = 3
_MAX_SCORE: Final = 4.0  # standard deviations
_MEAN_SIZE: Final = 0.8  # of a standard normal score
_RATE: Final = 0.1
# A category value is seen less often than a number, and must learn more from each time.
_CATEGORY_RATE: Final = 0.25
_FORGETTING: Final = 0.9998  # AdaGrad's sums remember about 5,000 labels
_LEVEL_MEMORY: Final = 200  # labels
# The model counts for half once it has seen this many labels.
_TRIAL: Final = 300
# Half of its level is discounted as old news where labels lag by this many samples.
_STALE: Final = 1000


class Basis(Struct):
    """How one scalar becomes terms."""

    comparison: int
    center: float
    scale: float
    period: float


class Term(Struct):
    index: np.uint64
    size: float


_TERM: Final = Term.dtype


class State(NamedTuple):
    weights: Array
    """float64 [checkpoints, terms, columns]"""
    levels: Array
    """float64 [checkpoints, columns]: its recent mean, which is about the time and not the item."""
    squares: Array
    """float64 [terms]: the sum of each one's squared gradients."""
    basis: Structs[Basis]


CHECKPOINTED = PER_CLASS = ("weights", "levels")


def new_state(encoding: FeatureEncoding, columns: int) -> State:
    features, categories = encoding.scalar_features, int((encoding.comparisons == DISCRETE).sum())
    terms = 1 + _PER_SCALAR * len(features) + min(_MAX_BUCKETS, _BUCKETS_PER_CATEGORY * categories)
    basis = Basis.new(len(features))
    basis["comparison"], basis["period"] = (
        encoding.comparisons[features],
        encoding.periods[features],
    )
    return State(np.zeros((1, terms, columns)), np.zeros((1, columns)), np.zeros(terms), basis)


def rescale(state: State, encoding: FeatureEncoding, scales: Scales) -> None:
    spread = (scales.spread / np.sqrt(encoding.widths))[encoding.scalar_features]
    state.basis["center"] = scales.center[: len(spread)]
    state.basis["scale"] = 1 / np.where(spread, spread, np.inf)


@inline
def _add_term(terms: Structs[Term], count: int, index: int, size: float) -> int:
    terms[count].index, terms[count].size = np.uint64(index), size
    return count + 1


@helper
def _list_terms(state: State, point: Array, terms: Structs[Term]) -> int:
    """Write a point's terms that are not zero, and return their count."""
    count, buckets = _add_term(terms, 0, 0, 1.0), 1 + _PER_SCALAR * len(point)
    for at, basis in enumerate(state.basis):
        value, first = point[at], 1 + _PER_SCALAR * at
        if value != value:
            count = _add_term(terms, count, first + 2, 1.0)
        elif basis.comparison == DISCRETE:
            bucket = (mix_bits(int(value) + at) >> 1) % (len(state.squares) - buckets)
            count = _add_term(terms, count, buckets + bucket, 1.0)
        elif basis.comparison == CYCLIC:
            angle = 2 * math.pi * value / basis.period
            count = _add_term(terms, count, first, math.cos(angle))
            count = _add_term(terms, count, first + 1, math.sin(angle))
        elif basis.scale:
            score = clip((value - basis.center) * basis.scale, _MAX_SCORE)
            count = _add_term(terms, count, first, score)
            count = _add_term(terms, count, first + 1, abs(score) - _MEAN_SIZE)
    return count


@spliced
def _terms_of(state: State, point: Array) -> Structs[Term]:
    """They are on the caller's stack."""
    terms: Structs[Term] = scratch(_TERM, 1 + 2 * len(point))
    return terms[: _list_terms(state, point, terms)]


@inline
def _evaluate(weights: Array, terms: Structs[Term], column: int) -> float:
    total = 0.0
    for term in terms:
        total += weights[term.index, column] * term.size
    return total


@helper
def _descend(state: State, terms: Structs[Term], residual: Array) -> None:
    """One step of AdaGrad along `residual`, which has an entry for each column."""
    weights, squares, energy = state.weights[NOW], state.squares, 0.0
    for each in residual:
        energy += each * each
    for term in terms:
        squares[term.index] = _FORGETTING * squares[term.index] + energy * term.size * term.size
        rate = _CATEGORY_RATE if term.index > _PER_SCALAR * len(state.basis) else _RATE
        step = rate * term.size / math.sqrt(1 + squares[term.index])
        for column in range(len(residual)):
            weights[term.index, column] += step * residual[column]


@helper
def predict(state: State, forecast: Forecast) -> None:
    terms = _terms_of(state, forecast.point)
    then, lag = forecast.item.checkpoint, forecast.item.lag
    trust = forecast.then.seen / (forecast.then.seen + _TRIAL)
    for at, column in enumerate(forecast.columns):
        offset, level = _evaluate(state.weights[then], terms, at), state.levels[then, at]
        column.linear = (offset - level * lag / (lag + _STALE)) * trust
        column.linear_level = level * trust


@helper
def update(state: State, forecast: Forecast) -> None:
    """The step is taken from the present weights, whichever made the forecast."""
    terms = _terms_of(state, forecast.point)
    item, now, columns = forecast.item, forecast.now, len(forecast.columns)
    predicted, residual = scratch(np.float64, columns), scratch(np.float64, columns)
    for at, column in enumerate(forecast.columns):
        offset = _evaluate(state.weights[NOW], terms, at)
        state.levels[NOW, at] += (offset - state.levels[NOW, at]) / _LEVEL_MEMORY
        if not item.is_class:
            predicted[at] = column.base_now + offset * now.spread
        elif column.is_known or at == item.truth:
            predicted[at] = offset + math.log(smoothed(column.base_now, now.seen))
        else:
            predicted[at] = -np.inf
    if item.is_class:
        softmax(predicted)
    for at in range(columns):
        residual[at] = residual_of(item, at, predicted[at], now.spread)
    _descend(state, terms, residual)


@helper
def retract(state: State, forecast: Forecast) -> None:
    terms = _terms_of(state, forecast.point)
    correction = scratch(np.float64, len(forecast.columns))
    for at in range(len(correction)):
        correction[at] = correction_of(forecast.item, at)
    _descend(state, terms, correction)


@helper
def restart(state: State, forecast: Forecast) -> None:
    state.levels[NOW, 0] = 0.0
    for term in range(len(state.squares)):
        state.weights[NOW, term, 0] = state.squares[term] = 0.0
