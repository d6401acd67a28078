"""Opens a state that was saved before items were followed through their lives.

Such a state closed an item once it was overdue, and had no spells. The join's notes still say when
recent items began and ended, and the windows hold their features. So the overdue items are opened
again, and the curves begin with all that was known.
"""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.engine.erasures import QueueEnds
from stream_knn.engine.join.state import JOINED, WAITING, Item, JoinEntry, JoinStatus
from stream_knn.engine.survival.answers import TimedStats
from stream_knn.engine.survival.spells import Spell, SurvivalStatus
from stream_knn.window import ALIVE, SampleHeader

Table = dict[str, Any]

_MAX_OPEN_SPELLS: Final = 2048  # of one model; beyond that, only a share of its items is taken


def with_lives(config: Config, state: Table) -> Table:
    """`config` is the one that the state was saved with."""
    if not (join := state["join"]):
        return state | {"survival": None}
    notes, queries = dict(join["notes"]), dict(join["queries"], ids=np.array(join["ids"], object))
    notes["entries"], queries["entries"] = (
        JoinEntry.restore(each["entries"]) for each in (notes, queries)
    )
    del notes["ends"], queries["ends"], queries["labels"]
    queries["missed"] = np.zeros(len(join["ids"]), np.int64)
    timed = [list(config.targets).index(name) for name in config.timed_targets]

    closed = _with_features(notes, state["learners"], queries)
    closed["missed"] = (closed["labels"] == np.inf) @ (1 << np.arange(len(config.targets)))
    overdue = _take(closed, closed["missed"] != 0)
    notes = _take(notes, ~np.isin(notes["entries"]["id_hash"], overdue["entries"]["id_hash"]))
    overdue["entries"]["state"] = WAITING
    queries = {name: np.concatenate([overdue[name], each]) for name, each in queries.items()}

    ends = np.fmin.reduce(closed["labels"][:, timed], axis=1, initial=np.inf)
    ended = _take(closed | {"ends": ends}, (closed["missed"] == 0) & (ends < np.inf))
    now = join["status"]["watermark"]["reading"].item()
    survival = _models(config, ended, queries | {"ends": np.full(len(queries["ids"]), np.inf)}, now)
    join = join | {"ids": queries["ids"].tolist(), "attached": {}}
    join["status"] = JoinStatus.restore(join["status"])
    join["status"]["known_until"] = now
    join["queries"] = _buffer(queries, _items(config, queries))
    join["notes"] = _buffer(notes, Item.empty(len(notes["entries"]), 0))
    return state | {"join": join, "survival": survival if timed else None}


def _take(table: Table, rows: Array) -> Table:
    return {name: column[rows] for name, column in table.items()}


def _with_features(notes: Table, learners: Table, like: Table) -> Table:
    """The notes of the items whose samples are in a window, with their ids and points."""
    found = [
        _take(notes, np.arange(0))
        | {name: like[name][:0] for name in ("ids", "scalars", "vectors")}
    ]
    joined = np.flatnonzero(notes["entries"]["state"] == JOINED)
    by_hash = joined[notes["entries"]["id_hash"][joined].argsort()]
    hashes = notes["entries"]["id_hash"][by_hash]
    for number, learner in learners.items() if len(hashes) else ():
        window = learner["window"]
        at = hashes.searchsorted(window["headers"]["id_hash"]).clip(max=len(hashes) - 1)
        is_noted = (hashes[at] == window["headers"]["id_hash"]) & (
            window["headers"]["died_at"] == ALIVE
        )
        rows = _take(notes, by_hash[at[is_noted]])
        rows["entries"]["model"] = number
        points = {
            "ids": np.array(window["ids"], object),
            "scalars": window["scalars"],
            "vectors": window["vectors"],
        }
        found.append(rows | _take(points, is_noted))
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


def _items(config: Config, queries: Table) -> Any:
    began, missed = queries["entries"]["time"], queries["missed"]
    items = Item.new(len(began), entered=began, heard_at=began, open_at=began, missed=missed)
    items["missed_at"] = np.where(missed, queries["entries"]["since"], np.nan)
    if config.deadlines:
        items["promise"] = (
            queries["starts"][:, list(config.targets).index(config.deadlines[0])] - began
        )
    return items.reshape(-1, 1)


def _buffer(table: Table, items: Any) -> Table:
    count = len(items)
    return {
        "ends": QueueEnds.new(tail=count, held=count),
        "entries": table["entries"],
        "items": items,
        "starts": table["starts"],
        "labels": table.get("labels", np.empty((count, 0))),
        "scalars": table["scalars"],
        "vectors": table["vectors"],
    }


def _models(config: Config, ended: Table, still_open: Table, now: float) -> dict[int, Table]:
    items = {name: np.concatenate([ended[name], each]) for name, each in still_open.items()}
    items = _take(items, np.flatnonzero(items["entries"]["time"] <= items["ends"]))
    order = np.lexsort((items["entries"]["time"], items["entries"]["model"]))
    numbers, firsts = np.unique(items["entries"]["model"][order], return_index=True)
    groups = zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False)
    return {number: _model(config, _take(items, rows), now) for number, rows in groups}


def _model(config: Config, items: Table, now: float) -> Table:
    """Of the items that began before the first end that is remembered, only the slow ones are."""
    has_ended = items["ends"] < np.inf
    is_kept = items["entries"]["time"] >= items["ends"].min()
    is_kept |= 2 * np.count_nonzero(is_kept & has_ended) <= np.count_nonzero(has_ended)
    one_in = 1 + np.count_nonzero(~has_ended) // _MAX_OPEN_SPELLS
    items = _take(items, is_kept & ((items["entries"]["id_hash"] >> 1) % one_in == 0))

    entries, ends, count = items["entries"], items["ends"], len(items["ids"])
    spells = Spell.new(count, entered=entries["time"], has_ended=ends < np.inf, stands_for=one_in)
    spells["left"] = spells["closed"] = spells["seen_leaving"] = ends
    headers = SampleHeader.new(
        count, id_hash=entries["id_hash"], died_at=ALIVE, time=entries["time"]
    )
    headers["known_at"] = headers["label_clock"] = now
    window = {name: items[name] for name in ("ids", "scalars", "vectors")}
    return {
        "status": SurvivalStatus.new(hi=count, ends=np.count_nonzero(ends < np.inf), now=now),
        "stats": TimedStats.new(len(config.targets)),
        "window": window | {"headers": headers, "labels": items["starts"], "spells": spells},
    }
