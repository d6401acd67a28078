"""The stacker, against plain NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import stacking
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    KINDS,
    draw_forecast,
    finite_gradient,
    log_likelihood,
    run,
)

PLAIN = np.array([0.02, 0.5, 0.5, -0.1, 0.0])


def plain_scores(forecast, coefficients):
    """Log-odds or, for a number, its mean in spreads."""
    prior, mix, average, *line = (
        forecast.columns[name] for name in ("prior", "mix", "average", "linear", "linear_level")
    )
    if len(prior) == 1:
        return prior / 2 + coefficients @ [(mix - prior) / 2, (average - prior) / 2, *line, [0]]
    votes = np.log((0.96 * mix + 0.04 * prior) / prior), np.log(0.8 * average / prior + 0.2)
    return np.log(prior) + coefficients @ [*votes, *line, np.log(prior)]


@KINDS
@pytest.mark.parametrize("lag", [0, 40])
def test_every_eighth_label_brings_a_newton_step(columns, lag):
    rng, state = np.random.default_rng(0), stacking.new_state(ENCODING, columns)
    coefficients, gradient, curvature = PLAIN, np.zeros(5), np.zeros((5, 5))
    stiffness, fading = 5 + (lag / 4) ** 2, 8 / 30_000
    for step in range(1, 33):
        forecast = draw_forecast(rng, columns, lag=lag)
        run(stacking.predict, state, forecast)
        scores = plain_scores(forecast, coefficients)
        expected = np.exp(scores) / np.exp(scores).sum() if columns > 1 else 2 * scores
        assert_allclose(forecast.columns["stacked"], expected, atol=1e-5)

        def slope(at, forecast=forecast):
            def likelihood(each):
                return log_likelihood(forecast, plain_scores(forecast, each), 2.0)

            return finite_gradient(likelihood, at, 1e-4)

        run(stacking.update, state, forecast)
        gradient += slope(coefficients)
        curvature -= finite_gradient(slope, coefficients, 1e-4)
        if step % 8 == 0:
            gradient -= fading * stiffness * (coefficients - PLAIN)
            coefficients = coefficients + np.linalg.solve(
                curvature + stiffness * np.eye(5), gradient
            )
            gradient, curvature = np.zeros(5), curvature * (1 - fading)
    assert np.abs(coefficients - PLAIN).max() > 0.01
    assert_allclose(state.fit["coefficients"][0], coefficients, atol=1e-5)


def test_a_retraction_leaves_the_gradient_of_the_corrected_label():
    corrected, right = (stacking.new_state(ENCODING, 3) for _ in range(2))
    forecast = draw_forecast(np.random.default_rng(1), 3, truth=0, retracted=0)
    run(stacking.predict, corrected, forecast)
    run(stacking.update, corrected, forecast)
    forecast.item["truth"] = 2
    run(stacking.retract, corrected, forecast)
    run(stacking.update, right, forecast)
    assert_allclose(corrected.fit["gradient"], right.fit["gradient"], atol=1e-12)


def test_a_class_that_was_not_yet_learned_has_no_probability():
    forecast = draw_forecast(np.random.default_rng(2), 3)
    forecast.columns["is_known"][1] = False
    run(stacking.predict, stacking.new_state(ENCODING, 3), forecast)
    assert forecast.columns["stacked"][1] == 0
    assert forecast.columns["stacked"].sum() == pytest.approx(1)
