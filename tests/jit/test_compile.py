"""Cached machine code is never used for a kernel whose source, or settings, have changed."""

import numba
import numpy as np
import pytest

from stream_knn.jit.compile import kernel, source_digest


def last_but_one(values):
    return values[len(values) - 2]


def test_code_without_bounds_checks_is_not_reused_when_they_are_on(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    assert kernel(last_but_one)(np.arange(3.0)) == 1
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    with pytest.raises(IndexError):
        kernel(last_but_one)(np.arange(3.0)[1:1])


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
