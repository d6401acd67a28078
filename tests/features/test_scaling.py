"""Scaling uses past samples only, and survives what real columns do."""

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from stream_knn.batch import FORGET, Batch
from stream_knn.engine import Engine
from tests.streams import ask, configure, events, queries, samples

MODES = pytest.mark.parametrize("adaptive", [False, True])


def test_ordinary_columns_get_their_standard_deviation():
    points = np.random.default_rng(0).normal(size=(1025, 3)) * [1, 1000, 0.001]
    config = configure(3, adaptive=False, k=3)
    [got] = ask(config, samples(config, points[:-1], np.zeros(1024)), points[-1:])
    scaled = StandardScaler().fit(points[:-1]).transform(points)
    assert got.neighbors.distances == pytest.approx(
        np.sort(np.linalg.norm(scaled[:-1] - scaled[-1], axis=1))[:3]
    )


def test_a_vector_has_one_scale():
    points = np.random.default_rng(0).normal(size=(513, 2)) * [1, 100]
    config = configure({"v": {"kind": "vector", "size": 2}}, adaptive=False, k=3)
    [got] = ask(config, samples(config, points[:-1], np.zeros(512)), points[-1:])
    plain = np.sort(np.linalg.norm(points[:-1] - points[-1], axis=1))[:3]
    assert got.neighbors.distances == pytest.approx(plain / np.sqrt(points[:-1].var(axis=0).sum()))


@MODES
@pytest.mark.parametrize("place", [0, 150])
@pytest.mark.parametrize("odd", [1e12, -1e30, np.nan])
def test_one_wild_or_missing_value_does_no_harm(adaptive, place, odd):
    rng = np.random.default_rng(1)
    points = rng.normal(10, 1, (700, 2))
    labels = (points[:, 0] > 10).astype(int)
    points[place, 0] = odd
    config = configure(2, adaptive=adaptive)
    got = ask(config, samples(config, points[:600], labels[:600]), points[600:])
    assert np.mean([each.targets["y"].value for each in got] == labels[600:].astype(str)) > 0.9
    assert np.isfinite([each.neighbors.distances for each in got]).all()


@MODES
def test_a_constant_column_that_changes_is_flagged_and_finite(adaptive):
    points = np.column_stack([np.random.default_rng(2).normal(size=1000), np.full(1000, 7.0)])
    config = configure(2, adaptive=adaptive)
    same, other = ask(config, samples(config, points, np.zeros(1000)), [[0, 7], [0, 7.001]])
    assert (same.reasons, other.reasons) == ([], ["far"])
    assert np.isfinite(other.neighbors.distances).all()


def test_a_missing_value_counts_as_a_typical_difference():
    points = np.random.default_rng(3).normal(size=(512, 2))
    config = configure(2, adaptive=False, k=1)
    [got] = ask(config, samples(config, points, np.zeros(512)), [[points[5, 0], np.nan]])
    assert (got.neighbors.ids, got.reasons) == (["5"], ["far", "missing:x1"])
    assert got.neighbors.distances == pytest.approx([np.sqrt(2)])


def test_samples_with_gaps_are_not_an_outlying_querys_neighbors():
    points = np.random.default_rng(3).normal(size=3000)
    labels = (points > 0).astype(int)
    points[::20] = np.nan
    config = configure(1, adaptive=False)
    got = ask(config, samples(config, points, labels), [6, -6])
    assert [each.targets["y"].probabilities["1"] for each in got] == [1, 0]


def test_a_forgotten_sample_leaves_the_scale_at_the_next_refresh():
    points = np.random.default_rng(4).normal(size=256) * np.where(np.arange(256) < 100, 3, 1)
    config = configure(1, adaptive=False, k=1)
    learned, engine = samples(config, points, np.zeros(256)), Engine(config)
    forgets = events(config, FORGET, np.zeros(100))
    engine.process(
        Batch.concatenate([learned.take(slice(200)), forgets, learned.take(slice(200, None))])
    )
    [[distance]] = engine.process(queries(config, [9.0])).distances
    assert distance == pytest.approx((9 - points[100:].max()) / points[100:].std())
