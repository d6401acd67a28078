"""The linear model, against plain NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stream_knn.batch import category_code
from stream_knn.engine.estimators.adaptive import linear
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.scaling import estimate_scales
from tests.engine.estimators.adaptive.forecasts import (
    KINDS,
    draw_forecast,
    finite_gradient,
    log_likelihood,
    run,
)
from tests.streams import configure

FEATURES = {"x": "number", "hour": {"kind": "cyclic", "period": 24}}


def new_model(rng, columns, features=FEATURES):
    encoding = FeatureEncoding(configure(features))
    state = linear.new_state(encoding, columns)
    points = rng.normal(5, 2, (500, len(features)))
    scales = estimate_scales(encoding, points, np.empty((500, 0), np.float32), np.arange(500))
    linear.rescale(state, encoding, scales)
    return state, points[:, 0]


def plain_terms(x, hour, xs):
    score, angle = np.clip((x - xs.mean()) / xs.std(), -4, 4), 2 * np.pi * hour / 24
    number = [0, 0, 1] if np.isnan(x) else [score, abs(score) - 0.8, 0]
    return np.array([1, *number, np.cos(angle), np.sin(angle), 0])


@KINDS
def test_it_learns_by_adagrad_along_the_likelihood_s_gradient(columns):
    rng = np.random.default_rng(0)
    (state, xs), weights = new_model(rng, columns), np.zeros((7, columns))
    squares, level = np.zeros(7), np.zeros(columns)
    for x in [*rng.normal(5, 2, 30), np.nan, 100.0, 5.0]:
        forecast = draw_forecast(rng, columns, (x, rng.uniform(0, 24)), lag=250)
        terms, base = plain_terms(*forecast.point, xs), forecast.columns["base_now"]
        run(linear.predict, state, forecast)
        trust = 400 / (400 + 300)
        assert_allclose(
            forecast.columns["linear"], (terms @ weights - level / 5) * trust, atol=1e-8
        )
        assert_allclose(forecast.columns["linear_level"], level * trust, atol=1e-8)

        run(linear.update, state, forecast)
        prior = np.log(base * 900 + 0.5) if columns > 1 else base / 2.5
        gradient = finite_gradient(
            lambda at, terms=terms, prior=prior, forecast=forecast: log_likelihood(
                forecast, prior + terms @ at, 2.5
            ),
            weights,
        )
        level += (terms @ weights - level) / 200
        squares = np.where(terms, 0.9998, 1) * squares + (gradient**2).sum(axis=1)
        weights = weights + 0.1 * gradient / np.sqrt(1 + squares)[:, None]
    assert_allclose(state.weights[0], weights, atol=1e-8)


def test_each_category_value_learns_an_offset_of_its_own():
    rng, effects = np.random.default_rng(1), {"a": -1.0, "b": 0.0, "c": 2.0}
    state, _ = new_model(rng, 1, {"shop": "category"})
    for name in [*effects] * 300:
        forecast = draw_forecast(rng, 1, [category_code(name)], truth=2.5 * effects[name])
        forecast.columns["base_now"] = 0
        run(linear.update, state, forecast)
    for name, effect in effects.items():
        run(linear.predict, state, forecast := draw_forecast(rng, 1, [category_code(name)]))
        assert forecast.columns["linear"] == pytest.approx(effect * 4 / 7, abs=0.01)
