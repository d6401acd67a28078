"""The adaptive estimator, on synthetic streams whose truth is known."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine

from stream_knn.batch import QUERY, SAMPLE
from stream_knn.engine import Engine
from tests.streams import ask, configure, events, prequential, samples


def run(points, labels, target="class", **settings):
    config = configure(points.shape[1], {"y": target}, **settings)
    engine = Engine(config)
    return engine, engine.process(prequential(config, points, labels))


def errors(got, labels):
    classes, positions = np.unique(labels.astype(str), return_inverse=True)
    return got.targets["y"].among(classes)[0] != positions


def chance_of_one(got):
    columns = got.targets["y"]
    return np.where(np.isnan(columns.value), np.nan, columns.among(["1"])[1][:, 0])


def ring(seed, rows, size=2, noise=0.05):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(rows, size))
    return points, ((np.hypot(*points.T[:2]) < 1.18) ^ (rng.random(rows) < noise)).astype(int)


def late_labels(config, points, labels, lag, with_times=True):
    """Each label comes `lag` queries after its own."""
    rows = np.tile(np.arange(len(points)), 2)
    roles = np.repeat([QUERY, SAMPLE], len(points))
    moments = rows + (lag + 0.5) * (roles == SAMPLE)
    times = rows if with_times else np.where(roles == QUERY, rows, np.nan)
    batch = events(
        config, roles, points[rows], labels[rows], ids=rows, time=times, label_time=moments
    )
    return batch.take(np.argsort(moments, kind="stable"))


@pytest.mark.parametrize("seed", range(3))
def test_a_flip_of_the_labels_is_reported_and_followed(seed):
    points, labels = ring(seed, 13_000)
    labels[10_000:] ^= 1
    engine, got = run(points, labels)
    first = engine.take_drift_events()[0]
    assert 10_000 < first.learned <= 10_300
    assert first.features == []
    assert errors(got, labels)[10_200:10_700].mean() < 0.22
    horizons = [each.window.horizon for each in got.to_list()]
    assert np.median(horizons[10_200:10_500]) < 400 < np.median(horizons[8000:10_000])


def test_a_drift_event_names_the_feature_that_moved():
    points, labels = ring(0, 6000, size=4)
    points[5000:, 3] += 1.5
    labels[5000:] ^= 1
    assert run(points, labels)[0].take_drift_events()[0].features == ["x3"]


@pytest.mark.parametrize(("target", "noise"), [("class", 0.1), ("class", 0.5), ("number", 0.2)])
def test_a_stationary_stream_raises_no_drift_event(target, noise):
    assert run(*ring(3, 100_000, noise=noise), target, window=10_000)[0].stats().drift_events == 0


def test_noise_features_get_little_weight_and_cost_little():
    points, labels = ring(1, 15_000, size=12)
    engine, noisy = run(points, labels)
    _, clean = run(points[:, :2], labels)
    weights = list(engine.feature_weights().values())
    assert min(weights[:2]) > 5 * max(weights[2:])
    assert errors(noisy, labels)[5000:].mean() < errors(clean, labels)[5000:].mean() + 0.01


def test_a_change_of_unit_changes_no_prediction():
    points, labels = ring(2, 5000, size=3)
    (_, got), (_, rescaled) = (
        run(points, labels),
        run(points * [1609.344, 1, 1e-6] + [0, 273.15, 0], labels),
    )
    assert np.allclose(chance_of_one(got), chance_of_one(rescaled), atol=1e-6, equal_nan=True)
    assert (got.neighbor_ids[20:] == rescaled.neighbor_ids[20:]).all()


def test_a_projection_beats_feature_weights_on_a_diagonal():
    points = np.random.default_rng(0).normal(size=(8000, 5))
    labels = (np.sin(points.sum(axis=1) * 1.3) > 0).astype(int)
    plain, projected = (
        errors(run(points, labels, projection=on)[1], labels) for on in (False, True)
    )
    assert projected[4000:].mean() < 0.6 * plain[4000:].mean()


def test_probabilities_are_calibrated_and_never_certain():
    rng = np.random.default_rng(4)
    points = rng.normal(size=(20_000, 3))
    true = 1 / (1 + np.exp(2 - 2 * np.sin(2 * points[:, 0]) - points[:, 1]))
    chances = chance_of_one(run(points, (rng.random(20_000) < true).astype(int))[1])
    assert 0 < np.nanmin(chances[50:]) < np.nanmax(chances[50:]) < 1
    for tenth in np.array_split(2000 + np.argsort(chances[2000:]), 10):
        assert chances[tenth].mean() == pytest.approx(true[tenth].mean(), abs=0.025)


def test_a_few_neighbors_never_give_certainty():
    config = configure(1)
    [got] = ask(config, samples(config, [5] * 10, [1] + [0] * 9), [5])
    assert got.targets["y"].probabilities["1"] == pytest.approx(0.1, abs=0.05)
    [got] = ask(config, samples(config, [0, 0.1, 9, 9.1], "aabb"), [0])
    assert 0.5 < got.targets["y"].probabilities["a"] < 0.95
    assert sum(got.targets["y"].vote.values()) == pytest.approx(1)


@pytest.mark.parametrize("lag", [0, 300])
@pytest.mark.parametrize(("adaptive", "coverage"), [(True, 0.9), (True, 0.6), (False, 0.9)])
def test_intervals_cover_through_a_sudden_shift(lag, adaptive, coverage):
    rng = np.random.default_rng(5)
    points, after = rng.normal(size=(30_000, 2)), np.arange(30_000) > 12_000
    labels = 3 * points[:, 0] + 20 * after + rng.exponential(1 + 2 * after)
    config = configure(2, {"y": {"kind": "number", "coverage": coverage}}, 5000, adaptive=adaptive)
    low, high = (
        Engine(config).process(late_labels(config, points, labels, lag)).targets["y"].interval.T
    )
    assert ((low <= labels) & (labels <= high))[3000:].mean() == pytest.approx(coverage, abs=0.02)


def test_one_wild_label_does_not_spoil_a_number():
    points = np.random.default_rng(6).normal(size=(6000, 2))
    labels = 3 * points[:, 0]
    spoiled = np.where(np.arange(6000) == 1000, 1e12, labels)
    clean, wild = (
        np.abs(run(points, each, "number")[1].targets["y"].value - labels)
        for each in (labels, spoiled)
    )
    assert max(np.median(wild[2000:]), np.median(clean[2000:])) < 0.01 * labels.std()


def test_a_lone_extreme_label_does_not_sway_its_neighbors():
    points = np.random.default_rng(6).normal(size=2000)
    config = configure(1, {"y": "number"})
    learned = samples(config, points, np.where(np.arange(2000) == 900, 1e6, points))
    for got in ask(config, learned, points[900] + np.linspace(-0.05, 0.05, 11)):
        assert got.targets["y"].value == pytest.approx(points[900], abs=3)


def test_a_number_that_was_never_negative_is_not_predicted_so():
    points, noise = np.random.default_rng(7).normal(size=(2, 2000, 1))
    columns = run(points, np.exp(points + 2 * noise)[:, 0], "number")[1].targets["y"]
    assert min(columns.value[30:].min(), columns.interval[30:].min()) >= 0


@pytest.mark.parametrize("load", [load_iris, load_wine, load_digits])
def test_a_table_sorted_by_class_is_not_mistaken_for_drift(load):
    points, labels = load(return_X_y=True)
    held_out = np.arange(len(points)) % 5 == 0
    order = np.flatnonzero(~held_out)[np.argsort(labels[~held_out], kind="stable")]
    config = configure(points.shape[1])
    got = ask(config, samples(config, points[order], labels[order]), points[held_out])
    assert np.mean([int(each.targets["y"].value) for each in got] == labels[held_out]) > 0.85


def test_tuning_sees_nothing_learned_after_a_samples_own_time():
    """Labels come in runs of 40 and arrive 200 late, so only the future can predict them.

    Without the samples' times there is no bound, and the record shows the leak.
    """
    rng = np.random.default_rng(7)
    points, labels = rng.normal(size=(12_000, 1)), rng.integers(2, size=300).repeat(40)
    config, losses = configure(1), []
    for with_times in (True, False):
        engine = Engine(config)
        chances = chance_of_one(
            engine.process(late_labels(config, points, labels, 200, with_times))
        )
        losses.append((engine.stats().quality["y"].loss, np.mean((chances - labels)[-3000:] ** 2)))
    (believed, real), (leaky_believed, leaky_real) = losses
    assert believed == pytest.approx(real, abs=0.03)
    assert leaky_believed < 0.1 < real < leaky_real


def test_a_sample_whose_old_window_has_gone_is_scored_against_what_is_left():
    points, labels = ring(8, 3000)
    config = configure(2, window=200)
    engine = Engine(config)
    engine.process(late_labels(config, points, labels, 500))
    stats = engine.stats()
    assert stats.learned == 3000 and stats.quality["y"].scored > 2990
    assert stats.untuned > 2700


def test_hnsw_is_as_accurate_as_exact_search():
    points, labels = ring(9, 14_000, size=6)
    exact, graphs = (
        errors(run(points, labels, window=9000, index=name)[1], labels)
        for name in ("exact", "hnsw")
    )
    assert graphs.mean() == pytest.approx(exact.mean(), abs=0.005)
