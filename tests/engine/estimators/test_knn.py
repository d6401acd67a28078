"""The textbook estimator, against scikit-learn and worked examples."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

from stream_knn.engine import Engine
from tests.streams import ask, configure, prequential, samples

BOTH = {"y": "class", "minutes": "number"}
INDEXES = pytest.mark.parametrize("index", ["exact", "hnsw"])


def textbook(features=1, targets=None, **more):
    return configure(features, targets, **{"adaptive": False, "scale": "none"} | more)


@INDEXES
@pytest.mark.parametrize(
    ("k", "weights", "late", "minutes", "answer"),
    [
        (3, "uniform", 0.3333, 20, "0"),
        (3, "distance", 0.5455, 16.3636, "1"),
        (1, "uniform", 1, 10, "1"),
    ],
)
def test_worked_example(index, k, weights, late, minutes, answer):
    config = textbook(1, BOTH, k=k, weights=weights, index=index)
    [got] = ask(config, samples(config, [1.9, 2.2, 2.3], [1, 0, 0], [10, 20, 30]), [2.0])
    assert got.neighbors.distances == pytest.approx([0.1, 0.2, 0.3][:k])
    assert got.neighbors.labels == {"y": ["1", "0", "0"][:k], "minutes": [10, 20, 30][:k]}
    assert got.targets["y"].value == answer
    assert got.targets["y"].probabilities["1"] == pytest.approx(late, abs=1e-4)
    assert got.targets["minutes"].value == pytest.approx(minutes, abs=1e-4)
    assert (got.low_support, got.window.size, got.window.learned) == (False, 3, 3)


@pytest.mark.parametrize("size", [None, 6, 48], ids=["numbers", "short vector", "long vector"])
@pytest.mark.parametrize(
    "metric",
    [{"metric": name} for name in ("euclidean", "manhattan", "chebyshev", "cosine")]
    + [{"metric": "minkowski", "p": p} for p in (1.5, 3)],
    ids=lambda each: "-".join(map(str, each.values())),
)
def test_distances_match_scikit_learn_on_a_sliding_window(metric, size):
    window, k = 3000, 7
    points = np.random.default_rng(0).normal(size=(7000, size or 5)) + 0.5
    features = {"v": {"kind": "vector", "size": size}} if size else 5
    config = textbook(features, window=window, k=k, index="exact", **metric)
    got = Engine(config).process(prequential(config, points, np.zeros(7000)))
    for row in range(k, 7000, 233):
        first = max(0, row - window)
        oracle = NearestNeighbors(algorithm="brute", **metric).fit(points[first:row])
        distances, places = oracle.kneighbors(points[[row]], k)
        assert got.distances[row] == pytest.approx(distances[0], rel=1e-5)
        assert got.neighbor_ids[row].tolist() == [str(first + each) for each in places[0]]


@INDEXES
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(("load", "window"), [(load_iris, 60), (load_digits, 1200)])
def test_votes_match_scikit_learn_where_there_is_no_tie(index, weights, load, window):
    points, classes = load(return_X_y=True)
    order = np.random.default_rng(1).permutation(len(points))
    points, classes, k = points[order], classes[order], 5
    config = textbook(points.shape[1], BOTH, window=window, k=k, weights=weights, index=index)
    got = Engine(config).process(prequential(config, points, classes, classes * 1.5)).to_list()
    compared = 0
    for row in range(20, len(points), 1 + len(points) // 130):
        past, asked = slice(max(0, row - window), row), points[[row]]
        settings = {"n_neighbors": k, "weights": weights, "algorithm": "ball_tree"}
        classifier = KNeighborsClassifier(**settings).fit(points[past], classes[past])
        [distances], _ = classifier.kneighbors(asked, k + 1)
        if distances[k] - distances[k - 1] < 1e-9:
            continue
        compared += 1
        shares = dict(
            zip(map(str, classifier.classes_), classifier.predict_proba(asked)[0], strict=True)
        )
        assert got[row].targets["y"].probabilities == pytest.approx(shares)
        if sum(np.isclose(list(shares.values()), max(shares.values()))) == 1:
            assert got[row].targets["y"].value == str(classifier.predict(asked)[0])
        regressor = KNeighborsRegressor(**settings).fit(points[past], classes[past] * 1.5)
        assert got[row].targets["minutes"].value == pytest.approx(regressor.predict(asked)[0])
    assert compared > 50


def test_neighbors_at_distance_zero_share_the_vote():
    config = textbook(k=4, weights="distance")
    [got] = ask(config, samples(config, [1, 1, 1, 1.001], "abbc"), [1])
    assert got.targets["y"].probabilities == pytest.approx({"a": 1 / 3, "b": 2 / 3, "c": 0})


def test_the_newer_sample_is_nearer_at_equal_distance():
    config = textbook(k=2)
    [got] = ask(config, samples(config, [1, 3, 1, 3], "abcd"), [2])
    assert got.neighbors.ids == ["3", "2"]


@pytest.mark.parametrize(("x", "answer"), [(1.4, "a"), (1.6, "b")])
def test_a_tied_vote_goes_to_the_class_with_the_nearest_neighbor(x, answer):
    config = textbook(k=2)
    assert ask(config, samples(config, [1, 2], "ab"), [x])[0].targets["y"].value == answer


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_identical_rows_each_get_a_vote(weights):
    config = textbook(k=10, weights=weights)
    [got] = ask(config, samples(config, [5] * 10, [1] + [0] * 9), [5])
    assert got.targets["y"].probabilities["1"] == pytest.approx(0.1)


def test_a_threshold_applies_to_yes_without_being_told():
    config = textbook(1, {"y": {"kind": "class", "threshold": 0.2}}, k=3)
    assert (
        ask(config, samples(config, [1, 2, 3], ["no", "no", "yes"]), [1])[0].targets["y"].value
        == "yes"
    )


def test_a_sample_with_no_features_corrects_only_the_labels():
    config = textbook(1, BOTH, k=1)
    [got] = ask(config, samples(config, [5, np.nan], "ab", [7, np.nan], ids=[0, 0]), [5])
    assert (got.neighbors.distances, got.neighbors.labels) == ([0], {"y": ["b"], "minutes": [7]})


def test_a_neighbor_without_a_label_is_listed_and_does_not_vote():
    config = textbook(1, BOTH, k=2)
    [got] = ask(config, samples(config, [1, 2], "ab", [np.nan, 7]), [1])
    assert got.neighbors.labels["minutes"] == [None, 7]
    assert got.targets["minutes"].value == 7


@pytest.mark.parametrize(
    ("decision", "answer"),
    [
        ({}, "0"),
        ({"threshold": 0.2}, "1"),
        ({"threshold": 0.3}, "0"),
        ({"threshold": 0.8, "positive": "0"}, "1"),
        ({"costs": {"false_positive": 1, "false_negative": 4}}, "1"),
        ({"costs": {"false_positive": 1, "false_negative": 2}}, "0"),
        ({"balance": True}, "1"),
    ],
)
def test_the_decision_follows_threshold_costs_or_balance(decision, answer):
    config = textbook(1, {"y": {"kind": "class", **decision}}, k=4)
    labels = np.arange(100) == 50
    [got] = ask(config, samples(config, np.arange(100), labels.astype(int)), [50])
    assert got.targets["y"].probabilities["1"] == 0.25
    assert got.targets["y"].value == answer
