"""Saved state: what a changed config keeps, and what forgetting removes."""

import tracemalloc

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from stream_knn.errors import ConfigError
from tests.streams import EVERY_KIND, configure, events, every_kind, queries, samples, state_bytes

NUMPY_ARRAYS = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)

TARGETS = {"y": "class", "n": "number"}
VECTOR = {"v": {"kind": "vector", "size": 40}}


def test_a_changed_config_keeps_the_window_and_what_waits():
    points = every_kind(np.random.default_rng(0), 1500)
    labels = np.arange(1500) % 3, np.arange(1500.0)
    fewer = {name: EVERY_KIND[name] for name in ("long", "place", "kind")}
    columns = [*range(9, 49), 4, 5, 1]
    old = configure(EVERY_KIND, TARGETS, join={})
    new = configure(fewer, {"n": "number"}, join={}, adaptive=False, k=3, weights="distance")
    before, expected = Engine(old), Engine(new)
    before.process(samples(old, points[:1400], labels[0][:1400], labels[1][:1400]))
    before.process(queries(old, points[1400:]))
    expected.process(samples(new, points[:1400, columns], labels[1][:1400]))
    expected.process(queries(new, points[1400:, columns]))
    changed = Engine.from_state(new, before.state())
    outcomes = events(new, OUTCOME, points[1400:, columns], labels[1][1400:], prefix="q")
    asked = queries(new, points[1300:, columns], ids=range(500, 700))
    got, wanted = [[each.process(outcomes), each.process(asked)][1] for each in (changed, expected)]
    assert got.to_list() == wanted.to_list()
    assert changed.stats().size == 1500


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"features": 3}, "features.x2"),
        ({"features": {"x0": "category"}}, "features.x0.kind"),
        ({"features": {"x0": {"kind": "number", "field": "other"}}}, "features.x0.field"),
        ({"targets": {"y": "number"}}, "targets.y.kind"),
        ({"fields": {"key": "region"}}, "fields.key"),
        ({"metric": "cosine"}, "model.metric"),
        ({"join": None}, "kafka.topics.outcomes"),
    ],
)
def test_a_config_that_the_samples_cannot_serve_is_refused_by_key(change, key):
    engine = Engine(config := configure(2, join={}))
    engine.process(queries(config, [[1, 2]]))
    with pytest.raises(ConfigError, match=key):
        Engine.from_state(configure(**{"features": 2, "join": {}} | change), engine.state())


@pytest.mark.parametrize("index", ["exact", "hnsw"])
def test_state_holds_nothing_of_a_forgotten_item(index):
    """Evicted but still in a graph; corrected; in a closed graph; in the open one; waiting."""
    points = np.random.default_rng(1).normal(size=(4001, 40))
    config = configure(VECTOR, {"n": "number"}, 3000, {}, adaptive=False, scale="none", index=index)
    ids = [f"item-{row}." for row in range(4001)]
    engine = Engine(config)
    engine.process(samples(config, points[:4000], points[:4000, 0], ids=ids[:4000]))
    engine.process(samples(config, points[[1500]] + 9, [0.123], ids=[ids[1500]]))
    engine.process(events(config, QUERY, points[4000:], ids=ids[4000:]))
    secrets = [990, 1500, 2500, 3500, 4000]

    def traces(row):
        yield ids[row].encode()
        yield points[row, :4].astype("f4").tobytes()
        yield points[row, 0].tobytes()
        for graph in getattr(engine.index, "generations", ()):
            yield (points[row, :4].astype("f4") - graph.embedding.center[:4]).astype("f4").tobytes()

    def found():
        saved = state_bytes(engine)
        return [row for row in secrets if any(trace in saved for trace in traces(row))]

    assert found() == secrets
    engine.process(events(config, FORGET, points[secrets], ids=[ids[row] for row in secrets]))
    assert found() == []
    restored = Engine.from_state(config, engine.state())
    got = restored.process(queries(config, points[[2500, 2501]]))
    assert ids[2500] not in got.neighbor_ids
    assert got.neighbor_ids[1, 0] == ids[2501]


def test_state_stays_the_same_size_when_ids_and_categories_never_repeat():
    config = configure(
        {"a": "category", "b": "number"}, window=2000, join={"size": 1000}, adaptive=False
    )
    Engine(config).process(samples(config, np.ones((9, 2)), np.ones(9)))  # loads the kernels
    tracemalloc.start()
    engine, saved, held = Engine(config), [], []
    for start in range(0, 100_000, 10_000):
        rows = np.arange(start, start + 10_000)
        engine.process(queries(config, np.c_[rows, rows % 7], ids=rows))
        engine.process(samples(config, np.c_[rows, rows % 7], rows % 2, ids=rows))
        saved.append(len(state_bytes(engine)))
        arrays = tracemalloc.take_snapshot().filter_traces([NUMPY_ARRAYS])
        held.append(sum(each.size for each in arrays.traces))
    tracemalloc.stop()
    assert saved[-1] < 1.02 * saved[1] and held[-1] < 1.02 * held[1]


@pytest.mark.parametrize("settings", [{}, {"adaptive": False, "index": "hnsw"}])
def test_endless_corrections_push_out_no_other_sample(settings):
    config = configure(1, {"n": "number"}, 1000, **settings)
    engine = Engine(config)
    engine.process(samples(config, np.arange(1000), np.arange(1000)))
    engine.process(samples(config, np.full(9000, 500), np.arange(9000), ids=[500] * 9000))
    got = engine.process(queries(config, np.arange(1000)))
    assert got.neighbor_ids[:, 0].tolist() == list(map(str, range(1000)))
    assert got.targets["n"].neighbor_labels[500, 0] == 8999
    assert len(engine.state()["learners"][0]["window"]["ids"]) < 2100


@pytest.mark.parametrize("settings", [{}, {"adaptive": False, "index": "hnsw"}])
def test_no_uninitialized_memory_is_saved(settings, monkeypatch):
    """It could hold anything that the process has freed, such as a forgotten sample."""
    config = configure(EVERY_KIND, {"y": "class", "n": "number"}, join={}, **settings)
    rng, empty, poison = np.random.default_rng(0), np.empty, b"\xa5"
    roles = rng.choice([QUERY, SAMPLE, OUTCOME, FORGET], 3000, p=[0.3, 0.5, 0.15, 0.05])
    labels, ids = rng.integers(3, size=(2, 3000)), rng.integers(5000, size=3000)
    batch = events(config, roles, every_kind(rng, 3000), *labels, ids=ids)
    Engine(config).process(batch)  # Numba compiles against the real `np.empty`

    def poisoned(*arguments, **options):
        if not (array := empty(*arguments, **options)).dtype.hasobject:
            array.reshape(-1).view(np.uint8)[:] = ord(poison)
        return array

    monkeypatch.setattr(np, "empty", poisoned)
    engine = Engine(config)
    engine.process(batch)
    assert poison * 8 not in state_bytes(engine)
