"""The experts, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import experts
from tests.engine.estimators.adaptive.forecasts import (
    ENCODING,
    HORIZONS,
    KINDS,
    bounded_loss,
    draw_forecast,
    run,
)


def plain_votes(labels, columns):
    votes = np.empty((len(labels), 4, columns))
    for horizon in reversed(range(len(labels))):
        known = labels[horizon][~np.isnan(labels[horizon])]
        figures = np.eye(columns)[known.astype(int)] if columns > 1 else known[:, None]
        for at, k in enumerate((1, 4, 12, 32)):
            if len(known):
                votes[horizon, at] = np.average(figures[:k], 0, k - np.arange(len(known))[:k])
            else:
                votes[horizon, at] = votes[horizon + 1, at]
    return votes


@KINDS
def test_votes_are_mixed_by_their_discounted_losses(columns):
    rng, state = np.random.default_rng(0), experts.new_state(ENCODING, columns)
    losses = np.zeros((len(HORIZONS), 4))
    for step in range(60):
        forecast = draw_forecast(rng, columns)
        forecast.labels[rng.random(forecast.labels.shape) < 0.2] = np.nan
        forecast.labels[step % 4] = np.nan
        run(experts.predict, state, forecast)

        votes, weights = plain_votes(forecast.labels, columns), np.exp(-2 * losses)
        weights /= weights.sum()
        assert_allclose(forecast.votes, votes, atol=1e-12)
        assert_allclose(forecast.columns["mix"], np.tensordot(weights, votes), atol=1e-4)
        assert_allclose(forecast.item["horizon_shares"][:5], weights.sum(axis=1), atol=1e-4)

        run(experts.update, state, forecast)
        losses = 0.98 * losses + bounded_loss(forecast, votes)


@pytest.mark.parametrize(("lag", "first"), [(0, 2), (600, 3), (10**6, 4)])
def test_the_average_leaves_out_short_horizons_and_those_within_the_lag(lag, first):
    forecast = draw_forecast(np.random.default_rng(1), 3, lag=lag)
    run(experts.predict, experts.new_state(ENCODING, 3), forecast)
    assert_allclose(forecast.columns["average"], plain_votes(forecast.labels, 3)[first:, 3].mean(0))
