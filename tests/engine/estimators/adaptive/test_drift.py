"""Drift events, against a plain CUSUM."""

import numpy as np

from stream_knn.engine.estimators.adaptive import drift
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    HORIZONS,
    draw_forecast,
    run,
)


def test_a_shorter_horizon_takes_over_once_its_summed_gain_passes_the_threshold():
    rng, state = np.random.default_rng(0), drift.new_state(ENCODING, 3)
    losses = rng.uniform(0.2, 0.3, (400, len(HORIZONS)))
    losses[200:, 2:] += 0.3
    sums, collapses = np.zeros((len(losses) + 1, len(HORIZONS))), []
    for at, row in enumerate(losses):
        sums[at + 1] = np.maximum(sums[at] + row[-1] - row - 0.02, 0)
        forecast = draw_forecast(rng, 3, is_first_target=True, collapsed_to=-1)
        forecast.item["losses"][: len(row), 3] = row
        run(drift.update, state, forecast)
        if forecast.item["collapsed_to"] != -1:
            collapses.append([at + 1, forecast.item["collapsed_to"]])
    assert collapses == np.argwhere(sums > 10)[:1].tolist()
    assert 200 < collapses[0][0] < 250
