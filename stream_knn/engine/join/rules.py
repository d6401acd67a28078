"""The join's rules, applied one event at a time.

Each id is in at most one state. Queries wait in one buffer, with their features. The other buffer
holds notes: outcomes that came early, and items that are joined.

- A query waits, unless its id is already waiting or joined: the first query is what is learned.
  It pairs at once with an early outcome.
- An outcome turns a waiting query into a sample. For a joined id it amends the sample.
- The watermark is how far the outcomes have come. Only a label that closes an open item moves it,
  so a stalled outcomes feed marks nothing late, whatever else arrives.
- A deadline is missed once the watermark has passed it by the allowed `lateness`, unless the item's
  outcome is on its way.
- A query with no deadline expires once the watermark is `max_age` past it. Where `max_age` was set
  and no target is a deadline, the queries' own clock will do too.
- A note expires once both the labels and the queries are `max_age` past it.
- Both buffers drop their oldest entries when they are full.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, OUTCOME, SAMPLE
from stream_knn.engine.clock import Clock, advance
from stream_knn.engine.derived_labels import DEADLINE, PLAIN, resolve_label
from stream_knn.engine.erasures import ErasureLog, record_erasure, screen
from stream_knn.engine.events import EventHeader, Events
from stream_knn.engine.join.lateness import count_on_time, count_overdue, lapse
from stream_knn.engine.join.state import (
    EARLY,
    GONE,
    JOINED,
    WAITING,
    JoinBuffer,
    JoinState,
    JoinStatus,
    add_entry,
    expire,
    find_entry,
    mark_joined,
    open_deadlines,
    release,
    schedule,
)
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import helper, inline, kernel, spliced
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, put
from stream_knn.jit.heap import pop
from stream_knn.structs import Struct, Structs

# Until this many labels have closed an item, their quartile is only the earliest of them.
_FIRST_CLOSINGS: Final = 4


class JoinInput(NamedTuple):
    """A batch's events, and what it brings beside them; see `Batch` and `Transit`."""

    events: Events
    starts: Array
    watermark_limit: float
    awaited: HashMap
    """From the id of each awaited label to its place in `awaited_times`."""
    awaited_times: Array


class JoinCursor(Struct):
    """How far the join has come through a batch."""

    next_event: int
    passed: float = -np.inf
    """What fell due before this time is dealt with ahead of the next event."""
    emitted: int
    """The events that the last call passed on."""


class JoinOutput(NamedTuple):
    cursor: Structs[JoinCursor]
    events: Events
    id_rows: Array
    """For each event passed on, the incoming event that has its id, or NONE."""
    query_rows: Array
    """For each event passed on, the waiting query that has its id, or NONE."""
    held_rows: Array
    """For each incoming event, the row in which it began to wait, or NONE."""


@kernel
def index_awaited(awaited: HashMap, ids: Array, times: Array) -> None:
    """Fill `JoinInput.awaited`, with the earliest label of each id."""
    for at in range(len(ids)):
        other = lookup(awaited, ids[at] | 1)
        if other == ABSENT or times[at] < times[other]:
            put(awaited, ids[at] | 1, at)


@spliced
def _fill_gaps(target: Array, source: Array) -> None:
    for at in range(len(target)):
        target[at] = source[at] if math.isnan(target[at]) else target[at]


@spliced
def _merge(units: Array, known: Array, given: Array) -> None:
    """Update an item's labels from an outcome.

    Every outcome has a time, so one that brings a further target is not taken to correct the time
    at which a deadline was met.
    """
    adds = False
    for target in range(len(units)):
        adds |= (
            units[target] == PLAIN and math.isnan(known[target]) and not math.isnan(given[target])
        )
    for target in range(len(units)):
        stands = adds and units[target] == DEADLINE and known[target] < np.inf
        if not (stands or math.isnan(given[target])):
            known[target] = given[target]


@helper
def _emit(output: JoinOutput, events: Events, at: int) -> int:
    """Pass an event on, and return the row that it got."""
    out, row = output.events, output.cursor[0].emitted
    output.cursor[0].emitted += 1
    out.headers[row], output.id_rows[row], output.query_rows[row] = events.headers[at], at, NONE
    if events.headers[at].role <= SAMPLE:
        copy_row(events.scalars[at], out.scalars[row])
        copy_row(events.vectors[at], out.vectors[row])
    return row


@helper
def _give_labels(out: Events, row: int, notes: JoinBuffer, note: int, units: Array) -> None:
    """Make an emitted event teach a note's labels."""
    out.headers[row].id_hash, out.headers[row].answer = notes.entries[note].id_hash, NONE
    for target in range(len(units)):
        start, label = notes.starts[note, target], notes.labels[note, target]
        out.labels[row, target] = resolve_label(units[target], start, label)


