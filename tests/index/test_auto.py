"""What `auto` picks, in cases where one index is several times faster than the other."""

import numpy as np
import pytest

from stream_knn.engine import Engine
from tests.streams import configure, drifting_clusters, samples


def numbers(rows):
    return 8, np.random.default_rng(0).normal(size=(rows, 8))


def vectors(rows):
    points = drifting_clusters(np.random.default_rng(0), rows, 256)
    return {"v": {"kind": "vector", "size": 256}}, points


@pytest.mark.parametrize(
    ("make", "rows", "model", "index"),
    [
        (numbers, 30_000, {}, "exact"),
        (numbers, 3000, {"index": "hnsw"}, "hnsw"),
        (vectors, 500, {}, "exact"),
        (vectors, 10_000, {}, "cells"),
        (vectors, 10_000, {"metric": "cosine"}, "cells"),
        (vectors, 10_000, {"k": 300}, "exact"),
        (vectors, 10_000, {"metric": "manhattan"}, "exact"),
        (vectors, 10_000, {"index": "exact"}, "exact"),
    ],
)
def test_the_index_follows_the_config_and_the_samples_held(make, rows, model, index):
    features, points = make(rows)
    engine = Engine(config := configure(features, window=50_000, adaptive=False, **model))
    engine.process(samples(config, points, np.zeros(rows)))
    assert engine.stats().index == index
