import pytest
from river import checks, datasets, dummy, evaluate, metrics, neighbors, stats

from stream_knn.river import KNNClassifier, KNNRegressor


@pytest.mark.parametrize("model", [KNNClassifier(), KNNRegressor(n_neighbors=5)], ids=str)
def test_rivers_own_checks_pass(model):
    checks.check_estimator(model)


def test_the_textbook_regressor_agrees_with_rivers():
    ours = KNNRegressor(n_neighbors=3, window_size=50, scale="none")
    search = neighbors.LazySearch(window_size=50)
    theirs = neighbors.KNNRegressor(n_neighbors=3, engine=search, aggregation_method="mean")
    for x, y in datasets.synth.Friedman(seed=0).take(300):
        assert ours.predict_one(x) == pytest.approx(theirs.predict_one(x))
        ours.learn_one(x, y)
        theirs.learn_one(x, y)


def test_progressive_validation_beats_the_dummies():
    def accuracy(model):
        return evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get()

    def error(model):
        return evaluate.progressive_val_score(datasets.TrumpApproval(), model, metrics.MAE()).get()

    assert accuracy(KNNClassifier()) > accuracy(dummy.PriorClassifier()) + 0.2
    assert error(KNNRegressor()) < error(dummy.StatisticRegressor(stats.Mean())) / 2


def test_a_feature_that_appears_later_is_used_and_labels_keep_their_type():
    model = KNNClassifier(n_neighbors=1)
    for _ in range(40):
        model.learn_one({"id": 1.0}, (0, "old"))
    for number in range(40):
        model.learn_one({"id": 1.0, 7: "ab"[number % 2]}, bool(number % 2))
    assert [model.predict_one({"id": 1.0, 7: each}) for each in "ab"] == [False, True]
