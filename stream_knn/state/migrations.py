"""Brings the state trees of earlier snapshot versions up to date.

Positions are written out here as they were in each version, since the engine's own may move.
"""

from typing import Any

import numpy as np

from stream_knn.arrays import Array, grown
from stream_knn.batch import category_code

_ALIVE_STAMP = 2**62
_COUNTERS = "learned corrected forgotten too_old untuned drift_events"
_BAND = "is_ready error low middle high bias"


def upgrade(tree: Any, version: int) -> Any:
    """Each step changes the tree in place, from the version that it names to the next."""
    for step in (_from_1, _from_2, _from_3)[version - 1 :]:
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
    live = window["stamps"][:, 1] == _ALIVE_STAMP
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


def _from_3(engine: dict[str, Any]) -> None:
    """Columns were known by their positions, and now are the fields of structs."""
    clocks, erasures = engine["clocks"], engine["erasures"]
    engine["clocks"] = _structs(
        "newest reached last before_last",
        clocks["marks"][None],
        labels=_clock(clocks["labels"]),
        queries=_clock(clocks["queries"]),
    )
    engine["retired"] = _structs(_COUNTERS, engine["retired"][None])
    engine["erasures"] = _structs(
        "id_hash state erased_at item_time", erasures["marks"], erasures["times"]
    )
    for learner in engine["learners"].values():
        _learner_from_3(learner)
    if join := engine["join"]:
        join["status"] = _structs(
            "early overdue expired unmatched",
            join["tally"][None],
            watermark=_clock(join["watermark"]),
            waits=_clock(join["waits"]),
            lateness=_structs("allowed reversals log_usual first last", join["lateness"][None]),
        )
        for buffer in (join["queries"], join["notes"]):
            buffer["ends"] = _structs("head tail held", buffer["ends"][None])
            buffer["entries"] = _structs(
                "state id_hash model since time", buffer.pop("marks"), buffer.pop("times")
            )


def _structs(names: str, *tables: Array, **more: Array) -> Array:
    """Structs whose fields are the tables' columns under these names, and `more`."""
    fields = (
        dict(zip(names.split(), (column for table in tables for column in table.T), strict=True))
        | more
    )
    dtype = [(name, column.dtype, column.shape[1:]) for name, column in fields.items()]
    return np.asarray(np.rec.fromarrays(list(fields.values()), np.dtype(dtype)))


def _clock(clock: Array) -> Array:
    return _structs(
        "seen reading", clock[None, 64:], ring=clock[None, :32], ordered=clock[None, 32:64]
    )


def _learner_from_3(learner: dict[str, Any]) -> None:
    window, tally = learner["window"], learner["tally"][None]
    window["headers"] = _structs(
        "id_hash died_at known_at time label_clock", window["stamps"], window["times"]
    )
    learner["status"] = _structs(
        "lo hi live version entries unaudited erased has_vacated next_refresh audit_every",
        tally[:, :4],
        tally[:, 10:16],
        counters=_structs(_COUNTERS, tally[:, 4:10]),
    )
    if "estimator" not in learner:
        return
    learner["classes"]["first_seen"] = learner["classes"]["debuts"]
    learner["scales"] = scales = dict(
        zip(("center", "spread", "present", "usual", "fences"), learner["scales"], strict=True)
    )
    scales["fences"] = _structs("lowest highest margin", scales["fences"].T)
    learner["support"] = {"reference": learner["reference"], "entered": learner["taught"]}
    learner["index"] = {"name": learner["index"]} | learner["graphs"]
    for generation in learner["index"].get("generations", ()):
        _generation_from_3(generation)
    estimator = learner["estimator"]
    estimator["targets"] = [_target_from_3(*record) for record in estimator["records"]]
    if "metric" in estimator:
        log_gains, projection, steps, (sums, squares) = estimator["metric"]
        estimator["nca"] = {"log_gains": log_gains, "projection": projection, "steps": steps}
        estimator["nca"] |= {"sums": sums, "squares": squares}
        estimator["parts"] = list(
            map(_parts_from_3, estimator["histories"], estimator["skills"], strict=True)
        )


def _generation_from_3(generation: dict[str, Any]) -> None:
    columns, spans, projection, flat, power = generation["geometry"]
    comparisons = np.select([columns[3] < np.inf, columns[4] < np.inf], [2, 1])
    comparisons[flat:][comparisons[flat:] == 0] = 3
    generation["metric"] = {
        "columns": np.vstack([columns, comparisons]),
        "long_vectors": _structs("weight typical feature start stop", spans[:5].T),
        "projection": projection,
        "flat": flat,
        "power": power,
    }
    if "nodes" in generation:
        generation["id_hashes"] = generation["keys"]
        generation["masked_to"], generation["unmasked"], generation["has_gaps"] = generation[
            "marks"
        ]
        if generation["grows"]:
            generation["distinct"] = _structs("key value", generation["distinct"])


def _target_from_3(figures: Array, band: Array, rates: Array, errors: Array) -> dict[str, Array]:
    names = "scored loss baseline_loss mean lowest highest spike last_spike level_since"
    fields = {"band": _structs(_BAND, band[None])}
    if errors.size:
        fields |= {"ring": errors[:1], "ordered": errors[1:]}
    intervals = _structs("seen level", figures[None, [0, 4]], **fields)
    return {
        "stats": _structs(names, np.delete(figures, 4)[None]),
        "intervals": intervals,
        "class_rates": rates,
    }


def _parts_from_3(history: list[Array], skills: list[Array]) -> dict[str, Any]:
    """What goes by horizon is padded to the seven that there can be."""
    (beliefs, losses, saves), (fit, squares, watch, shares, closeness, anchor) = history, skills
    count, band = len(losses), _structs(_BAND, losses[:, -10:-4])
    stacker = {"curvature": fit[None, :5], "coefficients": fit[5:6], "gradient": fit[6:7]}
    drift = {"sums": grown(watch[None, :-1], (1, 7)), "horizon_shares": grown(shares[None], (1, 7))}
    parts = {
        "base_rate": {
            "summaries": _structs("lag spread seen", losses[:, -3:], band=band),
            "rates": beliefs[:, 0],
        },
        "experts": {"losses": grown(losses[:, :-10].reshape(count, -1, 4), (count, 7, 4))},
        "linear": {"weights": beliefs[:, 2:], "levels": beliefs[:, 1], "squares": squares},
        "stacking": {"fit": _structs("pending stiffness", fit[7:, :2], **stacker)},
        "anchor": {
            "fit": _structs("", products=anchor[None, :3], response=anchor[3:4], pulls=anchor[4:])
        },
        "overrule": {"leads": losses[:, -4]},
        "fallback": {"usual": _structs("mean deviation", grown(closeness.T, (7, 2)))},
        "drift": {"watch": _structs("trusted", watch[None, -1:], **drift)},
    }
    rings = _structs("newest", saves[None, 5:], saves=saves[None, :5])
    return {"checkpoints": count, "rings": rings, "parts": parts}
