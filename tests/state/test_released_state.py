"""State saved by each released format version still opens, whole.

`python -m tests.state.test_released_state` writes the fixtures for the current version, from
synthetic data. A released fixture is never written again.
"""

import gzip
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from stream_knn import Model
from stream_knn.engine.learner import learner
from stream_knn.state.snapshot import VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


def fill_orders():
    model = Model.from_config(CONFIG)
    for number in range(1500):
        model.predict_one(order(number))
        if number >= 20:
            model.learn_one(outcome(number - 20))
    return model


def point(number):
    return {"id": number, "a": number * 7919 % 1009, "b": number * number % 997, "y": number % 7}


def fill_cells():
    """Only `auto` chooses cells, and it never would for so small a window."""
    features, settings = {"a": "number", "b": "number"}, {"adaptive": False}
    table = {"features": features, "targets": {"y": "number"}, "window": {"size": 1500}}
    with mock.patch.object(learner, "choose_index", return_value="cells"):
        model = Model.from_config(table | {"model": settings})
        for number in range(2400):
            model.learn_one(point(number))
        model.stats()
    return model


def observe_cells(model):
    stats = model.stats()
    answers = [model.predict_one(point(number)) for number in range(2400, 2420)]
    return {
        "counts": [stats.size, stats.learned, stats.index],
        "neighbors": [each.neighbors.ids for each in answers],
        "figures": [[*each.targets["y"].interval, each.support] for each in answers],
    }


SCENES = {"": (fill_orders, observe), "-cells": (fill_cells, observe_cells)}


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_released_state_opens_and_answers_as_it_did(version, scene, tmp_path):
    saved = gzip.decompress((FIXTURES / f"v{version}{scene}.snapshot.gz").read_bytes())
    (tmp_path / "snapshot").write_bytes(saved)
    found = SCENES[scene][1](Model.load(tmp_path / "snapshot"))
    expected = json.loads((FIXTURES / f"v{version}{scene}.json").read_text())
    assert (found["counts"], found["neighbors"]) == (expected["counts"], expected["neighbors"])
    figures, before = np.array(found["figures"]), np.array(expected["figures"])
    if scene == "":  # The risk now comes from a curve, which is rebuilt from the saved items.
        np.testing.assert_allclose(figures[:, 0], before[:, 0], atol=0.01)
        figures, before = figures[:, 1:], before[:, 1:]
    np.testing.assert_allclose(figures, before, rtol=1e-6)


def test_an_order_that_was_overdue_in_a_released_state_is_open_again(tmp_path):
    """Every tenth of its 400 orders was never delivered. It has no spells."""
    saved = gzip.decompress((FIXTURES / "v4-overdue.snapshot.gz").read_bytes())
    (tmp_path / "snapshot").write_bytes(saved)
    model = Model.load(tmp_path / "snapshot")
    stats, now = model.stats(), START + 60 * 400
    assert stats.past_due == stats.overdue > 25
    overdue, waiting = (
        model.ask({"id": id, "time": now}).targets["late"] for id in ("o50", "o399")
    )
    assert overdue.probabilities["1"] == 1 and overdue.eta.p10 > "2023-11-15T04:53:20Z"
    assert waiting.probabilities["1"] < 0.4 and waiting.eta.p50 < waiting.due_time
    model.learn_one(outcome(50) | {"label_time": now})
    assert (model.stats().past_due, model.stats().learned) == (stats.past_due - 1, stats.learned)


def test_a_model_that_was_saved_as_nan_is_learned_again_from_its_window(tmp_path):
    """Its labels were a hundred zeros with 1e-200 among them, and then `x` itself."""
    saved = gzip.decompress((FIXTURES / "v2-spoiled.snapshot.gz").read_bytes())
    (tmp_path / "snapshot").write_bytes(saved)
    model = Model.load(tmp_path / "snapshot")
    estimate = model.predict_one({"x": 50}).targets["y"]
    assert model.stats().size == 400
    assert estimate.value == pytest.approx(50, abs=5) and np.isfinite(estimate.interval).all()


def write_fixtures():
    for scene, (fill, look) in SCENES.items():
        if not (answers := FIXTURES / f"v{VERSION}{scene}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                (model := fill()).save(path := Path(folder, "snapshot"))
                saved = gzip.compress(path.read_bytes(), mtime=0)
            answers.with_suffix(".snapshot.gz").write_bytes(saved)
            answers.write_text(json.dumps(look(model)) + "\n")


if __name__ == "__main__":
    write_fixtures()
