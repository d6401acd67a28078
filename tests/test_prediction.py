"""Answers come out the same from columns that are fresh, lent or sliced."""

import gc

import numpy as np
import pytest

from stream_knn.engine import Engine
from tests.streams import EVERY_KIND, configure, every_kind, prequential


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
