"""The join's rules, applied one event at a time.

Each id is in at most one state. Queries wait in one store, with their features. The other store
holds notes: outcomes that came early, and items that are settled.

- A query waits, unless its id is already waiting or settled: the first query is what is learned.
  It pairs at once with an early outcome.
- An outcome turns a waiting query into a sample. For a settled id it amends the sample.
- The watermark is how far the outcomes have come. Only a label that closes an open item moves it,
  so a stalled outcomes feed marks nothing late, whatever else arrives.
- A deadline is missed once the watermark has passed it by the allowed `lateness`, unless the item's
  outcome is on its way.
- A query with no deadline expires once the watermark is `max_age` past it. Where `max_age` was set
  and no target is a deadline, the queries' own clock will do too.
- A note expires once both the labels and the queries are `max_age` past it.
- Both stores drop their oldest entries when they are full.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, OUTCOME, SAMPLE
from stream_knn.engine.clock import READING, SEEN, advance
from stream_knn.engine.erasures import Log, erase, screen
from stream_knn.engine.events import (
    ANSWER,
    ID,
    KNOWN,
    LABEL_CLOCK,
    MODEL,
    MOMENT,
    PREVIOUS,
    QUERY_CLOCK,
    ROLE,
    ROW,
    TIME,
    Events,
    copy_row,
)
from stream_knn.engine.join.lateness import ALLOWED, count_on_time, count_overdue, lapse
from stream_knn.engine.join.state import (
    DUES,
    EARLY,
    EARLY_COUNT,
    EMITTED,
    EXPIRED,
    GONE,
    KEY,
    OVERDUE,
    OWN_TIME,
    OWNER,
    SETTLED,
    SINCE,
    STATE,
    TAIL,
    WAITING,
    Desk,
    Store,
    add_entry,
    expire,
    expiry_of,
    is_open,
    release,
    settle,
    watch,
)
from stream_knn.engine.labels import DEADLINE, PLAIN, resolve_label
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, lookup, store
from stream_knn.jit.heap import DUE, pop

# Until this many labels have closed an item, their quartile is only the earliest of them.
_FIRST_CLOSINGS: Final = 4


class Incoming(NamedTuple):
    """What a batch brings beside its events; see `Batch` and `Transit`."""

    starts: Array
    watermark: float
    awaited: Array
    """A table from the key of each awaited label to its place in `awaited_times`."""
    awaited_times: Array


class Outgoing(NamedTuple):
    events: Events
    sources: Array
    """Where each one's id is: an event's row, -1 less a query's row, or past the events if none."""
    holders: Array
    """For each incoming event, the row in which it began to wait, or NONE."""


@kernel
def index_awaited(table: Array, ids: Array, times: Array) -> None:
    """Fill `Incoming.awaited`, with the earliest label of each id."""
    for at in range(len(ids)):
        other = lookup(table, ids[at] | 1)
        if other == ABSENT or times[at] < times[other]:
            store(table, ids[at] | 1, at)


@inline
def _fill_gaps(target: Array, source: Array) -> None:
    for at in range(len(target)):
        target[at] = source[at] if np.isnan(target[at]) else target[at]


@helper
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


@helper
def _emit(outgoing: Outgoing, tally: Array, events: Events, at: int) -> int:
    """Pass an event on, and return the row that it got."""
    row: int = tally[EMITTED]
    tally[EMITTED] += 1
    out, outgoing.sources[row] = outgoing.events, at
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
        out.labels[row, target] = resolve_label(units[target], start, label)


@inline
def _recall(outgoing: Outgoing, row: int, queries: Store, query: int) -> None:
    """Give an emitted sample the features of its query."""
    out, outgoing.sources[row] = outgoing.events, -1 - query
    out.marks[row, MODEL] = queries.marks[query, OWNER]
    out.times[row, TIME] = queries.times[query, OWN_TIME]
    copy_row(queries.scalars[query], out.scalars[row])
    copy_row(queries.vectors[query], out.vectors[row])


@inline
def _arrival(events: Events, at: int) -> float:
    """The time from which an entry for this event ages."""
    since: float = max(events.times[at, KNOWN], events.times[at, LABEL_CLOCK])
    return since


@helper
def _end_wait(queries: Store, desk: Desk, query: int, due: float, now: float) -> None:
    if due != expiry_of(queries, desk, query):
        return
    stretched = queries.times[query, OWN_TIME] + desk.stretch * desk.waits[READING]
    # Age counts from the first time seen.
    since = now if due == -np.inf else stretched - desk.max_age
    if since > queries.times[query, SINCE]:
        queries.times[query, SINCE] = since
        watch(queries, desk, query)
    else:
        desk.tally[EXPIRED] += 1
        release(queries, desk, query)


