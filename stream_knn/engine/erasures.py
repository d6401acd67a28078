"""Remembers which ids were forgotten, so that what is still on its way cannot bring them back.

Only a hash of each id is kept, with two times, and only for the newest `join.size` of them. None
goes by age, since a backfill may repeat an item after years.

These later events of a forgotten id are ignored:

- Any that was written before the forgetting. In a backlog, a tombstone can overtake its item.
- A query that is no newer than the forgotten item, since it is that item's, late or repeated.
- An outcome, unless a newer query or sample has begun the item again.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, SAMPLE
from stream_knn.engine.events import (
    ID,
    KNOWN,
    MOMENT,
    ROLE,
    TIME,
    WRITTEN,
    Events,
    has_features,
)
from stream_knn.jit.compile import helper, kernel
from stream_knn.jit.hashmap import ABSENT, lookup, new_table, remove, store, store_all

# Columns of `Log.marks`.
KEY: Final = 0  # 0 once the entry has gone
STATE: Final = 1

UNMET: Final = 0  # no query of the item has been seen, so its time is a guess
MET: Final = 1
REVIVED: Final = 2

# Columns of `Log.times`.
ERASED_AT: Final = 0  # the timestamp of the forgetting, or NaN
ITEM_TIME: Final = 1  # the latest `time` that a query of the forgotten item can have

# Entries of `Log.ends`.
_HEAD: Final = 0
_TAIL: Final = 1
_HELD: Final = 2

_MIN_SPARE: Final = 64


class Log(NamedTuple):
    """Entries in order of arrival, in rows [_HEAD, _TAIL), and a table from each key to its row."""

    ends: Array
    marks: Array
    times: Array
    table: Array
    size: int


class Erasures:
    def __init__(self, size: int) -> None:
        self._size = size
        self.restore({"marks": np.empty((0, 2), np.int64), "times": np.empty((0, 2))})

    def __bool__(self) -> bool:
        return bool(self.log.ends.item(_HELD))

    def reserve(self, count: int) -> None:
        """Make room for so many more."""
        if self.log.ends.item(_TAIL) + count > len(self.log.marks):
            self.restore(self.state(), count)

    def state(self) -> dict[str, Any]:
        log = self.log
        rows = log.ends[_HEAD] + np.flatnonzero(log.marks[log.ends[_HEAD] : log.ends[_TAIL], KEY])
        return {"marks": log.marks[rows], "times": log.times[rows]}

    def restore(self, state: dict[str, Any], spare: int = 0) -> None:
        held = len(state["marks"])
        capacity = held + held // 2 + spare + _MIN_SPARE
        marks, times = np.zeros((capacity, 2), np.int64), np.zeros((capacity, 2))
        marks[:held], times[:held] = state["marks"], state["times"]
        table = new_table(capacity)
        store_all(table, np.column_stack([marks[:held, KEY], np.arange(held)]))
        self.log = Log(np.array([0, held, held]), marks, times, table, self._size)


@helper
def _release(log: Log, row: int) -> None:
    remove(log.table, log.marks[row, KEY])
    log.marks[row, KEY] = 0
    log.ends[_HELD] -= 1


@helper
def erase(log: Log, events: Events, at: int, item_time: float) -> None:
    """Enter a forgetting. `item_time` is that of the query that it erased, or minus infinity."""
    key, times = events.marks[at, ID], events.times[at]
    written = times[WRITTEN]
    row = lookup(log.table, key)
    if row != ABSENT:
        written = np.fmax(written, log.times[row, ERASED_AT])
        if log.marks[row, STATE] != UNMET:
            item_time = max(item_time, log.times[row, ITEM_TIME])
        _release(log, row)
    item_time = np.fmax(item_time, times[MOMENT])
    row = log.ends[_TAIL]
    log.ends[_TAIL] += 1
    log.ends[_HELD] += 1
    store(log.table, key, row)
    log.marks[row, KEY], log.marks[row, STATE] = key, MET if item_time > -np.inf else UNMET
    log.times[row, ERASED_AT] = written
    guess = written if written == written else times[KNOWN]
    log.times[row, ITEM_TIME] = item_time if item_time > -np.inf else guess
    while log.ends[_HELD] > log.size:
        if log.marks[log.ends[_HEAD], KEY]:
            _release(log, log.ends[_HEAD])
        log.ends[_HEAD] += 1


@helper
def screen(log: Log, events: Events, at: int) -> None:
    """If an event is to be ignored, make it an ASK, which changes nothing."""
    role, times = events.marks[at, ROLE], events.times[at]
    if role in (ASK, FORGET) or not log.ends[_HELD]:
        return
    row = lookup(log.table, events.marks[at, ID])
    if row == ABSENT:
        return
    state, is_ignored = log.marks[row, STATE], times[WRITTEN] < log.times[row, ERASED_AT]
    if role < ASK:
        is_ignored |= state != REVIVED and times[TIME] <= log.times[row, ITEM_TIME]
        if is_ignored and state == UNMET:
            log.marks[row, STATE], log.times[row, ITEM_TIME] = MET, times[TIME]
    elif role != SAMPLE or not has_features(events, at):
        is_ignored |= state != REVIVED
    if is_ignored:
        events.marks[at, ROLE] = ASK
    else:
        log.marks[row, STATE] = REVIVED


@kernel
def screen_all(log: Log, events: Events) -> None:
    """For an engine with no join. One that has a join screens each event as it pairs it."""
    for at in range(len(events.marks)):
        screen(log, events, at)
        if events.marks[at, ROLE] == FORGET:
            erase(log, events, at, -np.inf)
