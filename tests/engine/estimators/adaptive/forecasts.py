"""Random forecasts, and the means to run one part of the adaptive model on them."""

import functools

import numba
import numpy as np
import pytest

from stream_knn.engine.estimators.adaptive.forecast import (
    KS,
    Forecast,
    ForecastColumn,
    ForecastItem,
    LabelSummary,
)
from stream_knn.features.encoding import FeatureEncoding
from tests.streams import configure

HORIZONS = np.array([8, 32, 128, 512, 2**60])
# The columns of a forecast: three classes, or a number.
KINDS = pytest.mark.parametrize("columns", [3, 1], ids=["class", "number"])
ENCODING = FeatureEncoding(configure(2))


def draw_forecast(rng, columns, point=(0.0, 0.0), **item):
    """One in which every part has had its say, at random. Its structs take keys, not attributes."""
    is_class, shape = columns > 1, (len(HORIZONS), 32)

    def figures(*shape):
        return rng.dirichlet([2] * columns, shape) if is_class else rng.normal(size=(*shape, 1))

    fields = ("prior", "base_now", "mix", "average", "stacked", "anchored", "combined", "vote")
    each = ForecastColumn.new(columns, is_known=True, **{name: figures() for name in fields})
    each["linear"], each["linear_level"] = rng.normal(size=(2, columns))
    truth = rng.integers(columns) if is_class else rng.normal()
    shared = ForecastItem.new(**{"is_class": is_class, "truth": truth, "error": 0.7} | item)[0]
    shared["horizons"][: len(HORIZONS)] = HORIZONS
    shared["horizon_shares"][: len(HORIZONS)] = rng.dirichlet([1] * len(HORIZONS))
    labels = 1.0 * rng.integers(columns, size=shape) if is_class else rng.normal(size=shape)
    then, now = LabelSummary.new(2, seen=[400, 900], spread=[2.0, 2.5])
    distances, votes = np.sort(rng.uniform(1, 2, shape)), figures(len(HORIZONS), len(KS))
    return Forecast(shared, each, np.array(point), labels, distances, votes, then, now)


@functools.cache
def callable_from_python(function):
    return numba.njit(function.py_func, error_model="numpy")


def run(function, *arguments):
    return callable_from_python(function)(*arguments)


def target_of(forecast):
    """The label, with an entry for each column."""
    columns, truth = len(forecast.columns), forecast.item["truth"]
    return np.eye(columns)[int(truth)] if columns > 1 else np.array([truth])


def bounded_loss(forecast, figures):
    """Along the last axis: half the Brier score, or a miss as a share of itself and 3 errors."""
    misses = figures - target_of(forecast)
    if misses.shape[-1] > 1:
        return (misses**2).sum(axis=-1) / 2
    return np.abs(misses[..., 0]) / (np.abs(misses[..., 0]) + 3 * forecast.item["error"])


def log_likelihood(forecast, scores, spread):
    """Of the label, given each column's log-odds or, for a number, its mean in spreads."""
    if len(scores) > 1:
        return scores @ target_of(forecast) - np.log(np.exp(scores).sum())
    return -((forecast.item["truth"] / spread - scores[0]) ** 2) / 2


def finite_gradient(function, at, step=1e-5):
    """By central differences. The function's own axes, if any, come last."""
    moves = step * np.eye(at.size).reshape(-1, *at.shape)
    slopes = np.array([(function(at + move) - function(at - move)) / (2 * step) for move in moves])
    return slopes.reshape(at.shape + slopes.shape[1:])