@helper
def _pass_due(
    queries: Store,
    notes: Store,
    desk: Desk,
    events: Events,
    at: int,
    incoming: Incoming,
    outgoing: Outgoing,
) -> None:
    """Take the earliest time off the heap, which event `at` has carried the watermark past."""
    due, key = pop(desk.heap, desk.tally[DUES])
    desk.tally[DUES] -= 1
    place = lookup(desk.table, key)
    waits, entry = place & 1 == 0, place >> 1
    if place == ABSENT or not (waits or notes.marks[entry, STATE] == SETTLED):
        return
    awaited = lookup(incoming.awaited, key)
    if awaited != ABSENT and incoming.awaited_times[awaited] <= due:
        return
    entries, missed = queries if waits else notes, 0
    for target in range(len(desk.units)):
        is_missed = entries.starts[entry, target] == due and is_open(entries, desk, entry, target)
        missed |= is_missed << target
    if not missed:
        if waits:
            _end_wait(queries, desk, entry, due, _arrival(events, at))
        return
    out, row, note = outgoing.events, _emit(outgoing, desk.tally, events, at), entry
    outgoing.sources[row], out.times[row, MOMENT] = len(events.marks), np.nan
    out.marks[row, ROW] = NONE
    if waits:
        note = settle(queries, notes, desk, entry, _arrival(events, at))
        _recall(outgoing, row, queries, entry)
    for target in range(len(desk.units)):
        if missed >> target & 1:
            notes.labels[note, target] = np.inf
            desk.tally[OVERDUE] += 1
            count_overdue(desk.lateness)
    if waits:
        watch(notes, desk, note)
    _label(out, row, SAMPLE if waits else OUTCOME, notes, note, desk.units)


@inline
def _hold(queries: Store, desk: Desk, events: Events, starts: Array, at: int) -> int:
    query = add_entry(queries, desk, WAITING, events.marks[at, ID], _arrival(events, at))
    queries.marks[query, OWNER] = events.marks[at, MODEL]
    queries.times[query, OWN_TIME] = events.times[at, TIME]
    copy_row(starts[at], queries.starts[query])
    copy_row(events.scalars[at], queries.scalars[query])
    copy_row(events.vectors[at], queries.vectors[query])
    watch(queries, desk, query)
    return query


@helper
def _confirm(notes: Store, desk: Desk, note: int, starts: Array, time: float) -> None:
    """Settle a note now that the item's features are known. Their record's start times prevail."""
    desk.tally[EARLY_COUNT] -= notes.marks[note, STATE] == EARLY
    notes.marks[note, STATE], notes.times[note, OWN_TIME] = SETTLED, time
    for target in range(len(starts)):
        if not np.isnan(starts[target]):
            notes.starts[note, target] = starts[target]


@inline
def _is_undelivered(notes: Store, desk: Desk, note: int) -> bool:
    """Whether a settled item was learned as late, and its outcome is yet to come."""
    found = False
    for target in range(len(desk.units)):
        found |= desk.units[target] == DEADLINE and notes.labels[note, target] == np.inf
    return found


@helper
def _weigh_lateness(notes: Store, desk: Desk, note: int, now: float, was_overdue: bool) -> None:
    lapse(desk.lateness, now)
    for target in range(len(desk.units)):
        due = notes.starts[note, target]
        if desk.units[target] == DEADLINE and notes.labels[note, target] <= due:
            count_on_time(desk.lateness, due, now, was_overdue)


