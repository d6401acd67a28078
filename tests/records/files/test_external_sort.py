import numpy as np
import pytest

from stream_knn.records.files.external_sort import ExternalSorter


@pytest.mark.parametrize("run_bytes", [20_000, 10**9])
def test_sorting_through_the_disk_agrees_with_sorting_in_memory(run_bytes):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 50, 5000) + 1j * rng.permutation(5000)
    names, sorter = (
        np.array([f"n{n}" if n % 9 else None for n in range(5000)]),
        ExternalSorter(run_bytes),
    )
    for rows in np.array_split(np.arange(5000), 37):
        sorter.add([keys[rows], names[rows], np.c_[rows, -rows]])
    _, sorted_names, pairs = map(np.concatenate, zip(*sorter.sorted(), strict=True))
    order = sorted(range(5000), key=lambda row: (keys[row].real, keys[row].imag))
    assert pairs.tolist() == [[row, -row] for row in order]
    assert sorted_names.tolist() == names[order].tolist()
