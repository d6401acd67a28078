"""The 8-bit products, in each form that this CPU can run."""

import numba
import numpy as np
import pytest

from stream_knn import lanes


def add_quads(sums, quads, factors):
    some = lanes.add_quads(lanes.load(sums, 0, 64), lanes.load(quads, 0, 64), factors)
    lanes.store(sums, 0, some)


@pytest.mark.parametrize("without", [(), ("HAS_VNNI",), ("HAS_VNNI", "HAS_AVX2")], ids=str)
def test_quads_multiply_as_wide_integers_do(without, monkeypatch):
    for feature in without:
        monkeypatch.setattr(lanes, feature, False)
    compiled, rng = numba.njit(add_quads), np.random.default_rng(0)
    for factors in [[-64] * 4, [64] * 4, *rng.integers(-64, 65, (20, 4))]:
        quads, sums = rng.integers(256, size=(64, 4)), rng.integers(-(10**6), 10**6, 64)
        quads[:2] = [[0], [255]]
        got = sums.astype(np.int32)
        compiled(
            got, quads.astype(np.uint8).view(np.int32).ravel(), np.int8(factors).view(np.int32)[0]
        )
        assert got.tolist() == (sums + quads @ factors).tolist()
