"""When the mix overrules the fitted figure, against plain NumPy."""

import numpy as np
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import overrule
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    KINDS,
    bounded_loss,
    draw_forecast,
    run,
    target_of,
)


@KINDS
def test_the_mix_has_a_say_by_its_lead(columns):
    rng, state, lead = np.random.default_rng(0), overrule.new_state(ENCODING, columns), 0.0
    says = []
    for step in range(120):
        forecast = draw_forecast(rng, columns, mix_weight=0.1, average_weight=0.3, lag=10)
        forecast.then["seen"] = 5 * step
        if step > 40:
            forecast.columns["mix"] = target_of(forecast)
        mix, average, anchored = (forecast.columns[name] for name in ("mix", "average", "anchored"))
        run(overrule.predict, state, forecast)
        says.append(say := max(1 / (1 + np.exp(4 - 2 * lead)), 400 / (400 + (5 * step) ** 2)))
        assert_allclose(forecast.columns["combined"], say * mix + (1 - say) * anchored, atol=1e-12)
        neighbors = say * mix + (1 - say) * (mix + 3 * average) / 4
        assert_allclose(forecast.columns["vote"], neighbors, atol=1e-12)

        run(overrule.update, state, forecast)
        lead = 0.98 * lead + (bounded_loss(forecast, anchored) - bounded_loss(forecast, mix)) / 1.2
    assert says[0] == 1 and min(says) < 0.1 and says[-1] > 0.9
