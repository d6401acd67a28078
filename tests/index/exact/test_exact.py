"""Exact search, against a plain NumPy definition of every kind of distance."""

import numpy as np
import pytest

from stream_knn.batch import category_code
from stream_knn.engine import Engine
from tests.streams import EVERY_KIND, ask, configure, every_kind, prequential, queries, samples


def plain_distances(points, query, power):
    """Unscaled distances for `EVERY_KIND`, with the haversine formula for the location."""
    gaps = np.abs(points - query)
    lat, lon = np.radians(points[:, 4:6]).T
    query_lat, query_lon = np.radians(query[4:6])
    half = np.sin((lat - query_lat) / 2) ** 2
    half += np.cos(lat) * np.cos(query_lat) * np.sin((lon - query_lon) / 2) ** 2
    km = 2 * 6371.0088 * np.arcsin(np.sqrt(half))
    parts = [gaps[:, 0], gaps[:, 1] > 0, 2 * gaps[:, 2], np.minimum(gaps[:, 3], 24 - gaps[:, 3])]
    return np.linalg.norm(np.column_stack([*parts, km / 1000, gaps[:, 6:]]), power, axis=1)


@pytest.mark.parametrize(
    ("metric", "power"),
    [
        ({"metric": "euclidean"}, 2),
        ({"metric": "manhattan"}, 1),
        ({"metric": "chebyshev"}, np.inf),
        ({"metric": "minkowski", "p": 2.3}, 2.3),
        ({"metric": "euclidean", "index": "hnsw"}, 2),
    ],
)
def test_every_kind_of_feature_has_its_documented_distance(metric, power):
    features = EVERY_KIND | {"place": EVERY_KIND["place"] | {"weight": 0.001}}
    config = configure(features, window=2500, adaptive=False, scale="none", k=5, **metric)
    points = every_kind(np.random.default_rng(0), 4000, missing=0)
    points[:, 2] = points[:, 2] / 1000 + 1.7e9  # beyond float32
    got = Engine(config).process(prequential(config, points, np.zeros(len(points))))
    rows = range(10, len(points), 37)
    true = [plain_distances(points[max(0, row - 2500) : row], points[row], power) for row in rows]
    right = np.isclose(got.distances[rows], [np.sort(each)[:5] for each in true], rtol=1e-5)
    assert right.mean() >= (0.99 if "index" in metric else 1)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_segments_change_nothing_even_with_missing_values(metric):
    """One engine is kept busy, so it seals and merges. A restored one scans in order of arrival."""
    features = {name: kind for name, kind in EVERY_KIND.items() if name != "long"}
    config = configure(features, window=9000, adaptive=False, k=8, metric=metric, index="exact")
    rng = np.random.default_rng(1)
    points = every_kind(rng, 22_000, missing=0.05)[:, :9]
    busy = Engine(config)
    busy.process(prequential(config, points, np.zeros(len(points))))
    fresh = Engine.from_state(config, busy.state())
    asked = queries(config, points[rng.choice(len(points), 120)])
    assert busy.process(asked).to_list() == fresh.process(asked).to_list()
    assert busy.index.segments
    assert not fresh.index.segments


@pytest.mark.parametrize("adaptive", [False, True])
def test_long_vectors_are_read_in_tiles_with_the_same_result(adaptive):
    features = {"v": {"kind": "vector", "size": 200}}
    config = configure(features, window=3000, adaptive=adaptive, scale="none", index="exact")
    points = np.random.default_rng(4).integers(2, size=(4000, 200)).astype(float)
    stream = prequential(config, points, (points[:, :9].sum(axis=1) > 4).astype(int))
    got = Engine(config).process(stream).to_list()
    for row in range(2000, 4000, 97):
        held = np.arange(max(row - 3000, 0), row)[::-1]
        nearest = held[np.argsort(np.abs(points[held] - points[row]).sum(axis=1), kind="stable")]
        assert got[row].neighbors.ids == list(map(str, nearest[: config.model.listed]))
    engine = Engine(config)  # too few searches at a time to be worth tiling
    parts = (stream.take(slice(at, at + 4)) for at in range(0, len(stream), 4))
    assert [each for part in parts for each in engine.process(part).to_list()] == got


def test_a_large_window_of_ties_gives_the_newest():
    config = configure(2, window=70_000, adaptive=False, scale="none", k=4, index="exact")
    points = np.random.default_rng(2).integers(12, size=(100_000, 2)).astype(float)
    asked = np.random.default_rng(3).integers(24, size=(600, 2)) / 2
    got = ask(config, samples(config, points, np.zeros(len(points))), asked)
    for query, prediction in zip(asked[-30:], got[-30:], strict=True):
        order = np.lexsort((-np.arange(70_000), ((points[30_000:] - query) ** 2).sum(axis=1)))
        assert prediction.neighbors.ids == [str(30_000 + each) for each in order[:4]]


def test_categories_are_equally_far_apart():
    config = configure({"code": "category"}, adaptive=False, k=3)
    codes = [category_code(each) for each in "123"]
    [got] = ask(config, samples(config, codes, "abc"), codes[:1])
    assert got.neighbors.distances == [0, 1, 1]


@pytest.mark.parametrize(
    ("feature", "stored", "query", "distance"),
    [
        ({"kind": "cyclic", "period": 24}, [[23.9], [3]], [0.1], 0.2),
        ({"kind": "cyclic", "period": 24}, [[-0.1], [3]], [48.1], 0.2),
        (
            {"kind": "location", "lat": "a", "lon": "b"},
            [[0, 179.9], [0, -170]],
            [0, -179.9],
            22.239,
        ),
        ("number", [[1700000000], [1700000060]], [1700000001], 1),
    ],
)
@pytest.mark.parametrize("index", ["exact", "hnsw"])
def test_values_that_wrap_or_are_large_stay_near(feature, stored, query, distance, index):
    config = configure({"x": feature}, adaptive=False, scale="none", k=1, index=index)
    [got] = ask(config, samples(config, stored, "ab"), [query])
    assert got.targets["y"].value == "a"
    assert got.neighbors.distances == pytest.approx([distance], abs=1e-3)
