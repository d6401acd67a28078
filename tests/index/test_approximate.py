"""HNSW and cells, against exact search."""

import numpy as np
import pytest

from stream_knn.batch import FORGET, category_code
from stream_knn.engine import Engine, learner
from stream_knn.index import cells
from stream_knn.index.audits import MIN_BREADTH
from tests.streams import (
    EVERY_KIND,
    configure,
    drifting_clusters,
    events,
    every_kind,
    queries,
    samples,
    state_bytes,
)

WINDOW, TURNOVERS, STEP = 6000, 10, 1500
ROWS = WINDOW * (TURNOVERS + 1)
VECTOR = {"v": {"kind": "vector", "size": 48}}


@pytest.fixture(params=["hnsw", "cells"])
def kind(request, monkeypatch):
    """Only `auto` chooses cells, so for these small windows they stand in wherever HNSW is set."""

    def choose(config, *_):
        return request.param if config.model.index == "hnsw" else "exact"

    monkeypatch.setattr(learner, "choose_index", choose)
    return request.param


def mostly_duplicates(rng, rows):
    points = drifting_clusters(rng, rows, 48)
    copies = rng.random(rows) < 0.9
    points[copies] = points[rng.integers(300, size=rows)[copies] * (rows // 300)]
    return points


def two_categories(rng, rows):
    codes = np.array([category_code(str(each)) for each in range(40)])
    return codes[rng.integers(40, size=(rows, 2))]


@pytest.mark.parametrize(
    ("features", "make", "metric"),
    [
        (VECTOR, lambda rng, rows: drifting_clusters(rng, rows, 48), "euclidean"),
        (VECTOR, lambda rng, rows: drifting_clusters(rng, rows, 48), "cosine"),
        (VECTOR, mostly_duplicates, "euclidean"),
        ({"a": "category", "b": "category"}, two_categories, "euclidean"),
        (EVERY_KIND, every_kind, "euclidean"),
    ],
    ids=["clusters", "cosine", "duplicates", "categories", "every kind"],
)
def test_recall_holds_at_every_step_of_ten_turnovers(features, make, metric, kind):
    points = make(np.random.default_rng(0), ROWS + 200)
    config, exact_config = (
        configure(features, window=WINDOW, adaptive=False, k=10, metric=metric, index=index)
        for index in ("hnsw", "exact")
    )
    engine, exact, sizes = Engine(config), Engine(exact_config), []
    for stop in range(STEP, ROWS + 1, STEP):
        ids = range(stop - STEP, stop)
        learned = samples(config, points[stop - STEP : stop], np.zeros(STEP), ids=ids)
        asked = queries(config, points[stop : stop + 200])
        got, true = [[each.process(learned), each.process(asked)][1] for each in (engine, exact)]
        assert (got.distances <= true.distances[:, -1:] * (1 + 1e-6)).mean() >= 0.99, stop
        assert got.neighbor_ids.astype(int).min() >= stop - WINDOW
        assert all(len(set(each)) == 10 for each in got.neighbor_ids)
        if stop % WINDOW == 0:
            sizes.append(len(state_bytes(engine)))
    assert engine.stats().index == kind
    graphs = engine._blank.index._generations
    assert 2 <= len(graphs) <= 3
    assert graphs[-1].stop - graphs[0].start >= WINDOW - 512
    assert max(sizes[6:]) < 1.3 * max(sizes[1:6])


def test_audits_widen_a_search_that_falls_short(kind, monkeypatch):
    """Independent dimensions are the hardest case for a graph. Cells need a handicap."""
    monkeypatch.setattr(cells, "REACH", cells.REACH / 40)
    points = np.random.default_rng(1).normal(size=(16_000, 48))
    config, exact_config = (
        configure(VECTOR, window=30_000, adaptive=False, k=10, index=index)
        for index in ("hnsw", "exact")
    )
    learned, asked = (
        samples(config, points[:10_000], np.zeros(10_000)),
        queries(config, points[10_000:]),
    )
    engine, exact = Engine(config), Engine(exact_config)
    engine.process(learned)
    exact.process(learned)
    hits = engine.process(asked).distances <= exact.process(asked).distances[:, -1:] * (1 + 1e-6)
    assert engine._blank.index.breadth > 2 * MIN_BREADTH
    assert hits[:500].mean() >= 0.95
    assert hits[-1500:].mean() >= 0.99
    assert engine.stats().recall == pytest.approx(hits.mean(), abs=0.02)


def test_neighbors_are_found_when_all_that_a_graph_offers_is_forgotten(kind):
    config = configure(1, window=5000, adaptive=False, scale="none", k=3, index="hnsw")
    engine = Engine(config)
    engine.process(samples(config, np.arange(5000), np.zeros(5000)))
    engine.process(events(config, FORGET, np.zeros(400), ids=range(500, 900)))
    assert engine.process(queries(config, [699.4])).neighbor_ids.tolist() == [["499", "900", "498"]]


def test_a_graph_that_cannot_reach_enough_nodes_is_scanned_instead():
    config = configure(1, window=5000, adaptive=False, scale="none", k=2, index="hnsw")
    engine = Engine(config)
    engine.process(samples(config, np.arange(3000), np.zeros(3000)))
    graph = engine._blank.index._generations[0].nodes
    for node in range(3, graph.count):
        graph._index.mark_deleted(node)
    got = engine.process(queries(config, [10.2, 2000.2]))
    assert got.neighbor_ids.tolist() == [["10", "11"], ["2000", "2001"]]
