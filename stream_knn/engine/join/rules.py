"""The join's rules, applied one event at a time.

Each id is in at most one state. Open items wait in one buffer, with their features. A second holds
notes: outcomes that came early, and items that have closed. A third holds early updates.
`open_items.py` has the rules for updates, asks and cancels, and `timers.py` those for passing time.

- A query waits, unless its id is already open or closed: the first query is what is learned.
  It pairs at once with an early outcome.
- An outcome turns a waiting query into a sample. For a joined id it amends the sample.
- The watermark is how far the outcomes have come. Only a label that closes an open item moves it,
  so a stalled outcomes feed marks nothing late, whatever else arrives.
- A deadline is missed once the watermark has passed it by the allowed `lateness`, unless the item's
  outcome is on its way. The item is then learned as late, and stays open.
- An item with no deadline ahead expires once the watermark is `max_age` past it. Where `max_age`
  was set and no target is a deadline, the queries' own clock will do too.
- A note expires once both the labels and the queries are `max_age` past it.
- Each buffer drops its oldest entries when it is full.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, SAMPLE, UPDATE
from stream_knn.engine.clock import Clock, advance
from stream_knn.engine.derived_labels import DEADLINE, PLAIN, resolve_label
from stream_knn.engine.erasures import ErasureLog, record_erasure, screen
from stream_knn.engine.events import EventHeader, has_features
from stream_knn.engine.item_events import ENDS, IS_FORGOTTEN
from stream_knn.engine.join.flow import (
    JoinCursor,
    JoinInput,
    JoinOutput,
    arrival,
    emit,
    give_features,
    give_item,
)
from stream_knn.engine.join.lateness import count_on_time, lapse
from stream_knn.engine.join.open_items import (
    apply_change,
    change_at,
    early_change,
    first_promise,
    hold_early,
    look,
    open_item,
)
from stream_knn.engine.join.state import (
    EARLY,
    GONE,
    JOINED,
    NEXT_EARLY,
    WAITING,
    JoinBuffer,
    JoinState,
    JoinStatus,
    add_entry,
    close_item,
    drop_early_updates,
    expire,
    find_early_update,
    find_entry,
    next_to_expire,
    release,
)
from stream_knn.engine.join.timers import drop_item, pass_time, schedule, wake_next
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import Plain, helper, kernel, spliced
from stream_knn.jit.hashmap import MAX_LOAD
from stream_knn.prediction import BY_UPDATE

# Until this many labels have closed an item, their quartile is only the earliest of them.
_FIRST_CLOSINGS: Final = 4
_MOST_EMITTED: Final = 3  # by one step of `join_events`

# Why `join_events` returned.
FINISHED: Final = 0
OUTPUT_FULL: Final = 1
BUFFER_FULL: Final = 2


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
def _give_labels(
    join: JoinState, output: JoinOutput, row: int, notes: JoinBuffer, note: int
) -> None:
    """Make an emitted event teach a note's labels, and say when the item ended."""
    item, ended = output.items[row], np.nan
    copy_row(notes.starts[note], output.starts[row])
    for target in range(len(join.units)):
        start, label = notes.starts[note, target], notes.labels[note, target]
        output.events.labels[row, target] = resolve_label(join.units[target], start, label)
        if join.rules[0].timed >> target & 1 and label < np.inf and math.isnan(ended):
            ended = label
    item.action, item.time, item.began = ENDS, ended, notes.entries[note].time
    output.events.headers[row].trigger = BY_UPDATE
    if item.item_row == NONE:
        item.promise = first_promise(join.rules[0], notes.starts[note], item.began)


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
    """Whether an item was learned as late, and its outcome is yet to come."""
    found = False
    for target in range(len(units)):
        found |= units[target] == DEADLINE and labels[target] == np.inf
    return found


@spliced
def _pair_early(
    join: JoinState, notes: JoinBuffer, given: JoinInput, output: JoinOutput, note: int
) -> None:
    """Make a sample of a query whose outcome came first."""
    at, events = output.cursor[0].at, given.events
    _confirm(join.status[0], notes, note, given.starts[at], events.headers[at].time)
    row = emit(join, output, events.headers[at])
    give_features(output, row, events.scalars[at], events.vectors[at])
    # The sample takes its time from its label, never from its query.
    sample, known = output.events.headers[row], notes.entries[note].since
    sample.role, sample.row, sample.known_at = SAMPLE, NONE, known
    sample.happened_at = known if known > -np.inf else np.nan
    schedule(join, notes, note)
    _give_labels(join, output, row, notes, note)
    output.items[row].has_new_features = True


@spliced
def _take_label(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, given: JoinInput, output: JoinOutput
) -> bool:
    """Apply a sample or an outcome. Returns whether it closed an open item."""
    status, at, events = join.status[0], output.cursor[0].at, given.events
    event = events.headers[at]
    state, entry = find_entry(join.places, notes.entries, event.id_hash)
    note, row = entry, emit(join, output, event)
    out = output.events.headers[row]
    out.role = event.role
    if state == WAITING:
        item, began = queries.items[entry, 0], queries.entries[entry].time
        if event.known_at >= began and not item.missed:
            advance(status.waits, event.known_at - began)
        pass_time(join, queries, entry, event.happened_at)
        item.revision += 1
        give_item(output, row, queries, entry)
        out.role, out.time = event.role if item.missed else SAMPLE, began
        note = close_item(join, queries, notes, entry, arrival(event))
    elif state == GONE:
        note = add_entry(join, notes, EARLY, event.id_hash, arrival(event))
    starts, labels = notes.starts[note], notes.labels[note]
    was_overdue = _is_undelivered(join.units, labels)
    if event.role == SAMPLE:  # it is whole, so nothing of an earlier label stands
        _confirm(status, notes, note, given.starts[at], event.time)
        fill(labels, np.nan)
        give_features(output, row, events.scalars[at], events.vectors[at])
        out.time, out.model = event.time, event.model
        output.items[row].has_new_features = has_features(events.scalars[at], events.vectors[at])
    _fill_gaps(starts, given.starts[at])
    _merge(join.units, labels, events.labels[at])
    closes = state == WAITING or was_overdue
    if closes:
        lapse(status.lateness, event.query_clock)
        for target in range(len(join.units)):
            if join.units[target] == DEADLINE and labels[target] <= starts[target]:
                count_on_time(status.lateness, starts[target], event.query_clock, was_overdue)
    schedule(join, notes, note)
    _give_labels(join, output, row, notes, note)
    return closes


