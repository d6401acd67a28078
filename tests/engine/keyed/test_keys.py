"""One model for each key, and the limits on keys and classes."""

from dataclasses import replace

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from tests.streams import configure, events, in_pieces, queries, samples, state_bytes


@pytest.mark.parametrize("adaptive", [False, True])
def test_each_key_answers_as_a_model_of_its_own_would(adaptive):
    rng = np.random.default_rng(0)
    ids = rng.integers(30, size=12_000) + np.arange(12_000) // 3
    roles = rng.choice([QUERY, OUTCOME, SAMPLE, FORGET], len(ids), p=[0.45, 0.35, 0.17, 0.03])
    settings = {"window": 300, "join": {}, "adaptive": adaptive}
    keyed = configure(2, {"n": "number"}, fields={"key": "region"}, **settings)
    alone = configure(2, {"n": "number"}, **settings)
    batch = events(keyed, roles, rng.normal(size=(len(ids), 2)), rng.normal(size=len(ids)), ids=ids)
    batch.keys[:] = np.where(roles < OUTCOME, (ids % 3).astype(str).astype(object), None)
    got = in_pieces(Engine(keyed), batch, rng)
    for key in range(3):
        own = batch.take(np.flatnonzero(ids % 3 == key))
        own.keys = None
        expected = replace(Engine(alone).process(own), model=keyed.digest).to_list()
        assert [each for each in got if int(each.id) % 3 == key] == expected


def test_keys_past_the_limit_are_refused_and_the_rest_go_on():
    config = configure(1, fields={"key": "region"}, max_keys=2)
    batch = events(config, [SAMPLE] * 3 + [QUERY] * 2, np.zeros(5), "aabaa")
    batch.keys[:] = list("xyzzx")
    got = (engine := Engine(config)).process(batch)
    assert got.refused == [(2, "region: a new key, past model.max_keys = 2")]
    assert got.rows.tolist() == [3, 4]
    assert [each.neighbors.ids for each in got.to_list()] == [[], ["0"]]
    assert engine.stats().models == 2


def test_classes_past_the_limit_are_refused_and_the_rest_go_on():
    config = configure(1, adaptive=False, k=1)
    engine = Engine(config)
    refused = engine.process(samples(config, np.arange(1002), [*range(1001), 5])).refused
    assert refused == [(1000, "y: a new class, past the limit of 1000")]
    assert engine.process(queries(config, [1001])).to_list()[0].targets["y"].value == "5"


def keyed_events(config, role, keys, labels=None, **more):
    batch = events(config, role, np.zeros(len(keys)), labels or "a" * len(keys), **more)
    batch.keys[:] = keys
    return batch


def test_a_key_pays_only_for_its_own_classes():
    config, sizes = configure(1, fields={"key": "shop"}), []
    for own_classes in (False, True):
        labels = [f"class {n // 100 + 20 * (n % 100) * own_classes:4}" for n in range(2000)]
        engine = Engine(config)
        batch = keyed_events(config, SAMPLE, [f"shop {n % 100}" for n in range(2000)], labels)
        assert engine.process(batch).refused == []
        [got] = engine.process(keyed_events(config, QUERY, ["shop 7"], prefix="q")).to_list()
        assert got.targets["y"].probabilities.keys() == set(labels[7::100])
        sizes.append(len(state_bytes(engine)))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("join", [None, {"size": 100}])
def test_queries_with_junk_keys_lock_out_no_real_key_and_are_not_kept(join):
    config = configure(1, fields={"key": "shop"}, join=join, max_keys=2)
    engine, junk = Engine(config), [f"junk {n}" for n in range(20_000)]
    assert engine.process(keyed_events(config, QUERY, junk)).refused == []
    assert engine.process(keyed_events(config, SAMPLE, ["a", "b"], prefix="s")).refused == []
    assert state_bytes(engine).count(b"junk ") == (100 if join else 0)


def test_a_key_gives_up_its_place_with_its_last_sample_however_it_is_batched():
    rng, config = np.random.default_rng(1), configure(1, fields={"key": "shop"}, max_keys=3)
    roles, ids = rng.choice([SAMPLE, FORGET], 600), rng.integers(12, size=600)
    batch = keyed_events(config, roles, (ids // 2).astype(str).tolist(), ids=ids)
    held, expected = set(), []
    for row, (role, id) in enumerate(zip(roles, ids, strict=True)):
        if role == FORGET:
            held.discard(id)
        elif len({each // 2 for each in held | {id}}) > 3:
            expected.append(row)
        else:
            held.add(id)
    for size in (1, 7, 600):
        engine, refused = Engine(config), []
        for start in range(0, 600, size):
            got = engine.process(batch.take(slice(start, start + size)))
            refused += [start + each.row for each in got.refused]
        assert (refused, engine.stats().size) == (expected, len(held))


def test_a_key_whose_samples_are_all_too_old_gives_up_its_place():
    config = configure(1, window={"max_age": "1h"}, fields={"key": "shop"}, max_keys=2)
    engine = Engine(config)
    engine.process(keyed_events(config, SAMPLE, ["junk", "a"], time=0.0))
    assert engine.process(keyed_events(config, SAMPLE, ["b"], prefix="b", time=9.0)).refused
    engine.process(keyed_events(config, SAMPLE, ["a"] * 40, prefix="a", time=4000.0))
    assert not engine.process(keyed_events(config, SAMPLE, ["b"], prefix="b", time=4000.0)).refused
