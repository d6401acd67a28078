"""The learned distance's gradient, against finite differences."""

import numba
import numpy as np
from numpy.testing import assert_allclose

from stream_knn.engine.estimators.adaptive import nca
from stream_knn.engine.events import Events
from stream_knn.features.distance import build_distance, distance, find_units
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.scaling import estimate_scales
from stream_knn.window import SampleHeader, WindowColumns
from tests.engine.estimators.adaptive.forecasts import (
    HORIZONS,
    KINDS,
    draw_forecast,
    finite_gradient,
    run,
    target_of,
)
from tests.streams import EVERY_KIND, configure, every_kind

K = 32


@numba.njit
def distances_to(metric, scalars, vectors):
    return np.array(
        [distance(metric, scalars[K], vectors[K], scalars[at], vectors[at]) for at in range(K)]
    )


def soft_merit(squares, merits):
    weights = np.exp(-squares / (0.3 * squares.mean()))
    return np.average(merits, weights=weights)


def teach(config, values, columns):
    """Teach one label, whose query is the last row and whose neighbors are the others."""
    encoding, rng = FeatureEncoding(config), np.random.default_rng(0)
    _, scalars, vectors, _ = Events.allocate(K + 1, encoding, 1)
    encoding.encode(values, scalars, vectors)
    units = find_units(encoding, estimate_scales(encoding, scalars, vectors, np.arange(K + 1)))
    learner, forecast = (
        nca.OnlineNCA(encoding, config.model.projection),
        draw_forecast(rng, columns),
    )
    metric = learner.predict(units)
    forecast.item["horizon_shares"][: len(HORIZONS)] = np.eye(len(HORIZONS))[-1]
    forecast.distances[-1] = distances_to(metric, scalars, vectors)
    samples = WindowColumns(SampleHeader.new(K), scalars, vectors, np.zeros((K, 1)), 0)
    around = nca.Neighborhood(scalars[K], vectors[K], np.tile(np.arange(K), (len(HORIZONS), 1)))
    run(nca.update, learner.gradient, metric, samples, around, forecast)

    labels, vote = forecast.labels[-1], forecast.columns["vote"]
    residual = target_of(forecast) - vote
    merits = residual[labels.astype(int)] if columns > 1 else residual / 2 * (labels - vote) / 2
    return learner, merits, (encoding, units, scalars, vectors)


@KINDS
def test_the_gains_follow_the_gradient_of_the_soft_vote_for_every_kind_of_feature(columns):
    values = every_kind(np.random.default_rng(1), K + 1)
    learner, merits, (encoding, units, *points) = teach(configure(EVERY_KIND), values, columns)

    def merit(log_squares):
        metric = build_distance(encoding, units, np.exp(log_squares / 2), np.zeros((0, 0)))
        return soft_merit(distances_to(metric, *points) ** 2, merits)

    expected = finite_gradient(merit, np.zeros(len(EVERY_KIND)))
    assert np.abs(expected).min() > 1e-6
    assert_allclose(learner.gradient.sums, expected, atol=1e-8)

    assert learner.step(samples=1000)
    assert np.corrcoef(np.log(learner.weights), np.sign(expected))[0, 1] > 0.5


def test_the_projection_follows_the_gradient_of_the_soft_vote():
    values = np.random.default_rng(2).normal(size=(K + 1, 3)) * [1, 10, 100]
    learner, merits, _ = teach(configure(3, projection=True), values, 3)
    gaps = (values[:K] - values[K]) / values.std(axis=0)
    expected = finite_gradient(lambda at: soft_merit((gaps @ at * gaps).sum(1), merits), np.eye(3))
    assert_allclose(learner.gradient.sums[3:].reshape(3, 3), expected, atol=1e-8)
