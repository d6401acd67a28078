"""State saved by each released format version still opens, whole.

`python -m tests.test_released_state` writes the fixture for the current version, from synthetic
data. A released fixture is never written again.
"""

import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from stream_knn import Model
from stream_knn.snapshot import VERSION

FIXTURES = Path(__file__).with_name("fixtures")
START = 1_700_000_000
CONFIG = {
    "features": {"km": "number", "carrier": "category"},
    "targets": {"late": "deadline", "cost": "number"},
    "fields": {"key": "region"},
    "window": {"size": 1100},
    "model": {"index": "hnsw"},
}


def order(number):
    return {
        "id": f"o{number}",
        "region": "south" if number % 10 == 0 else "north",
        "time": START + 60 * number,
        "due_time": START + 60 * number + 3600,
        "km": number * 7919 % 1009,
        "carrier": "abc"[number % 3],
    }


def outcome(number):
    known = order(number)
    return {
        "id": known["id"],
        "label_time": known["time"] + (3610 if known["km"] > 990 else known["km"]),
        "cost": known["km"] / 8,
    }


def observe(model):
    """What the window, the join and all that was learned amount to."""
    stats = model.stats()
    answers = [model.predict_one(order(number) | {"id": None}) for number in range(1500, 1510)]
    model.learn_one(outcome(1499))
    return {
        "counts": [stats.size, stats.learned, stats.waiting, stats.overdue, model.stats().learned],
        "neighbors": [each.neighbors.ids for each in answers],
        "figures": [
            [each.targets["late"].probabilities["1"], *each.targets["cost"].interval, each.support]
            for each in answers
        ],
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_released_state_opens_and_answers_as_it_did(version, tmp_path):
    saved = gzip.decompress((FIXTURES / f"v{version}.snapshot.gz").read_bytes())
    (tmp_path / "snapshot").write_bytes(saved)
    found = observe(Model.load(tmp_path / "snapshot"))
    expected = json.loads((FIXTURES / f"v{version}.json").read_text())
    assert (found["counts"], found["neighbors"]) == (expected["counts"], expected["neighbors"])
    np.testing.assert_allclose(found["figures"], expected["figures"], rtol=1e-6)


def write_fixture():
    model = Model.from_config(CONFIG)
    for number in range(1500):
        model.predict_one(order(number))
        if number >= 20:
            model.learn_one(outcome(number - 20))
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "snapshot"))
        (FIXTURES / f"v{VERSION}.snapshot.gz").write_bytes(
            gzip.compress(path.read_bytes(), mtime=0)
        )
    (FIXTURES / f"v{VERSION}.json").write_text(json.dumps(observe(model)) + "\n")


if __name__ == "__main__":
    write_fixture()
