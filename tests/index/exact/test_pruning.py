"""Whatever exact search passes over, it finds what measuring every visible sample would."""

import numba
import numpy as np
import pytest

from stream_knn.batch import FORGET, QUERY, SAMPLE
from stream_knn.engine import Engine
from stream_knn.index.exact.index import ExactIndex
from stream_knn.index.search_batch import distance_to
from tests.streams import EVERY_KIND, configure, events, every_kind

ROWS, WINDOW = 14_000, 9000
SHORT = {name: kind for name, kind in EVERY_KIND.items() if name != "long"}


@numba.njit
def measure_all(samples, metric, searches, at, seqs):
    return np.array([distance_to(samples, metric, searches, at, seq) for seq in seqs])


def check(index, searches, at):
    samples, request, k = index.window.samples, searches.requests[at], searches.k
    seqs = np.arange(request["start"], request["stop"])
    is_alive = samples.headers["died_at"][seqs - samples.base] > request["version"]
    seqs = seqs[(seqs != request["exclude_seq"]) & is_alive]
    ranked = seqs[np.lexsort((-seqs, measure_all(samples, index.metric, searches, at, seqs)))]
    for horizon, found in zip(searches.horizons, searches.seqs[at], strict=True):
        true = ranked[ranked >= request["stop"] - horizon][:k].tolist()
        assert found[:k].tolist() == true + [-1] * (k - len(true))


def numbers(rng):
    return rng.normal(size=(ROWS, 3)) @ rng.normal(size=(3, 5)) + rng.normal(size=(ROWS, 5)) / 20


def with_gaps(rng):
    points = numbers(rng)
    points[rng.random(points.shape) < 0.1] = np.nan
    points[3000:6000, 1] = np.nan
    return points


def extreme(rng):
    """Columns of very different sizes, outliers near the limit, and a jump far from the origin."""
    points = numbers(rng) * [1e-20, 1e-3, 1, 1e8, 1e18] + [0, 1e6, 0, 0, 0]
    points[rng.random(points.shape) < 0.002] = 1e29
    points[ROWS // 2 :, 2] += 1e9
    return points


def tight_clusters(rng):
    """Within a cluster, float32 cannot tell samples apart."""
    return numbers(rng)[rng.integers(12, size=ROWS)] + rng.normal(size=(ROWS, 5)) * 1e-9


TEXTBOOK = {"adaptive": False, "k": 7}
CASES = {
    "every kind": (EVERY_KIND, lambda rng: every_kind(rng, ROWS), TEXTBOOK),
    **{
        f"power {p}": (
            SHORT,
            lambda rng: every_kind(rng, ROWS)[:, :9],
            TEXTBOOK | {"metric": "minkowski", "p": p},
        )
        for p in (1, 1.4, 3.7, 9)
    },
    "horizons": (SHORT, lambda rng: every_kind(rng, ROWS)[:, :9], {}),
    "projection": (5, numbers, {"projection": True}),
    "projection with gaps": (5, with_gaps, {"projection": True}),
    "gaps": (5, with_gaps, TEXTBOOK),
    "large k": (5, numbers, TEXTBOOK | {"k": 90}),
    "extreme": (5, extreme, TEXTBOOK),
    "extreme, unscaled": (5, extreme, TEXTBOOK | {"scale": "none"}),
    "extreme, projected": (5, extreme, {"projection": True}),
    "tight clusters": (5, tight_clusters, TEXTBOOK),
    "ties": (5, lambda rng: rng.integers(3, size=(ROWS, 5)).astype(float), TEXTBOOK),
    "cosine": (5, numbers, TEXTBOOK | {"metric": "cosine"}),
}


@pytest.mark.parametrize(("features", "make", "model"), CASES.values(), ids=CASES)
def test_nothing_nearer_is_passed_over(features, make, model, monkeypatch):
    search, rng, checked = ExactIndex.search, np.random.default_rng(0), []

    def search_and_check(index, searches, count):
        search(index, searches, count)
        for at in np.flatnonzero(rng.random(count) < 0.02):
            check(index, searches, at)
            checked.append(len(index.segments))

    monkeypatch.setattr(ExactIndex, "search", search_and_check)
    config, points = configure(features, window=WINDOW, index="exact", **model), make(rng)
    rows = np.arange(ROWS).repeat(2)
    roles, ids = np.tile([QUERY, SAMPLE], ROWS), rows.copy()
    roles[40::40] = FORGET
    ids[20::20] -= rng.integers(1, 500, size=len(ids[20::20]))  # asked again, or forgotten
    labels = (np.nan_to_num(points[rows, 0]) > 0).astype(int)
    times = rows - (roles == SAMPLE) * rng.integers(3000, size=len(rows))  # labels come late
    Engine(config).process(
        events(config, roles, points[rows], labels, ids=ids, time=times, label_time=rows)
    )
    assert len(checked) > 200
    assert max(checked) > 1
