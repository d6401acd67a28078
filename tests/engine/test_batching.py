"""Batch boundaries and restarts change nothing."""

import numpy as np
import pytest

from stream_knn.batch import ASK, FORGET, HOLD, OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from stream_knn.index import auto
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from tests.streams import EVERY_KIND, configure, events, every_kind, in_pieces

TARGETS = {"y": "class", "amount": "number", "late": "deadline"}
CASES = pytest.mark.parametrize(
    "settings",
    [
        {"adaptive": False, "index": "exact", "k": 10, "weights": "distance"},
        {"adaptive": False, "index": "hnsw", "k": 10},
        {"adaptive": False, "index": "auto", "k": 10},
        {"adaptive": True, "index": "exact"},
        {"adaptive": True, "index": "hnsw", "projection": True},
        {"adaptive": True, "fields": {"key": "region"}},
    ],
    ids=["textbook-exact", "textbook-hnsw", "cells", "adaptive-exact", "adaptive-hnsw", "keys"],
)


@pytest.fixture(autouse=True)
def cells_for_small_windows(monkeypatch):
    monkeypatch.setattr(auto, "CELLS_MARGIN", 1.5)


def stream(settings, forgets=True, items=9000):
    """Queries, most with a label soon or at once, and some corrected or forgotten later."""
    config = configure(EVERY_KIND, TARGETS, {"size": 3500, "max_age": "4500s"}, **settings)
    rng = np.random.default_rng(7)
    values = every_kind(rng, items)
    start = np.arange(items) + 1500.0 * (np.arange(items) > 6000)  # a pause: many expire at once
    delays = np.where(rng.random(items) < 0.3, 0, rng.exponential(100, items))
    again = rng.choice(items, items // 10)
    rows = np.concatenate([np.arange(items), np.arange(items), again])
    moments = np.concatenate(
        [start, start + delays, start[again] + rng.uniform(0, 900, len(again))]
    )
    roles = np.concatenate(
        [
            rng.choice([QUERY, HOLD], items, p=[0.9, 0.1]),
            rng.choice([SAMPLE, OUTCOME], items),
            rng.choice([SAMPLE, OUTCOME, QUERY, FORGET][: 3 + forgets], len(again)),
        ]
    )
    classes = np.digitize(np.nan_to_num(values[rows, 0]) + rng.normal(size=len(rows)), [0, 2, 9])
    amounts = np.where(
        rng.random(len(rows)) < 0.9, values[rows, 3] + rng.normal(size=len(rows)), np.nan
    )
    batch = events(
        config,
        roles,
        values[rows],
        classes,
        amounts,
        moments,
        ids=rows,
        time=start[rows],
        label_time=moments,
    )
    batch.starts[:, 2] = start[rows] + 200
    if batch.keys is not None:
        batch.keys[:] = [f"region {row % 7 % 4}" for row in rows]
    return config, batch.take(np.argsort(moments, kind="stable"))


_UNBROKEN = {}


def unbroken_run(settings, forgets):
    """A stream, and the predictions and stats from one batch of it."""
    if (key := (repr(settings), forgets)) not in _UNBROKEN:
        config, batch = stream(settings, forgets)
        engine = Engine(config)
        _UNBROKEN[key] = config, batch, engine.process(batch), engine.stats()
    config, batch, predictions, stats = _UNBROKEN[key]
    return config, batch, predictions.to_list(), stats


@CASES
def test_any_split_into_batches_gives_the_same_predictions(settings):
    config, batch, expected, stats = unbroken_run(settings, forgets=True)
    assert stats.learned > 2 * config.window.size
    assert stats.index == settings.get("index", "exact").replace("auto", "cells")
    assert (stats.recall is None) == (stats.index == "exact")
    for seed, mean in ((0, 300), (1, 9)):
        split = Engine(config)
        assert in_pieces(split, batch, np.random.default_rng(seed), mean) == expected
        assert split.stats() == stats


@CASES
def test_restarts_change_no_prediction(settings, tmp_path):
    forgets = settings.get("index", "exact") == "exact"
    config, batch, expected, _ = unbroken_run(settings, forgets)
    edges = [0, 0, 3, *np.sort(np.random.default_rng(2).choice(len(batch), 9)), len(batch)]
    engine, got = Engine(config), []
    for span in map(slice, edges, edges[1:], strict=False):
        got += engine.process(batch.take(span)).to_list()
        write_snapshot(tmp_path / "state", engine.state())
        engine = Engine.from_state(config, read_snapshot(tmp_path / "state"))
    assert got == expected


@CASES
def test_a_query_that_is_only_asked_changes_nothing(settings):
    config, batch = stream(settings, items=3000)
    expected = Engine(config).process(batch).to_list()
    rows = np.sort(np.concatenate([np.arange(len(batch)), np.arange(0, len(batch), 5)]))
    extra = np.diff(rows, prepend=-1) == 0
    noisy = batch.take(rows)
    noisy.roles[extra], noisy.time[extra] = ASK, 1e6
    got = Engine(config).process(noisy)
    assert [
        each for each, row in zip(got.to_list(), got.rows, strict=True) if not extra[row]
    ] == expected
