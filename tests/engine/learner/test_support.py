"""The low-support flag and its reasons."""

import numpy as np
import pytest

from stream_knn.batch import FORGET, category_code
from stream_knn.engine import Engine
from stream_knn.prediction import FAR
from tests.streams import ask, configure, events, prequential, queries, samples

MODES = pytest.mark.parametrize("adaptive", [False, True])


@MODES
def test_an_empty_or_small_window_gives_a_flagged_prediction(adaptive):
    config = configure(1, {"y": "class", "n": "number"}, adaptive=adaptive)
    engine = Engine(config)
    [empty] = engine.process(queries(config, [1.0])).to_list()
    assert [each.value for each in empty.targets.values()] == [None, None]
    assert (empty.reasons, empty.support, empty.neighbors.ids) == (["too_few_neighbors"], None, [])
    engine.process(samples(config, [1, 2], "aa", [5, 5]))
    [few] = engine.process(queries(config, [1.0])).to_list()
    assert [each.value for each in few.targets.values()] == ["a", 5]
    assert (few.low_support, few.reasons, few.neighbors.ids) == (
        True,
        ["too_few_neighbors"],
        ["0", "1"],
    )


@MODES
@pytest.mark.parametrize("size", [2, 8])
def test_false_alarms_come_at_the_set_rate_and_far_queries_are_caught(adaptive, size):
    rng = np.random.default_rng(size)
    points = rng.normal(size=(30_000, size))
    config = configure(size, window=10_000, adaptive=adaptive)
    engine = Engine(config)
    got = engine.process(prequential(config, points, (points[:, 0] > 0).astype(int)))
    assert 0.005 <= got.flags[3000:, FAR].mean() <= 0.02
    assert np.quantile(got.support[15_000:], [0.1, 0.5, 0.9]) == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.07
    )
    far = rng.normal(size=(2000, size))
    far[np.arange(2000), rng.integers(size, size=2000)] = rng.choice([-6, 6], 2000)
    assert engine.process(queries(config, far)).flags[:, FAR].mean() >= 0.99


@MODES
def test_a_change_of_unit_stays_flagged_while_no_label_comes(adaptive):
    miles = np.random.default_rng(0).uniform(5, 500, (6000, 2))
    config = configure(2, adaptive=adaptive)
    got = ask(config, samples(config, miles[:3000], np.zeros(3000)), miles[3000:] * [1609, 1])
    assert all(each.reasons == ["far"] for each in got)


@MODES
def test_unseen_categories_and_missing_usual_fields_are_named(adaptive):
    rng = np.random.default_rng(1)
    config = configure({"carrier": "category", "km": "number", "note": "number"}, adaptive=adaptive)
    points = np.column_stack([np.full(600, category_code("a")), rng.normal(size=(600, 2))])
    points[::2, 2], points[7, 0] = np.nan, category_code("rare")
    engine = Engine(config)
    engine.process(samples(config, points, np.zeros(600)))

    def reasons(*values):
        [got] = engine.process(queries(config, [values])).to_list()
        return [each for each in got.reasons if each != "far"]

    assert reasons(category_code("new"), 0, 0) == ["unseen_category:carrier"]
    assert reasons(np.nan, np.nan, np.nan) == ["missing:carrier", "missing:km"]
    assert reasons(category_code("rare"), 0, np.nan) == []
    engine.process(events(config, FORGET, points[:1], ids=[7]))
    assert reasons(category_code("rare"), 0, 0) == ["unseen_category:carrier"]
