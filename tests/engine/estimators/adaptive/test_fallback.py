"""The fallback on the whole window, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import fallback
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    draw_forecast,
    run,
)


@pytest.mark.parametrize(("loss", "trust"), [(0.01, 1), (0.075, 0.5), (0.2, 0)])
def test_a_query_that_strays_is_answered_by_the_whole_window_if_that_has_a_good_record(loss, trust):
    rng, state = np.random.default_rng(0), fallback.new_state(ENCODING, 3)
    mean, deviation, shares = np.zeros(4), np.zeros(4), []
    for seen in range(150):
        forecast = draw_forecast(rng, 3, near_loss=loss / 0.02, baseline_loss=0.2)
        forecast.now["seen"] = seen
        forecast.distances[0] *= 10 if seen == 149 else 1
        closeness = forecast.distances[-1, 2] / forecast.distances[:-1, 2]
        strayed = max(0, *(mean - closeness) / (deviation + 0.02))
        shares.append(share := trust / (1 + np.exp(4 * (3 - strayed))))
        mixed = (1 - share) * forecast.columns["combined"] + share * forecast.votes[-1, 1]
        doubt = max(1 / 403, 0.04 * share)
        run(fallback.predict, state, forecast)
        assert_allclose(forecast.columns["combined"], (1 - doubt) * mixed + doubt / 3, atol=1e-6)

        run(fallback.update, state, forecast)
        step = 1 / min(seen + 1, 100)
        deviation += step * (np.abs(closeness - mean) * (seen > 0) - deviation)
        mean += step * (closeness - mean)
    assert np.median(shares) < 0.01 and shares[-1] == pytest.approx(trust, abs=0.01)