@spliced
def _take_forget(
    join: JoinState,
    queries: JoinBuffer,
    notes: JoinBuffer,
    erasures: ErasureLog,
    output: JoinOutput,
    event: EventHeader,
) -> None:
    state, entry = find_entry(join.places, notes.entries, event.id_hash)
    buffer, item_time = queries if state == WAITING else notes, -np.inf
    row = emit(join, output, event)
    if state == WAITING:
        queries.items[entry, 0].revision += 1
        give_item(output, row, queries, entry)
    out, output.items[row].action = output.events.headers[row], IS_FORGOTTEN
    out.role, out.trigger = FORGET, BY_UPDATE
    if state != GONE:
        item_time = np.fmax(item_time, buffer.entries[entry].time)
        release(join, buffer, entry)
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


@spliced
def _pass_watermark(join: JoinState, limit: float, cursor: JoinCursor, event: EventHeader) -> None:
    """Take in a label that closed an item.

    Curves censor at that label's own time, which does not lag as the watermark does. If it is
    wrong, the next label puts it right.
    """
    status = join.status[0]
    passed = _move_watermark(status.watermark, join.units, event) - status.lateness.allowed
    cursor.passed = min(passed, limit)
    latest = np.fmax(event.happened_at, status.watermark.reading) - status.lateness.allowed
    status.known_until = min(latest, limit)


@kernel
def join_events(
    state: Plain[JoinState],
    buffers: tuple[Plain[JoinBuffer], ...],
    log: Plain[ErasureLog],
    given: JoinInput,
    output: JoinOutput,
) -> int:
    """Go on from the cursor until the events end, or the output or the join is full.

    Each turn of the loop takes one step: a consequence of the last event, or else the next event.
    """
    join, erasures = JoinState(*state), ErasureLog(*log)
    queries, notes = JoinBuffer(*buffers[0]), JoinBuffer(*buffers[1])
    updates = JoinBuffer(*buffers[2])
    status, rules, cursor, events = join.status[0], join.rules[0], output.cursor[0], given.events
    cursor.emitted = cursor.answers = 0
    if not len(events.headers):
        return FINISHED
    while cursor.emitted + _MOST_EMITTED <= len(output.items):
        held = queries.ends[0].held + notes.ends[0].held + updates.ends[0].held
        if (
            queries.ends[0].tail == len(queries.entries)
            or notes.ends[0].tail == len(notes.entries)
            or updates.ends[0].tail == len(updates.entries)
            or status.heap_size == len(join.heap)
            or held >= MAX_LOAD * len(join.places)
        ):
            return BUFFER_FULL
        event, early, oldest = events.headers[max(cursor.at, 0)], NONE, NONE
        if cursor.at != NONE and event.role != ASK:
            aged_by = event.query_clock if rules.ages_by_queries else -np.inf
            oldest = next_to_expire(rules, queries.ends[0], queries.entries, aged_by)
            expire(join, notes, -np.inf)
            expire(join, updates, min(event.label_clock, event.query_clock))
        if cursor.early_key:
            early = find_early_update(join.places, cursor.early_key)
            cursor.early_key = 0 if early == NONE else cursor.early_key + NEXT_EARLY

        if early != NONE:
            change = early_change(updates, early)
            release(join, updates, early)
        elif oldest != NONE:
            drop_item(join, queries, notes, output, event, oldest)
            continue
        elif status.heap_size and join.heap[0].due < cursor.passed:
            wake_next(join, queries, notes, given, output)
            continue
        elif cursor.at + 1 == len(events.headers):
            return FINISHED
        else:
            cursor.at, cursor.passed = cursor.at + 1, -np.inf
            event = events.headers[cursor.at]
            screen(erasures, event, events.scalars[cursor.at], events.vectors[cursor.at])
            if event.role != ASK:
                expire(join, notes, min(event.label_clock, event.query_clock))
            change = change_at(given, cursor.at)

        found, entry = find_entry(join.places, notes.entries, event.id_hash)
        if early != NONE or event.role in (UPDATE, CANCEL):
            if found == WAITING:
                apply_change(join, queries, notes, output, event, entry, change)
            elif found == GONE and early == NONE:
                hold_early(join, updates, event, change)
            else:
                status.skipped_updates += 1
        elif event.role < UPDATE and found == GONE:
            open_item(join, queries, given, output)
            cursor.early_key = event.id_hash + NEXT_EARLY if updates.ends[0].held else 0
        elif event.role <= ASK:
            look(join, queries, given, output, entry if found == WAITING else NONE)
            if event.role != ASK and found == EARLY:
                _pair_early(join, notes, given, output, entry)
        else:
            drop_early_updates(join, updates, event.id_hash + NEXT_EARLY)
            if event.role == FORGET:
                _take_forget(join, queries, notes, erasures, output, event)
            elif _take_label(join, queries, notes, given, output):
                _pass_watermark(join, given.watermark_limit, cursor, event)
    return OUTPUT_FULL
