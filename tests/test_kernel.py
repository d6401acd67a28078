"""A kernel runs the code for the types that it is given, whichever it met first."""

from typing import NamedTuple

import numba
import numpy as np
import pytest

from stream_knn.jit.compile import kernel, source_digest


class Pair(NamedTuple):
    values: np.ndarray
    factor: float


class Swapped(NamedTuple):
    factor: np.ndarray
    values: float


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def scaled_last(pair):
    return pair.values[-1] * pair.factor


def clear(values):
    values[0] = 0


def test_each_dtype_layout_and_scalar_gets_its_own_code():
    compiled, values = kernel(scaled_last), np.arange(1.0, 7.0)
    pairs = [
        Pair(values, 2),
        Pair(values, 0.5),
        Pair(values.astype(np.int64), 2),
        Pair(values.astype(np.float32), 2),
        Pair(values[::2], 2),
    ]
    for pair in pairs * 2:
        assert compiled(pair) == scaled_last(pair)


def test_types_that_the_code_does_not_suit_are_refused():
    compiled, values = kernel(scaled_last), np.arange(6.0)
    assert compiled(Pair(values, 2.0)) == 10
    for wrong in (
        Swapped(values, 2.0),
        (values, 2.0),
        Pair(values.astype(">f8"), 2.0),
        Pair(values.reshape(2, 3), 2.0),
        Pair(values, None),
    ):
        with pytest.raises((numba.NumbaError, ValueError, RuntimeError)):
            compiled(wrong)


def test_no_two_types_share_machine_code():
    compiled, grid = kernel(lambda _: None), np.zeros((4, 4))
    read_only = np.zeros(4)
    read_only.flags.writeable = False
    arrays = [np.zeros(4, code) for code in "?bBiIlLfd"]
    arrays += [grid, grid.T, grid[::2], grid[None], grid[:, 0], np.zeros(()), read_only]
    row = grid[0]
    tuples = [Pair(row, 1), Swapped(row, 1), (row, 1), (1, row), ((row,), 1), ((row, 1),), (row,)]
    scalars = [1, 1.0, True, np.float32(1), np.uint64(1), None]
    values = [*arrays, *(Pair(each, 1.0) for each in arrays), *tuples, *scalars]
    overloads = numba.typeof(compiled).dispatcher.overloads
    for count, value in enumerate(values, 1):
        compiled(value)
        assert len(overloads) == count, value
    assert list(overloads) == [(numba.typeof(value),) for value in values]


def test_a_read_only_array_is_not_written():
    compiled, values = kernel(clear), np.ones(2)
    compiled(values.copy())
    values.flags.writeable = False
    with pytest.raises(numba.TypingError):
        compiled(values)


def test_a_kernel_can_call_another():
    first, values = kernel(clear), np.ones(2)
    kernel(lambda values: first(values[1:]))(values)
    assert values.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("statement", "imported"),
    [
        ("from app.low.limits import MOST", "low/limits.py"),
        ("from app.low import limits", "low/limits.py"),
        ("from app.low import MOST", "low/deep/reexported.py"),
        ("from app import low", "low/limits.py"),
        ("from app import (\n    errors,\n    plain,\n)", "plain.py"),
        ("import app.plain as plain", "plain.py"),
        ("from app.between import MOST", "plain.py"),
        ("from . import sibling", "high/sibling.py"),
    ],
)
def test_the_cache_key_follows_every_form_of_import(statement, imported, tmp_path):
    def digest(folder, changes):
        sources = {
            "high/kernels.py": statement,
            "between.py": "from app.plain import MOST",
            imported: "MOST = 1",
            "unrelated.py": "MOST = 1",
        }
        for name, text in (sources | changes).items():
            (path := tmp_path / folder / "app" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return source_digest(tmp_path / folder / "app", "high")

    assert digest("first", {}) != digest("changed", {imported: "MOST = 2"})
    assert digest("first", {}) == digest("elsewhere", {"unrelated.py": "MOST = 2"})
