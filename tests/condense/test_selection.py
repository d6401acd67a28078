"""Editing and condensing, judged by scikit-learn on held-out points."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from stream_knn.condense.selection import select
from tests.streams import ask, configure, samples


def waves(seed, size, noise):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-2, 2, (14_000, size))
    truth = (points[:, 1] > np.sin(2 * points[:, 0])).astype(int)
    return points, truth, truth ^ (rng.random(len(truth)) < noise)


def accuracy(points, labels, truth, kept):
    model = KNeighborsClassifier().fit(points[kept], labels[kept])
    return model.score(points[8000:], truth[8000:])


@pytest.mark.parametrize("size", [2, 3])
def test_a_quarter_of_the_samples_keeps_accuracy_within_a_point(size):
    points, truth, _ = waves(0, size, 0)
    config = configure(size, adaptive=False)
    kept = select(config, samples(config, points[:8000], truth[:8000]))
    assert len(kept) <= 2000
    assert accuracy(points, truth, truth, kept) > accuracy(points, truth, truth, slice(8000)) - 0.01


@pytest.mark.parametrize("size", [2, 4])
def test_the_adaptive_model_keeps_its_accuracy_too(size):
    points, truth, _ = waves(3, size, 0)
    config = configure(size)
    learned = samples(config, points[:8000], truth[:8000])
    kept = select(config, learned)
    whole, condensed = (
        np.mean(
            [int(each.targets["y"].value) for each in ask(config, batch, points[8000:])]
            == truth[8000:]
        )
        for batch in (learned, learned.take(kept))
    )
    assert len(kept) <= 2000
    assert condensed > whole - 0.01


def test_editing_helps_under_label_noise():
    points, truth, noisy = waves(1, 2, 0.2)
    config = configure(2, adaptive=False)
    kept = select(config, samples(config, points[:8000], noisy[:8000]))
    assert (
        accuracy(points, noisy, truth, kept) > accuracy(points, noisy, truth, slice(8000)) + 0.015
    )


def test_a_number_target_loses_its_outliers():
    points, _, _ = waves(2, 2, 0)
    truth = np.sin(2 * points[:, 0]) + points[:, 1]
    labels = truth + np.where(np.arange(14_000) % 100 == 0, 50, 0)
    config = configure(2, {"n": "number"}, adaptive=False)
    kept = select(config, samples(config, points[:8000], labels[:8000]))
    assert len(kept) < 4000
    assert not (kept % 100 == 0).any()
    assert (
        KNeighborsRegressor().fit(points[kept], labels[kept]).score(points[8000:], truth[8000:])
        > 0.98
    )
