"""Where the join keeps its entries: two stores, a table of ids and a heap of deadlines."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.engine.dues import push
from stream_knn.engine.events import (
    copy_row,
)
from stream_knn.index.table import remove, store
from stream_knn.kernel import inline, inner, kernel

# Columns of `Store.marks`.
STATE: Final = 0
KEY: Final = 1
OWNER: Final = 2  # the model

GONE: Final = 0
WAITING: Final = 1
EARLY: Final = 2
SETTLED: Final = 3
FORGOTTEN: Final = 4

# Columns of `Store.times`.
SINCE: Final = 0  # the clock on arrival
OWN_TIME: Final = 1  # a query's time, or that of a forgetting

# Entries of `Store.ends`.
HEAD: Final = 0
TAIL: Final = 1
HELD: Final = 2

# Entries of `Desk.tally`.
EARLY_COUNT: Final = 0
OVERDUE: Final = 1
EXPIRED: Final = 2
UNMATCHED: Final = 3
DUES: Final = 4  # entries in the heap
EMITTED: Final = 5

# A target's `Desk.units`: PLAIN, DEADLINE, or the seconds in a duration's unit.
PLAIN: Final = 0.0
DEADLINE: Final = -1.0


class Store(NamedTuple):
    """Entries in order of arrival, in rows [HEAD, TAIL). Queries have points, notes have labels."""

    ends: Array
    marks: Array
    times: Array
    starts: Array
    labels: Array
    """As given: for a deadline or a duration, the time that ends it."""
    scalars: Array
    vectors: Array


class Desk(NamedTuple):
    tally: Array
    table: Array
    """Key to twice the row, plus 1 for a note."""
    heap: Array
    units: Array
    newest_outcome: Array
    """float64 [1]"""
    size: int
    max_age: float


@inline
def resolve(unit: float, start: float, label: float) -> float:
    """The label to learn, from the one given."""
    if unit == PLAIN:
        return label
    elapsed = label - start
    if unit == DEADLINE:
        return 1.0 * (elapsed > 0) if elapsed == elapsed else np.nan
    return elapsed / unit


@kernel
def resolve_all(units: Array, starts: Array, labels: Array) -> None:
    for row in range(len(labels)):
        for target in range(len(units)):
            labels[row, target] = resolve(units[target], starts[row, target], labels[row, target])


@inner
def release(entries: Store, desk: Desk, row: int) -> None:
    desk.tally[EARLY_COUNT] -= entries.marks[row, STATE] == EARLY
    entries.marks[row, STATE] = GONE
    entries.ends[HELD] -= 1
    remove(desk.table, entries.marks[row, KEY])


@inner
def expire(entries: Store, desk: Desk, clock: float) -> None:
    ends = entries.ends
    while ends[HEAD] < ends[TAIL]:
        state, since = entries.marks[ends[HEAD], STATE], entries.times[ends[HEAD], SINCE]
        if state != GONE:
            if since == -np.inf and clock > since:  # age counts from the first time seen
                entries.times[ends[HEAD] : ends[TAIL], SINCE] = clock
                continue
            if ends[HELD] <= desk.size and not since < clock - desk.max_age:
                return
            desk.tally[EXPIRED] += state == WAITING
            desk.tally[UNMATCHED] += state == EARLY
            release(entries, desk, ends[HEAD])
        ends[HEAD] += 1


@inner
def add_entry(entries: Store, desk: Desk, state: int, key: int, clock: float) -> int:
    """Begin a blank entry, and return its row."""
    row: int = entries.ends[TAIL]
    entries.ends[TAIL] += 1
    entries.ends[HELD] += 1
    desk.tally[EARLY_COUNT] += state == EARLY
    entries.marks[row, STATE], entries.marks[row, KEY], entries.marks[row, OWNER] = state, key, 0
    entries.times[row, SINCE], entries.times[row, OWN_TIME] = clock, np.nan
    entries.starts[row], entries.labels[row] = np.nan, np.nan
    store(desk.table, key, 2 * row + (state != WAITING))
    return row


@inner
def watch(entries: Store, desk: Desk, row: int) -> None:
    """Put an entry's open deadlines on the heap."""
    for target in range(len(desk.units)):
        due = entries.starts[row, target]
        is_open = entries.marks[row, STATE] == WAITING or np.isnan(entries.labels[row, target])
        if desk.units[target] == DEADLINE and due == due and is_open:
            push(desk.heap, desk.tally[DUES], due, entries.marks[row, KEY])
            desk.tally[DUES] += 1


@kernel
def enter_store(entries: Store, desk: Desk) -> None:
    """Enter a store that has no gaps in a fresh table and heap."""
    for row in range(entries.ends[TAIL]):
        state = entries.marks[row, STATE]
        store(desk.table, entries.marks[row, KEY], 2 * row + (state != WAITING))
        if state in (WAITING, SETTLED):
            watch(entries, desk, row)


@inner
def settle(queries: Store, notes: Store, desk: Desk, query: int, clock: float) -> int:
    """Replace a waiting query by a note, and return the note's row."""
    release(queries, desk, query)
    note = add_entry(notes, desk, SETTLED, queries.marks[query, KEY], clock)
    copy_row(queries.starts[query], notes.starts[note])
    return note
