"""Each way of multiplying bytes that this CPU can run, against NumPy."""

import numba
import numpy as np
import pytest

from stream_knn.index.ann.cells import byte_dot
from stream_knn.jit.simd import load, store


def add_run(totals, starts, words, factors):
    before = load(totals, 0, 64)
    sums = byte_dot.begin_run(before, load(starts, 0, 64))
    for at in range(len(factors)):
        sums = byte_dot.add_quads(sums, load(words[at], 0, 64), factors[at])
    store(totals, 0, byte_dot.end_run(before, sums))


@pytest.mark.parametrize("without", [(), ("HAS_VNNI",), ("HAS_VNNI", "HAS_AVX2")], ids=str)
def test_a_run_adds_up_as_wide_integers_do(without, monkeypatch):
    for feature in without:
        monkeypatch.setattr(byte_dot, feature, False)
    compiled, rng = numba.njit(add_run), np.random.default_rng(0)
    for _ in range(20):
        octets, factors = rng.integers(-127, 128, (20, 64, 4)), rng.integers(128, size=(20, 4))
        octets[:, :2], factors[0] = [[-127], [127]], 127
        run, totals = (
            rng.integers(-byte_dot.MAX_RUN, byte_dot.MAX_RUN, 64),
            rng.integers(10**6, size=64),
        )
        run[:2] = -byte_dot.MAX_RUN, byte_dot.MAX_RUN
        starts, got = run - np.einsum("qpb,qb->p", octets, factors), totals.astype(np.int32)
        words = (np.int8(each).view(np.int32)[..., 0] for each in (octets, factors))
        compiled(got, np.int32(starts), *words)
        assert got.tolist() == (totals + run).tolist()
