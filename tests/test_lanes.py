"""The 8-bit products, with the CPU's own instruction for them and without."""

import numba
import numpy as np
import pytest

from stream_knn import lanes


def add_quads(sums, quads, factors):
    some = lanes.add_quads(lanes.load(sums, 0, 64), lanes.load(quads, 0, 64), factors)
    lanes.store(sums, 0, some)


@pytest.mark.parametrize("plain", [False, True])
def test_quads_multiply_as_wide_integers_do(plain, monkeypatch):
    if plain:
        monkeypatch.setattr(lanes, "_vnni_quads", lanes._plain_quads)
    compiled, rng = numba.njit(add_quads), np.random.default_rng(0)
    for factors in [[-128] * 4, [127] * 4, *rng.integers(-128, 128, (20, 4))]:
        quads, sums = rng.integers(256, size=(64, 4)), rng.integers(-(10**6), 10**6, 64)
        quads[:2] = [[0], [255]]
        got = sums.astype(np.int32)
        compiled(
            got, quads.astype(np.uint8).view(np.int32).ravel(), np.int8(factors).view(np.int32)[0]
        )
        assert got.tolist() == (sums + quads @ factors).tolist()
