"""The join's rules, applied one event at a time.

Each id is in at most one state. Queries wait in one store, with their features. The other store
holds notes: outcomes that came early, items that are settled, and items that were forgotten.

- A query waits, unless its id is already waiting or settled: the first query is what is learned.
  It pairs at once with an early outcome, and is dropped if it is no newer than a forgetting.
- An outcome turns a waiting query into a sample. For a settled id it amends the sample.
- A deadline is missed once an outcome of any item has a later time. The queries' own times never
  make anything overdue, so a stalled outcomes feed marks nothing late.
- Both stores drop their oldest entries by count and by age.
"""

import numpy as np

from stream_knn.batch import ASK, FORGET, OUTCOME, SAMPLE, Array
from stream_knn.engine.desk import (
    DEADLINE,
    DUES,
    EARLY,
    EARLY_COUNT,
    EMITTED,
    FORGOTTEN,
    GONE,
    KEY,
    OVERDUE,
    OWN_TIME,
    OWNER,
    PLAIN,
    SETTLED,
    STATE,
    TAIL,
    WAITING,
    Desk,
    Store,
    add_entry,
    expire,
    release,
    resolve,
    settle,
    watch,
)
from stream_knn.engine.dues import DUE, pop
from stream_knn.engine.events import (
    ANSWER,
    CLOCK,
    ID,
    MODEL,
    MOMENT,
    ROLE,
    TIME,
    Events,
    copy_row,
)
from stream_knn.index.probes import NONE
from stream_knn.index.table import ABSENT, lookup
from stream_knn.kernel import inline, inner, kernel


@inline
def _fill_gaps(target: Array, source: Array) -> None:
    for at in range(len(target)):
        target[at] = source[at] if np.isnan(target[at]) else target[at]


@inner
def _merge(units: Array, known: Array, given: Array) -> None:
    """Update an item's labels from an outcome.

    Every outcome has a time, so one that brings a further target is not taken to correct the time
    at which a deadline was met.
    """
    adds = False
    for target in range(len(units)):
        adds |= units[target] == PLAIN and np.isnan(known[target]) and not np.isnan(given[target])
    for target in range(len(units)):
        stands = adds and units[target] == DEADLINE and known[target] < np.inf
        if not (stands or np.isnan(given[target])):
            known[target] = given[target]


@inner
def _emit(out: Events, sources: Array, tally: Array, events: Events, at: int) -> int:
    """Pass an event on, and return the row that it got."""
    row: int = tally[EMITTED]
    tally[EMITTED] += 1
    sources[row] = at
    copy_row(events.marks[at], out.marks[row])
    copy_row(events.times[at], out.times[row])
    if events.marks[at, ROLE] <= SAMPLE:
        copy_row(events.scalars[at], out.scalars[row])
        copy_row(events.vectors[at], out.vectors[row])
    return row


@inline
def _label(out: Events, row: int, role: int, notes: Store, note: int, units: Array) -> None:
    """Make an emitted event teach a note's labels."""
    out.marks[row, ROLE], out.marks[row, ID] = role, notes.marks[note, KEY]
    out.marks[row, ANSWER] = NONE
    for target in range(len(units)):
        start, label = notes.starts[note, target], notes.labels[note, target]
        out.labels[row, target] = resolve(units[target], start, label)


@inline
def _recall(out: Events, row: int, sources: Array, queries: Store, query: int) -> None:
    """Give an emitted sample the features of its query."""
    sources[row] = -1 - query
    out.marks[row, MODEL] = queries.marks[query, OWNER]
    out.times[row, TIME] = queries.times[query, OWN_TIME]
    copy_row(queries.scalars[query], out.scalars[row])
    copy_row(queries.vectors[query], out.vectors[row])


@inner
def _miss_deadline(
    queries: Store, notes: Store, desk: Desk, events: Events, at: int, out: Events, sources: Array
) -> None:
    """Take the earliest deadline off the heap, and learn it as missed if it is still open."""
    due, key = pop(desk.heap, desk.tally[DUES])
    desk.tally[DUES] -= 1
    place = lookup(desk.table, key)
    waits, note = place & 1 == 0, place >> 1
    if place == ABSENT or not (waits or notes.marks[note, STATE] == SETTLED):
        return
    starts, missed = (queries if waits else notes).starts[place >> 1], 0
    for target in range(len(desk.units)):
        is_open = waits or np.isnan(notes.labels[note, target])
        missed |= (desk.units[target] == DEADLINE and starts[target] == due and is_open) << target
    if not missed:
        return
    row = _emit(out, sources, desk.tally, events, at)
    sources[row], out.times[row, MOMENT] = len(events.marks), np.nan
    if waits:
        note = settle(queries, notes, desk, place >> 1, events.times[at, CLOCK])
        _recall(out, row, sources, queries, place >> 1)
    for target in range(len(desk.units)):
        if missed >> target & 1:
            notes.labels[note, target] = np.inf
            desk.tally[OVERDUE] += 1
    _label(out, row, SAMPLE if waits else OUTCOME, notes, note, desk.units)