@helper
def _pair(
    queries: Store,
    notes: Store,
    desk: Desk,
    erasures: Log,
    events: Events,
    at: int,
    starts: Array,
    outgoing: Outgoing,
) -> bool:
    """Apply one event. Returns whether it closed an open item."""
    role, key, out = events.marks[at, ROLE], events.marks[at, ID], outgoing.events
    row = _emit(outgoing, desk.tally, events, at)
    if role == ASK:
        return False
    place = lookup(desk.table, key)
    entry = place >> 1
    state = GONE if place == ABSENT else notes.marks[entry, STATE] if place & 1 else WAITING
    if role == FORGET:
        entries, item_time = queries if state == WAITING else notes, -np.inf
        if state != GONE:
            item_time = np.fmax(item_time, entries.times[entry, OWN_TIME])
            release(entries, desk, entry)
        erase(erasures, events, at, item_time)
        return False
    if role < ASK:
        if state == GONE:
            outgoing.holders[at] = _hold(queries, desk, events, starts, at)
        elif state == EARLY:
            _confirm(notes, desk, entry, starts[at], events.times[at, TIME])
            row = _emit(outgoing, desk.tally, events, at)
            # The sample takes its time from its label, never from its query.
            out.times[row, KNOWN] = known = notes.times[entry, SINCE]
            out.times[row, MOMENT], out.marks[row, ROW] = known if known > -np.inf else np.nan, NONE
            watch(notes, desk, entry)
            _label(out, row, SAMPLE, notes, entry, desk.units)
        return False
    closes = state == WAITING or (state == SETTLED and _is_undelivered(notes, desk, entry))
    note = entry
    if state == WAITING:
        wait = events.times[at, KNOWN] - queries.times[entry, OWN_TIME]
        if wait >= 0:
            advance(desk.waits, wait)
        note = settle(queries, notes, desk, entry, _arrival(events, at))
    elif state == GONE:
        note = add_entry(notes, desk, EARLY, key, _arrival(events, at))
    if role == SAMPLE:  # it is whole, so nothing of an earlier label stands
        _confirm(notes, desk, note, starts[at], events.times[at, TIME])
        notes.labels[note] = np.nan
    elif state == WAITING:
        _recall(outgoing, row, queries, entry)
        role = SAMPLE
    _fill_gaps(notes.starts[note], starts[at])
    _merge(desk.units, notes.labels[note], events.labels[at])
    if closes:
        _weigh_lateness(notes, desk, note, events.times[at, QUERY_CLOCK], state == SETTLED)
    if notes.marks[note, STATE] == SETTLED:
        watch(notes, desk, note)
    _label(out, row, role, notes, note, desk.units)
    return closes


@inline
def _move_watermark(desk: Desk, events: Events, at: int) -> float:
    """Take in a label that closed an item, and return the time that is now sure to have passed."""
    time: float = events.times[at, MOMENT]
    if np.isnan(time):  # a borrowed time serves to end waits, but never judges a deadline
        time = events.times[at, KNOWN]
        for unit in desk.units:
            time = -np.inf if unit == DEADLINE else time
    if time == -np.inf:
        return time
    reading = advance(desk.watermark, time)
    if desk.watermark[SEEN] < _FIRST_CLOSINGS:  # any other event may bear this one out
        reading = max(reading, events.times[at, PREVIOUS])
    # The first of a backfill is far behind the clock, and so are the items that wait for the rest.
    return min(reading, time)


@kernel
def pair_all(
    queries: Store,
    notes: Store,
    desk: Desk,
    erasures: Log,
    events: Events,
    incoming: Incoming,
    outgoing: Outgoing,
    at: int,
    passed: float,
) -> tuple[int, float, bool]:
    """Pair events from `at`, until they end or `outgoing` or the desk is full.

    What fell due before `passed` is dealt with first. Returns the next event, what `passed` has
    become (minus infinity once nothing is left of it), and whether the desk needs room.
    """
    desk.tally[EMITTED] = 0
    while desk.tally[EMITTED] + 2 <= len(outgoing.sources):
        is_due = desk.tally[DUES] and desk.heap[0, DUE] < passed
        if not is_due and at == len(events.marks):
            return at, -np.inf, False
        if (
            queries.ends[TAIL] == len(queries.marks)
            or notes.ends[TAIL] == len(notes.marks)
            or desk.tally[DUES] + len(desk.units) > len(desk.heap)
        ):
            return at, passed, True
        if is_due:
            _pass_due(queries, notes, desk, events, at - 1, incoming, outgoing)
            expire(notes, desk, -np.inf)
            continue
        screen(erasures, events, at)
        role, times = events.marks[at, ROLE], events.times[at]
        if role != ASK:
            expire(notes, desk, min(times[LABEL_CLOCK], times[QUERY_CLOCK]))
            if desk.ages_by_queries:
                expire(queries, desk, times[QUERY_CLOCK])
        outgoing.holders[at], passed = NONE, -np.inf
        if _pair(queries, notes, desk, erasures, events, at, incoming.starts, outgoing):
            passed = _move_watermark(desk, events, at) - desk.lateness[ALLOWED]
            passed = min(passed, incoming.watermark)
        expire(queries if role < ASK else notes, desk, -np.inf)
        at += 1
    return at, passed, False
