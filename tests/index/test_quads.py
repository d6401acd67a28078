"""Each way of multiplying bytes that this CPU can run, against NumPy."""

import numba
import numpy as np
import pytest

from stream_knn.index import quads
from stream_knn.lanes import load, store


def add_run(totals, starts, words, factors):
    before = load(totals, 0, 64)
    sums = quads.begin_run(before, load(starts, 0, 64))
    for at in range(len(factors)):
        sums = quads.add_quads(sums, load(words[at], 0, 64), factors[at])
    store(totals, 0, quads.end_run(before, sums))


@pytest.mark.parametrize("without", [(), ("HAS_VNNI",), ("HAS_VNNI", "HAS_AVX2")], ids=str)
def test_a_run_adds_up_as_wide_integers_do(without, monkeypatch):
    for feature in without:
        monkeypatch.setattr(quads, feature, False)
    compiled, rng = numba.njit(add_run), np.random.default_rng(0)
    for _ in range(20):
        octets, factors = rng.integers(-127, 128, (20, 64, 4)), rng.integers(128, size=(20, 4))
        octets[:, :2], factors[0] = [[-127], [127]], 127
        run, totals = rng.integers(-quads.MAX_RUN, quads.MAX_RUN, 64), rng.integers(10**6, size=64)
        run[:2] = -quads.MAX_RUN, quads.MAX_RUN
        starts, got = run - np.einsum("qpb,qb->p", octets, factors), totals.astype(np.int32)
        words = (np.int8(each).view(np.int32)[..., 0] for each in (octets, factors))
        compiled(got, np.int32(starts), *words)
        assert got.tolist() == (totals + run).tolist()
