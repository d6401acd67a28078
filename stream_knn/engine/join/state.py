"""Where the join keeps its entries: two stores, a table of ids and a heap of deadlines."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.events import copy_row
from stream_knn.engine.labels import DEADLINE
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import remove, store
from stream_knn.jit.heap import push

# Columns of `Store.marks`.
STATE: Final = 0
KEY: Final = 1
OWNER: Final = 2  # the model

GONE: Final = 0
WAITING: Final = 1
EARLY: Final = 2
SETTLED: Final = 3

# Columns of `Store.times`.
SINCE: Final = 0  # the time from which the entry ages; minus infinity before there is any
OWN_TIME: Final = 1  # the `time` of the item's query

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
    watermark: Array
    """A `clock` of the outcomes that closed an item."""
    waits: Array
    """A `clock` of how long their queries had waited, which reads the lower quartile of that."""
    lateness: Array
    size: int
    max_age: float
    stretch: float
    """No query expires before this many times that wait."""
    ages_by_queries: bool
    """Whether a query expires by the queries' clock too, and so while no outcome comes at all."""


@helper
def release(entries: Store, desk: Desk, row: int) -> None:
    desk.tally[EARLY_COUNT] -= entries.marks[row, STATE] == EARLY
    entries.marks[row, STATE] = GONE
    entries.ends[HELD] -= 1
    remove(desk.table, entries.marks[row, KEY])


@helper
def expire(entries: Store, desk: Desk, clock: float) -> None:
    """Drop the oldest entries while there are too many, or they are too old at `clock`."""
    ends = entries.ends
    while ends[HEAD] < ends[TAIL]:
        state, times = entries.marks[ends[HEAD], STATE], entries.times[ends[HEAD]]
        if state != GONE:
            if times[SINCE] == -np.inf < clock:  # age counts from the first time seen
                for row in range(ends[HEAD], ends[TAIL]):
                    entries.times[row, SINCE] = max(entries.times[row, SINCE], clock)
            if ends[HELD] <= desk.size and not times[SINCE] < clock - desk.max_age:
                return
            desk.tally[EXPIRED] += state == WAITING
            desk.tally[UNMATCHED] += state == EARLY
            release(entries, desk, ends[HEAD])
        ends[HEAD] += 1


@helper
def add_entry(entries: Store, desk: Desk, state: int, key: int, since: float) -> int:
    """Begin a blank entry, and return its row."""
    row: int = entries.ends[TAIL]
    entries.ends[TAIL] += 1
    entries.ends[HELD] += 1
    desk.tally[EARLY_COUNT] += state == EARLY
    entries.marks[row, STATE], entries.marks[row, KEY], entries.marks[row, OWNER] = state, key, 0
    entries.times[row, SINCE], entries.times[row, OWN_TIME] = since, np.nan
    entries.starts[row], entries.labels[row] = np.nan, np.nan
    store(desk.table, key, 2 * row + (state != WAITING))
    return row


@inline
def is_open(entries: Store, desk: Desk, row: int, target: int) -> bool:
    """Whether a target has a deadline that an entry can still miss.

    A query that came long after both its times cannot: its outcome may have come and expired.
    """
    due = entries.starts[row, target]
    if desk.units[target] != DEADLINE or np.isnan(due):
        return False
    if entries.marks[row, STATE] != WAITING:
        return bool(np.isnan(entries.labels[row, target]))
    since, time = entries.times[row, SINCE], entries.times[row, OWN_TIME]
    return not (due < since and time < since - desk.max_age)


@inline
def expiry_of(queries: Store, desk: Desk, row: int) -> float:
    """When a query's wait ends. With an open deadline it has no end but that, and this is NaN."""
    for target in range(len(desk.units)):
        if is_open(queries, desk, row, target):
            return np.nan
    expiry: float = queries.times[row, SINCE] + desk.max_age
    return expiry


@helper
def watch(entries: Store, desk: Desk, row: int) -> None:
    """Put an entry's open deadlines on the heap, or else the end of a query's wait."""
    key, waits = entries.marks[row, KEY], entries.marks[row, STATE] == WAITING
    for target in range(len(desk.units)):
        if is_open(entries, desk, row, target):
            push(desk.heap, desk.tally[DUES], entries.starts[row, target], key)
            desk.tally[DUES] += 1
            if not waits:  # the note must outlast its deadline
                since = max(entries.times[row, SINCE], entries.starts[row, target])
                entries.times[row, SINCE] = since
    expiry = expiry_of(entries, desk, row) if waits else np.nan
    if not np.isnan(expiry):
        push(desk.heap, desk.tally[DUES], expiry, key)
        desk.tally[DUES] += 1


@kernel
def enter_store(entries: Store, desk: Desk) -> None:
    """Enter a store that has no gaps in a fresh table and heap."""
    for row in range(entries.ends[TAIL]):
        state = entries.marks[row, STATE]
        store(desk.table, entries.marks[row, KEY], 2 * row + (state != WAITING))
        if state in (WAITING, SETTLED):
            watch(entries, desk, row)


@helper
def settle(queries: Store, notes: Store, desk: Desk, query: int, since: float) -> int:
    """Replace a waiting query by a note, and return the note's row."""
    release(queries, desk, query)
    note = add_entry(notes, desk, SETTLED, queries.marks[query, KEY], since)
    notes.times[note, OWN_TIME] = queries.times[query, OWN_TIME]
    copy_row(queries.starts[query], notes.starts[note])
    return note
