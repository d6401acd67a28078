"""One model for each key, and the limits on keys and classes."""

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from tests.streams import configure, events, in_pieces, queries, samples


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
        assert [each for each in got if int(each.id) % 3 == key] == Engine(alone).process(
            own
        ).to_list()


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