@helper
def _give_features(output: JoinOutput, row: int, queries: JoinBuffer, query: int) -> None:
    """Make an emitted event a sample with the features of its query."""
    out, output.query_rows[row] = output.events, query
    sample, entry = out.headers[row], queries.entries[query]
    sample.role, sample.model, sample.time = SAMPLE, entry.model, entry.time
    copy_row(queries.scalars[query], out.scalars[row])
    copy_row(queries.vectors[query], out.vectors[row])


@inline
def _arrival(event: EventHeader) -> float:
    """The time from which an entry for this event ages."""
    return max(event.known_at, event.label_clock)


@spliced
def _end_wait(join: JoinState, queries: JoinBuffer, row: int, due: float, now: float) -> None:
    """Expire a query that has no deadline, unless slow outcomes have stretched its wait."""
    query = queries.entries[row]
    stretched = query.time + join.stretch * join.status[0].waits.reading
    # Age counts from the first time seen.
    since = now if due == -np.inf else stretched - join.max_age
    if since > query.since:
        query.since = since
        schedule(join, queries, row)
    else:
        join.status[0].expired += 1
        release(join, queries.ends[0], query)


@spliced
def _pass_due(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, given: JoinInput, output: JoinOutput
) -> None:
    """Take the earliest time off the heap, which the last event has carried the watermark past."""
    status, at = join.status[0], output.cursor[0].next_event - 1
    due, id_hash = pop(join.heap, status.heap_size)
    status.heap_size -= 1
    state, entry = find_entry(join.places, notes.entries, id_hash)
    awaited = lookup(given.awaited, id_hash)
    if state in (GONE, EARLY) or (awaited != ABSENT and given.awaited_times[awaited] <= due):
        return
    waits, now = state == WAITING, _arrival(given.events.headers[at])
    buffer = queries if waits else notes
    missed = deadlines = open_deadlines(join, buffer, entry)
    for target in range(len(join.units)):
        missed &= ~((buffer.starts[entry, target] != due) << target)
    if not missed:
        if waits and not deadlines and due == queries.entries[entry].since + join.max_age:
            _end_wait(join, queries, entry, due, now)
        return
    row, note = _emit(output, given.events, at), entry
    late, output.id_rows[row] = output.events.headers[row], NONE
    late.role, late.happened_at, late.row = OUTCOME, np.nan, NONE
    if waits:
        note = mark_joined(join, queries, notes, entry, now)
        _give_features(output, row, queries, entry)
    for target in range(len(join.units)):
        if missed >> target & 1:
            notes.labels[note, target] = np.inf
            status.overdue += 1
            count_overdue(status.lateness)
    if waits:
        schedule(join, notes, note)
    _give_labels(output.events, row, notes, note, join.units)


@helper
def _confirm(status: JoinStatus, notes: JoinBuffer, row: int, starts: Array, time: float) -> None:
    """Join a note now that the item's features are known. Their record's start times prevail."""
    note = notes.entries[row]
    status.early -= note.state == EARLY
    note.state, note.time = JOINED, time
    for target in range(len(starts)):
        if not math.isnan(starts[target]):
            notes.starts[row, target] = starts[target]


@spliced
def _is_undelivered(units: Array, labels: Array) -> bool:
    """Whether a joined item was learned as late, and its outcome is yet to come."""
    found = False
    for target in range(len(units)):
        found |= units[target] == DEADLINE and labels[target] == np.inf
    return found


@spliced
def _take_query(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, given: JoinInput, output: JoinOutput
) -> None:
    at, events = output.cursor[0].next_event, given.events
    query = events.headers[at]
    state, note = find_entry(join.places, notes.entries, query.id_hash)
    if state == GONE:
        output.held_rows[at] = row = add_entry(
            join, queries, WAITING, query.id_hash, _arrival(query)
        )
        queries.entries[row].model, queries.entries[row].time = query.model, query.time
        copy_row(given.starts[at], queries.starts[row])
        copy_row(events.scalars[at], queries.scalars[row])
        copy_row(events.vectors[at], queries.vectors[row])
        schedule(join, queries, row)
    elif state == EARLY:
        _confirm(join.status[0], notes, note, given.starts[at], query.time)
        row = _emit(output, events, at)
        # The sample takes its time from its label, never from its query.
        sample, known = output.events.headers[row], notes.entries[note].since
        sample.role, sample.row, sample.known_at = SAMPLE, NONE, known
        sample.happened_at = known if known > -np.inf else np.nan
        schedule(join, notes, note)
        _give_labels(output.events, row, notes, note, join.units)


