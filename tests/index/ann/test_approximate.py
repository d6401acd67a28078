"""HNSW and cells, against exact search."""

import sys

import numpy as np
import pytest

from stream_knn.batch import FORGET, category_code
from stream_knn.engine import Engine
from stream_knn.engine.learner import learner
from stream_knn.index.ann import hnsw
from stream_knn.index.ann.cells import backend
from stream_knn.index.ann.recall import MAX_BREADTH, MIN_BREADTH, RecallController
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


KINDS = ("hnsw", "cells")


def stand_in(kind, monkeypatch):
    """Only `auto` chooses cells, so for these small windows they stand in wherever HNSW is set."""

    def choose(config, *_):
        return kind if config.model.index == "hnsw" else "exact"

    monkeypatch.setattr(learner, "choose_index", choose)


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    stand_in(request.param, monkeypatch)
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
def test_recall_holds_at_every_step_of_ten_turnovers(features, make, metric, monkeypatch):
    points = make(np.random.default_rng(0), ROWS + 200)
    config, exact_config = (
        configure(features, window=WINDOW, adaptive=False, k=10, metric=metric, index=index)
        for index in ("hnsw", "exact")
    )
    exact, engines, sizes = Engine(exact_config), {}, {kind: [] for kind in KINDS}
    for stop in range(STEP, ROWS + 1, STEP):
        ids = range(stop - STEP, stop)
        learned = samples(config, points[stop - STEP : stop], np.zeros(STEP), ids=ids)
        asked = queries(config, points[stop : stop + 200])
        exact.process(learned)
        furthest = exact.process(asked).distances[:, -1:] * (1 + 1e-6)
        for kind in KINDS:
            stand_in(kind, monkeypatch)
            engine = engines[kind] = engines.get(kind) or Engine(config)
            engine.process(learned)
            got = engine.process(asked)
            assert (got.distances <= furthest).mean() >= 0.99, (kind, stop)
            assert got.neighbor_ids.astype(int).min() >= stop - WINDOW
            assert all(len(set(each)) == 10 for each in got.neighbor_ids)
            if stop % WINDOW == 0:
                sizes[kind].append(len(state_bytes(engine)))
    for kind, engine in engines.items():
        assert engine.stats().index == kind
        graphs = engine.index.generations
        assert 2 <= len(graphs) <= 3
        assert graphs[-1].stop - graphs[0].start >= WINDOW - 512
        assert max(sizes[kind][6:]) < 1.3 * max(sizes[kind][1:6])


@pytest.mark.parametrize(("centers", "noise"), [(10, 0.003), (1, 0.003), (10, 0.03), (60, 1e-5)])
def test_cells_hold_recall_through_a_shift_to_near_copies(centers, noise):
    """They are closer together than 8 bits can tell, and most come before a pivot of their own."""
    rng, features = np.random.default_rng(2), {"v": {"kind": "vector", "size": 96}}
    config = configure(features, window=8000, adaptive=False, scale="none", k=10)
    before = rng.normal(size=(9000, 96)) + 1.5 * rng.normal(size=(200, 96))[np.arange(9000) % 200]
    after = 1.5 * rng.normal(size=(centers, 96))[rng.integers(centers, size=6050)]
    points = np.float32(np.vstack([before, after + noise * rng.normal(size=after.shape)]))
    engine, start = Engine(config), 0
    for stop in range(10_000, 15_001, 1000):
        ids = range(start, stop)
        engine.process(samples(config, points[start:stop], np.zeros(len(ids)), ids=ids))
        asked, held, start = points[stop : stop + 50], points[stop - 8000 : stop], stop
        tenths = [[np.sort(np.linalg.norm(held - each, axis=1))[9]] for each in asked]
        got = engine.process(queries(config, asked)).distances
        assert (got <= np.array(tenths) * (1 + 1e-5)).mean() >= 0.99, stop
        assert (engine.stats().index, engine.index.breadth) == ("cells", MIN_BREADTH)


@pytest.mark.parametrize("is_known", [True, False])
def test_an_open_graph_goes_on_after_a_restart_as_it_would_have(is_known, monkeypatch):
    """It is saved where hnswlib's random generator is the known one, and otherwise built again."""
    if not is_known:
        monkeypatch.setattr(hnsw, "pair_limit", lambda: None)
    config = configure(VECTOR, window=8000, adaptive=False, scale="none", index="hnsw")
    points = np.random.default_rng(3).normal(size=(3500, 48))
    points[2000:2100] = points[:100]
    engine = Engine(config)
    engine.process(samples(config, points[:1500], np.zeros(1500), prefix="old"))
    state = engine.state()
    (saved,) = state["learners"][0]["index"]["generations"]
    assert ("nodes" in saved) == hnsw.HnswBackend.resumes()
    assert hnsw.HnswBackend.resumes() == is_known or sys.platform != "linux"
    links = []
    for each in (engine, Engine.from_state(config, state)):
        each.process(samples(config, points[1500:], np.zeros(2000)))
        nodes = each.index.generations[0].nodes.state()
        links.append([nodes[part].tobytes() for part in ("element_levels", "data_level0")])
    assert links[0] == links[1]


def test_a_widened_search_narrows_again_once_it_stops_missing():
    audits = RecallController()
    for _ in range(5):
        audits.note(0, 10, 0.99)
    assert audits.breadth == MAX_BREADTH
    for _ in range(2000):
        audits.note(10, 10, 0.99)
    assert audits.breadth == MIN_BREADTH


def test_audits_widen_a_search_that_falls_short(kind, monkeypatch):
    """Independent dimensions are the hardest case for a graph. Cells need a handicap."""
    monkeypatch.setattr(backend, "REACH", backend.REACH / 40)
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
    assert engine.index.breadth > 4 * MIN_BREADTH
    # A graph misses more until the audits have widened its search, as the manual says.
    assert hits[:500].mean() >= {"hnsw": 0.95, "cells": 0.98}[kind]
    assert hits.mean() >= 0.99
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
    nodes = engine.index.generations[0].nodes
    nodes.mask(np.arange(3, nodes.count))
    got = engine.process(queries(config, [10.2, 2000.2]))
    assert got.neighbor_ids.tolist() == [["10", "11"], ["2000", "2001"]]
