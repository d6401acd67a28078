"""The anchor, against constrained least squares."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from stream_knn.engine.estimators.adaptive import anchor
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    draw_forecast,
    run,
    target_of,
)


def test_the_pulls_are_the_best_convex_combination():
    rng, state = np.random.default_rng(0), anchor.new_state(ENCODING, 3)
    offsets, misses, count = [], [], 1500
    for _ in range(count):
        forecast = draw_forecast(rng, 3)
        forecast.now["seen"] = 1e6
        votes, stacked = forecast.votes[-1, 1:], forecast.columns["stacked"]
        forecast.item["truth"] = rng.choice(3, p=[0.5, 0.3, 0, 0.2] @ np.vstack([votes, stacked]))
        run(anchor.predict, state, forecast)
        pulls = state.fit["pulls"][0]
        assert_allclose(forecast.columns["anchored"], stacked + pulls @ (votes - stacked))
        run(anchor.update, state, forecast)
        offsets.append((votes - stacked).T)
        misses.append(target_of(forecast) - stacked)

    weights = np.repeat((1 - 1 / 5000) ** np.arange(count)[::-1], 3)
    offsets, misses = np.vstack(offsets), np.concatenate(misses)
    penalties = 0.1 * np.sqrt(weights @ offsets**2)
    best = minimize(
        lambda at: (weights @ (misses - offsets @ at) ** 2 + at @ at) / 2 + penalties @ at,
        np.zeros(3),
        bounds=[(0, 1)] * 3,
        constraints={"type": "ineq", "fun": lambda at: 0.98 - at.sum()},
    )
    assert best.x[0] > 0.3
    assert_allclose(state.fit["pulls"][0], best.x, atol=0.005)


def test_a_number_is_pulled_to_the_vote_that_is_nearest_in_absolute_error():
    rng, state = np.random.default_rng(1), anchor.new_state(ENCODING, 1)
    for step in range(2000):
        forecast = draw_forecast(rng, 1, median=rng.normal())
        forecast.item["truth"] = forecast.item["median"] + (1000 if step % 20 == 0 else 0)
        run(anchor.predict, state, forecast)
        run(anchor.update, state, forecast)
    assert_allclose(state.fit["pulls"][0], [0, 0, 0.98], atol=0.03)