@inline
def _hold(queries: Store, desk: Desk, events: Events, starts: Array, at: int) -> int:
    query = add_entry(queries, desk, WAITING, events.marks[at, ID], events.times[at, CLOCK])
    queries.marks[query, OWNER] = events.marks[at, MODEL]
    queries.times[query, OWN_TIME] = events.times[at, TIME]
    copy_row(starts[at], queries.starts[query])
    copy_row(events.scalars[at], queries.scalars[query])
    copy_row(events.vectors[at], queries.vectors[query])
    watch(queries, desk, query)
    return query


@inner
def _confirm(notes: Store, desk: Desk, note: int, starts: Array) -> None:
    """Settle a note now that the item's features are known. Their record's start times prevail."""
    desk.tally[EARLY_COUNT] -= notes.marks[note, STATE] == EARLY
    notes.marks[note, STATE] = SETTLED
    for target in range(len(starts)):
        if not np.isnan(starts[target]):
            notes.starts[note, target] = starts[target]


@inner
def _pair(
    queries: Store,
    notes: Store,
    desk: Desk,
    events: Events,
    starts: Array,
    at: int,
    out: Events,
    sources: Array,
    holders: Array,
) -> None:
    role, key, clock = events.marks[at, ROLE], events.marks[at, ID], events.times[at, CLOCK]
    row = _emit(out, sources, desk.tally, events, at)
    place = lookup(desk.table, key)
    entry = place >> 1
    state = GONE if place == ABSENT else notes.marks[entry, STATE] if place & 1 else WAITING
    if role == ASK:
        return
    if state == FORGOTTEN:
        time = events.times[at, TIME]
        if role == OUTCOME or (role < ASK and time <= notes.times[entry, OWN_TIME]):
            out.labels[row] = np.nan
            return
        release(notes, desk, entry)
        state = GONE
    if role == FORGET:
        if state != GONE:
            release(queries if state == WAITING else notes, desk, entry)
        note = add_entry(notes, desk, FORGOTTEN, key, clock)
        moment = events.times[at, MOMENT]
        notes.times[note, OWN_TIME] = moment if moment == moment else clock
    elif role < ASK and state == GONE:
        holders[at] = _hold(queries, desk, events, starts, at)
    elif role < ASK and state == EARLY:
        _confirm(notes, desk, entry, starts[at])
        watch(notes, desk, entry)
        _label(out, _emit(out, sources, desk.tally, events, at), SAMPLE, notes, entry, desk.units)
    elif role > ASK:
        note = entry
        if state == WAITING:
            note = settle(queries, notes, desk, entry, clock)
        elif state == GONE:
            note = add_entry(notes, desk, EARLY, key, clock)
        if role == SAMPLE:  # it is whole, so nothing of an earlier label stands
            _confirm(notes, desk, note, starts[at])
            notes.labels[note] = np.nan
        elif state == WAITING:
            _recall(out, row, sources, queries, entry)
            role = SAMPLE
        _fill_gaps(notes.starts[note], starts[at])
        _merge(desk.units, notes.labels[note], events.labels[at])
        if notes.marks[note, STATE] == SETTLED:
            watch(notes, desk, note)
        _label(out, row, role, notes, note, desk.units)


@kernel
def pair_all(
    queries: Store,
    notes: Store,
    desk: Desk,
    events: Events,
    starts: Array,
    at: int,
    out: Events,
    sources: Array,
    holders: Array,
) -> tuple[int, bool]:
    """Pair events from `at`, until they end or `out` or the desk is full.

    Returns the next event, and whether the desk needs room. `sources` gets where each emitted
    event's id is: an event's row, -1 less a query's row, or `len(events.marks)` for nowhere.
    `holders` gets the row in which each query began to wait, and NONE for any other event.
    """
    desk.tally[EMITTED] = 0
    while at < len(events.marks) and desk.tally[EMITTED] + 2 <= len(sources):
        if (
            queries.ends[TAIL] == len(queries.marks)
            or notes.ends[TAIL] == len(notes.marks)
            or desk.tally[DUES] + len(desk.units) > len(desk.heap)
        ):
            return at, True
        role, clock = events.marks[at, ROLE], events.times[at, CLOCK]
        if role != ASK:
            expire(queries, desk, clock)
            expire(notes, desk, clock)
        if role in (SAMPLE, OUTCOME):
            if events.times[at, MOMENT] > desk.newest_outcome[0]:
                desk.newest_outcome[0] = events.times[at, MOMENT]
            if desk.tally[DUES] and desk.heap[0, DUE] < desk.newest_outcome[0]:
                _miss_deadline(queries, notes, desk, events, at, out, sources)
                continue
        holders[at] = NONE
        _pair(queries, notes, desk, events, starts, at, out, sources, holders)
        expire(queries if role < ASK else notes, desk, clock)
        at += 1
    return at, False
