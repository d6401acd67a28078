"""Brings the state trees of earlier snapshot versions up to date.

Positions are written out here as they were in each version, since the engine's own may move.
"""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import category_code

_ALIVE = 2**62


def upgrade(tree: Any, version: int) -> Any:
    """Each step changes the tree in place, from the version that it names to the next."""
    for step in (_from_1, _from_2)[version - 1 :]:
        step(tree["engine"])
    return tree


def _from_1(engine: dict[str, Any]) -> None:
    """Cells were packed otherwise. Left out, they are built again from the window."""
    for learner in engine["learners"]:
        if learner["index"] == "cells":
            learner["graphs"]["audits"] = {}
            for generation in learner["graphs"]["generations"]:
                generation.pop("nodes", None)


def _from_2(engine: dict[str, Any]) -> None:
    """There was one clock, one list of classes for all keys, and the join held the erasures."""
    kinds = [target["kind"] for target in engine["config"]["targets"].values()]
    pairs = zip(kinds, engine["classes"], strict=True)
    classes = [names if kind == "class" else None for kind, names in pairs]
    # One record may have carried the old clock far ahead, so the new ones begin afresh.
    marks = np.array([engine.pop("clock"), -np.inf, -np.inf, -np.inf])
    engine["clocks"] = {"labels": _new_clock(), "queries": _new_clock(), "marks": marks}
    engine["classes"] = [name for names in classes for name in names or ()]
    engine["keys"], engine["retired"] = dict(enumerate(engine["keys"])), np.zeros(6, np.int64)
    engine["learners"] = {
        number: _learner_from_2(each, kinds, classes)
        for number, each in enumerate(engine["learners"])
    }
    engine["erasures"] = {"marks": np.empty((0, 2), np.int64), "times": np.empty((0, 2))}
    if join := engine["join"]:
        del join["newest_outcome"]
        join["watermark"], join["waits"] = _new_clock(), _new_clock()
        join["lateness"] = np.zeros(5)
        engine["erasures"] = _notes_from_2(join["notes"], classes)


def _new_clock() -> Array:
    return np.append(np.zeros(65), -np.inf)


def _notes_from_2(notes: dict[str, Array], classes: list[list[str] | None]) -> dict[str, Array]:
    """Turn the notes' classes into codes, and take the forgotten ids out from among them."""
    for column, names in zip(notes["labels"].T, classes, strict=True):
        if names is not None:
            codes = np.array([*map(category_code, names), np.nan])
            column[:] = codes[np.fmin(column, len(names)).astype(np.intp)]
    forgotten = notes["marks"][:, 0] == 4
    keys, time = notes["marks"][forgotten, 1], notes["times"][forgotten, 1]
    for name in notes.keys() - {"ends"}:
        notes[name] = notes[name][~forgotten]
    notes["ends"] = np.array([0, len(notes["marks"]), len(notes["marks"])])
    return {
        "marks": np.column_stack([keys, np.ones_like(keys)]),
        "times": np.column_stack([np.full_like(time, np.nan), time]),
    }


def _learner_from_2(
    learner: dict[str, Any], kinds: list[str], classes: list[list[str] | None]
) -> dict[str, Any]:
    window, estimator, tally = learner["window"], learner["estimator"], learner["tally"]
    window["times"] = np.ascontiguousarray(window["times"][:, [0, 1, 0]])
    drift_events = estimator.pop("drift_events", 0)
    learner["tally"] = np.concatenate([tally[:9], [drift_events], tally[9:11], [0, 0], tally[11:]])
    # A model made room for a class only at its next event.
    slots: list[Any] = [
        None if names is None else [*names[: len(record[2])], *[None] * (not len(record[2]))]
        for names, record in zip(classes, estimator["records"], strict=True)
    ]
    debuts = learner.pop("debuts")
    learner["classes"] = {"names": slots, "debuts": debuts}
    live = window["stamps"][:, 1] == _ALIVE
    if not debuts.shape[1] or _is_spoiled(learner, window["labels"][live]):
        return {name: learner[name] for name in ("window", "tally", "classes")}
    for at, (kind, record) in enumerate(zip(kinds, estimator["records"], strict=True)):
        labels, is_signed = window["labels"][live, at], record[1][5]
        lowest = np.fmin.reduce(labels, initial=-1e-300 if is_signed else np.inf)
        record[0] = np.append(record[0], [lowest, np.fmax.reduce(labels, initial=-np.inf), 0, 0, 0])
        record[1][5] = 0.0
        if kind in ("number", "duration"):  # the loss on exploded values would linger
            record[0][1] = min(record[0][1], 3 * record[0][2])
        for errors in (record[1][2:5], record[3]):  # some were in units of a spread of zero
            errors.clip(-50, 50, out=errors)
        if kind == "class" and not len(record[2]):
            record[2] = np.zeros(1)
    for history in estimator.get("histories", ()):
        history[1][:, -5] = 0.0
    for skills in estimator.get("skills", ()):
        skills.append(np.zeros((5, 3)))
    return learner


def _is_spoiled(learner: dict[str, Any], labels: Array) -> bool:
    """Whether version 2 got what it learned wrong, so that it is better learned again."""
    estimator, forgotten = learner["estimator"], learner["tally"][6]
    for (figures, *_), column in zip(estimator["records"], labels.T, strict=True):
        was_never_scored = figures[0] < np.count_nonzero(~np.isnan(column)) // 100
        if was_never_scored or not np.isfinite(figures).all():
            return True
    learned = [
        part
        for name in ("histories", "skills")
        for each in estimator.get(name, ())
        for part in each
    ]
    shows_forgotten = forgotten and len(labels) < 16
    return bool(shows_forgotten or not all(np.isfinite(part).all() for part in learned))