@spliced
def _take_label(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, given: JoinInput, output: JoinOutput
) -> bool:
    """Apply a sample or an outcome, just emitted. Returns whether it closed an open item."""
    status, at, row = join.status[0], output.cursor[0].next_event, output.cursor[0].emitted - 1
    event = given.events.headers[at]
    state, entry = find_entry(join.places, notes.entries, event.id_hash)
    was_overdue = state == JOINED and _is_undelivered(join.units, notes.labels[entry])
    note = entry
    if state == WAITING:
        wait = event.known_at - queries.entries[entry].time
        if wait >= 0:
            advance(status.waits, wait)
        note = mark_joined(join, queries, notes, entry, _arrival(event))
    elif state == GONE:
        note = add_entry(join, notes, EARLY, event.id_hash, _arrival(event))
    starts, labels = notes.starts[note], notes.labels[note]
    if event.role == SAMPLE:  # it is whole, so nothing of an earlier label stands
        _confirm(status, notes, note, given.starts[at], event.time)
        fill(labels, np.nan)
    elif state == WAITING:
        _give_features(output, row, queries, entry)
    _fill_gaps(starts, given.starts[at])
    _merge(join.units, labels, given.events.labels[at])
    closes = state == WAITING or was_overdue
    if closes:
        lapse(status.lateness, event.query_clock)
        for target in range(len(join.units)):
            if join.units[target] == DEADLINE and labels[target] <= starts[target]:
                count_on_time(status.lateness, starts[target], event.query_clock, was_overdue)
    if notes.entries[note].state == JOINED:
        schedule(join, notes, note)
    _give_labels(output.events, row, notes, note, join.units)
    return closes


@spliced
def _take_forget(
    join: JoinState,
    queries: JoinBuffer,
    notes: JoinBuffer,
    erasures: ErasureLog,
    event: EventHeader,
) -> None:
    state, row = find_entry(join.places, notes.entries, event.id_hash)
    buffer, item_time = queries if state == WAITING else notes, -np.inf
    if state != GONE:
        item_time = np.fmax(item_time, buffer.entries[row].time)
        release(join, buffer.ends[0], buffer.entries[row])
    record_erasure(erasures, event, item_time)


@spliced
def _move_watermark(watermark: Clock, units: Array, event: EventHeader) -> float:
    """Take in a label that closed an item, and return the time that is now sure to have passed."""
    time = event.happened_at
    if math.isnan(time):  # a borrowed time serves to end waits, but never judges a deadline
        time = event.known_at
        for unit in units:
            time = -np.inf if unit == DEADLINE else time
    if time == -np.inf:
        return time
    reading = advance(watermark, time)
    if watermark.seen < _FIRST_CLOSINGS:  # any other event may bear this one out
        reading = max(reading, event.previous_at)
    # The first of a backfill is far behind the clock, and so are the items that wait for the rest.
    return min(reading, time)


@kernel
def join_events(
    join: JoinState,
    queries: JoinBuffer,
    notes: JoinBuffer,
    erasures: ErasureLog,
    given: JoinInput,
    output: JoinOutput,
) -> bool:
    """Go on from the cursor until the events end, or the output or the join is full.

    Returns whether the join needs room. Every event is passed on, changed or not.
    """
    status, cursor, events = join.status[0], output.cursor[0], given.events
    cursor.emitted = 0
    while cursor.emitted + 2 <= len(output.id_rows):
        at, is_due = cursor.next_event, status.heap_size and join.heap[0].due < cursor.passed
        if not is_due and at == len(events.headers):
            cursor.passed = -np.inf
            break
        if (
            queries.ends[0].tail == len(queries.entries)
            or notes.ends[0].tail == len(notes.entries)
            or status.heap_size + len(join.units) > len(join.heap)
        ):
            return True
        if is_due:
            _pass_due(join, queries, notes, given, output)
            expire(join, notes, -np.inf)
            continue
        event, output.held_rows[at], cursor.passed = events.headers[at], NONE, -np.inf
        screen(erasures, event, events.scalars[at], events.vectors[at])
        if event.role != ASK:
            expire(join, notes, min(event.label_clock, event.query_clock))
            if join.ages_by_queries:
                expire(join, queries, event.query_clock)
        _emit(output, events, at)
        if event.role < ASK:
            _take_query(join, queries, notes, given, output)
        elif event.role == FORGET:
            _take_forget(join, queries, notes, erasures, event)
        elif event.role != ASK and _take_label(join, queries, notes, given, output):
            passed = _move_watermark(status.watermark, join.units, event) - status.lateness.allowed
            cursor.passed = min(passed, given.watermark_limit)
        expire(join, queries if event.role < ASK else notes, -np.inf)
        cursor.next_event += 1
    return False
