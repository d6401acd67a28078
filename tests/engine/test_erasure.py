"""What is forgotten stays so, in whatever order it is read, and junk leaves nothing behind."""

import numpy as np
import pytest

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Transit
from stream_knn.engine import Engine
from tests.streams import configure, events, in_pieces, queries, samples, state_bytes

DAY = 86400.0
NOW = 1000 * DAY
BOTH_MODELS = pytest.mark.parametrize("adaptive", [True, False], ids=["adaptive", "textbook"])


def send(engine, role, id, written, time=np.nan, label="a"):
    """One event with a timestamp. A tombstone has no other time."""
    ids = [id] if isinstance(id, str) else id
    batch = events(engine.config, role, np.zeros(len(ids)), [label] * len(ids), ids=ids, time=time)
    engine.process(
        batch, Transit(np.full(len(ids), written), np.inf, np.empty(0, int), np.empty(0))
    )


def window(engine):
    asked = events(engine.config, ASK, [0.0], ids=["probe"])
    return set(engine.process(asked).to_list()[0].neighbors.ids)


@pytest.mark.parametrize("join", [None, {}])
def test_a_tombstone_erases_what_was_written_before_it_however_far_it_overtakes(join):
    engine = Engine(configure(1, join=join, adaptive=False, k=1000))
    send(engine, FORGET, ["erased", "sent again"], NOW + 10)
    for day in range(0, 400, 4):
        send(engine, SAMPLE, f"other {day}", NOW, day * DAY)
    engine = Engine.from_state(None, engine.state())
    send(engine, SAMPLE, "erased", NOW, 400 * DAY)
    send(engine, SAMPLE, "sent again", NOW + 20, 400 * DAY)
    assert window(engine) & {"erased", "sent again"} == {"sent again"}


@pytest.mark.parametrize(
    ("order", "is_learned"),
    [
        ([(FORGET, 600, np.nan), (QUERY, 0, 0)], False),
        ([(FORGET, 600, np.nan), (QUERY, 3600, 0)], False),
        ([(QUERY, 0, 0), (FORGET, 600, np.nan), (QUERY, 700, 0)], False),
        ([(QUERY, 0, 0), (FORGET, 600, np.nan), (FORGET, 600, np.nan), (QUERY, 700, 700)], True),
        ([(QUERY, 0, -9000), (FORGET, 600, np.nan), (QUERY, 700, -8000)], True),
    ],
    ids=["overtaken", "delayed", "repeated", "placed again", "placed again in a backfill"],
)
def test_a_query_after_its_tombstone_counts_only_if_it_is_a_new_item(order, is_learned):
    engine = Engine(configure(1, join={}, adaptive=False))
    for role, written, time in order:
        send(engine, role, "order", NOW + written, NOW + time)
    send(engine, OUTCOME, "order", NOW + 9000, NOW + 9000)
    assert window(engine) == ({"order"} if is_learned else set())


def test_a_correction_without_features_does_not_bring_a_forgotten_sample_back():
    engine = Engine(config := configure(1, adaptive=False))
    engine.process(events(config, [SAMPLE, FORGET, SAMPLE], [1, 1, np.nan], "aab", ids=["x"] * 3))
    assert engine.stats().size == 0


def test_only_the_newest_erasures_are_remembered():
    engine = Engine(configure(1, join={"size": 50}, adaptive=False))
    for number in range(200):
        send(engine, FORGET, f"{number}", NOW)
    send(engine, SAMPLE, ["149", "150"], NOW - 1)
    assert window(engine) == {"149"}


@BOTH_MODELS
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("others", [0, 1, 5])
def test_no_value_of_a_small_models_forgotten_sample_stays(adaptive, keyed, others):
    fields = {"key": "shop"} if keyed else {}
    config = configure(2, {"n": "number"}, fields=fields, adaptive=adaptive)
    values = np.random.default_rng(0).normal(size=(1 + others, 3))
    batch = samples(config, values[:, :2], values[:, 2])
    if keyed:
        batch.keys[:] = "private-shop"
    (engine := Engine(config)).process(batch)
    assert values[0, 0].tobytes() in state_bytes(engine)
    engine.process(events(config, FORGET, values[:1, :2]))
    saved, stats = state_bytes(engine), engine.stats()
    assert not any(value.tobytes() in saved for value in values[0])
    assert (b"private-shop" in saved) == (keyed and others > 0)
    assert (stats.size, stats.learned, stats.forgotten) == (others, others + 1, 1)


def test_a_feature_that_only_the_forgotten_sample_had_leaves_the_scales():
    config, points = configure(2), np.c_[np.arange(64.0), np.full(64, np.nan)]
    points[5, 1] = secret = np.float64(0.123456789)
    (engine := Engine(config)).process(samples(config, points, np.arange(64) % 2))
    engine.process(events(config, FORGET, points[:1], ids=[5]))
    assert secret.tobytes() not in state_bytes(engine)


def real_and_junk(config, real, junk):
    rng = np.random.default_rng(1)
    points = rng.normal(size=real + junk)
    labels = [*np.where(points[:real] > 0, "up", "down"), *(f"junk-{n}" for n in range(junk))]
    return samples(config, points, labels)


@BOTH_MODELS
@pytest.mark.parametrize("real", [0, 3000])
def test_junk_classes_leave_with_their_samples(adaptive, real):
    engine = Engine(config := configure(1, adaptive=adaptive))
    refused = engine.process(real_and_junk(config, real, 1001)).refused
    assert len(refused) == 1 + 2 * bool(real)
    engine.process(events(config, FORGET, np.zeros(1001), ids=range(real, real + 1001)))
    assert engine.process(samples(config, [9.0] * 3, ["new"] * 3, prefix="n")).refused == []
    far, near = engine.process(queries(config, [9.0, -1.0])).to_list()
    assert far.targets["y"].value == "new"
    assert near.targets["y"].probabilities.keys() <= {"new", "up", "down"}
    assert sum(near.targets["y"].probabilities.values()) == pytest.approx(1)
    assert not real or near.targets["y"].probabilities["down"] > 0.8
    assert b"junk-" not in (saved := state_bytes(engine)) and len(saved) < 500_000


@BOTH_MODELS
def test_classes_come_and_go_with_the_window_however_it_is_batched(adaptive):
    rng, config = np.random.default_rng(2), configure(1, window=50, adaptive=adaptive)
    labels = (np.arange(3000) // 40 + rng.integers(np.linspace(30, 1, 3000).astype(int))).repeat(2)
    batch = events(config, np.tile([QUERY, SAMPLE], 3000), rng.normal(size=6000), labels)
    whole = Engine(config).process(batch).to_list()
    assert in_pieces(Engine(config), batch, rng, mean=20) == whole
    for row, answer in enumerate(whole):
        held = set(labels[1::2][max(row - 50, 0) : row].astype(str))
        assert answer.targets["y"].probabilities.keys() == held
        ids = list(map(int, answer.neighbors.ids))
        assert answer.neighbors.labels["y"] == labels[ids].astype(str).tolist()


def test_an_early_outcome_keeps_its_class_across_a_restart_and_junk_does_not():
    engine = Engine(configure(1, join={}, adaptive=False))
    send(engine, OUTCOME, "early", NOW, label="kept")
    send(engine, OUTCOME, "junk", NOW, label="private")
    send(engine, FORGET, "junk", NOW)
    assert b"private" not in state_bytes(engine)
    engine = Engine.from_state(None, engine.state())
    send(engine, QUERY, "early", NOW, NOW)
    assert engine.process(queries(engine.config, [0])).to_list()[0].targets["y"].value == "kept"
