"""The prior, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import base_rate
from stream_knn.engine.estimators.label_level import NO_LEVEL, Level
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    draw_forecast,
    run,
)


def test_a_class_s_prior_is_its_share_with_half_a_label_added():
    rng, state = np.random.default_rng(0), base_rate.new_state(ENCODING, 3)
    labels = rng.choice(3, 200, p=[0.9, 0.1, 0])
    for label in labels:
        run(base_rate.update_rates, state, float(label))
    forecast = draw_forecast(rng, 3)._replace(then=state.summaries[0])
    run(base_rate.predict, state, forecast)
    assert_allclose(forecast.columns["prior"], (np.bincount(labels, minlength=3) + 0.5) / 201)


def test_a_number_s_prior_is_its_mean_whatever_one_label_is():
    rng, state = np.random.default_rng(1), base_rate.new_state(ENCODING, 1)
    labels = rng.normal(50, 5, 1000)
    run(base_rate.update_mean, state, 50.0, Level(50.0, 4.0, 10.0), 0.0)
    for label in [*labels, 1e12]:
        run(base_rate.update_mean, state, label, NO_LEVEL, 0.0)
    assert state.rates.item() == pytest.approx(labels.mean(), abs=0.05)
    assert state.summaries["spread"] == pytest.approx(np.abs(labels - 50).mean(), rel=0.02)
