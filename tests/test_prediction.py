"""Answers come out the same from columns that are fresh, lent or sliced."""

import gc

import numpy as np
import pytest

from stream_knn.engine import Engine
from stream_knn.prediction import BY_QUERY, BY_TIMER
from tests.streams import EVERY_KIND, configure, every_kind, prequential, queries


def stream(rows=400, **settings):
    """Classes appear as it goes, and only some queries lack a feature."""
    rng = np.random.default_rng(3)
    config = configure(EVERY_KIND, {"y": "class", "amount": "number"}, **settings)
    classes = (rng.random(rows) * np.linspace(1, 6, rows)).astype(int)
    batch = prequential(config, every_kind(rng, rows, 0.01), classes, rng.normal(size=rows))
    if batch.keys is not None:
        batch.keys[:] = rng.integers(3, size=rows).repeat(2).astype(str).tolist()
    return config, batch


@pytest.mark.parametrize(
    "settings", [{}, {"adaptive": False, "k": 5}, {"fields": {"key": "key"}, "join": {}}]
)
def test_lent_columns_keep_nothing_of_an_earlier_answer(settings):
    config, batch = stream(**settings)
    engine, pieces = Engine(config), (slice(at, at + 3) for at in range(0, len(batch), 3))
    lent = [
        each for rows in pieces for each in engine.process(batch.take(rows), lend=True).to_list()
    ]
    assert lent == Engine(config).process(batch).to_list()
    assert {each.low_support for each in lent} == {False, True}


def test_a_slice_holds_the_same_answers():
    config, batch = stream()
    predictions = Engine(config).process(batch)
    part = predictions.take(slice(5, 150))
    assert part.to_list() == predictions.to_list()[5:150]
    assert part.rows.tolist() == list(range(10, 300, 2))


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    config, batch = stream()
    predictions = Engine(config).process(batch)
    (gc.enable if enabled else gc.disable)()
    try:
        predictions.to_list()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_prediction_says_which_moment_it_speaks_for():
    config = configure({"x": "number"}, {"late": "deadline", "y": "class"})
    predictions = Engine(config).process(queries(config, np.zeros((2, 1))))
    predictions.moments[:] = [(np.nan, BY_QUERY, 0), (86400.5, BY_TIMER, 3)]
    predictions.statuses = np.array([None, "shipped"])
    predictions.targets["late"].timings[:] = [(np.nan,) * 4, (60, 0, 1, 1e20)]
    first, second = (each.to_dict() for each in predictions.to_list())
    assert list(second.items())[1:6] == [
        ("time", "1970-01-02T00:00:00.500000Z"),
        ("trigger", "timer"),
        ("status", "shipped"),
        ("revision", 3),
        ("model", config.digest),
    ]
    assert list(second["targets"]["late"].values())[-2:] == [
        "1970-01-01T00:01:00Z",
        {
            "p10": "1970-01-01T00:00:00Z",
            "p50": "1970-01-01T00:00:01Z",
            "p90": "9999-12-31T23:59:59Z",
        },
    ]
    late = first["targets"]["late"]
    assert (first["time"], first["status"], late["due_time"], late["eta"]) == (None,) * 4
    assert "eta" not in first["targets"]["y"]
    predictions.statuses = None
    assert "status" not in predictions.to_list()[0].to_dict()
