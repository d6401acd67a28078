"""What happens as the watermark passes: timers fire, deadlines are missed, and items expire.

An open item has one live entry on the heap, for the first of these that lies ahead of it. Its
timers lie on a grid that begins at its query, with one more at its due time. Each of these *ticks*
raises its revision, whether or not it fires, so that a revision follows from the item's own events
alone, and is the same on every replica.
"""

import math
from typing import Final

import numpy as np

from stream_knn.batch import OUTCOME
from stream_knn.engine.derived_labels import DEADLINE, resolve_label
from stream_knn.engine.events import EventHeader
from stream_knn.engine.item_events import IS_CENSORED, WAITS
from stream_knn.engine.join.flow import (
    JoinInput,
    JoinOutput,
    arrival,
    ask_for_answer,
    emit,
    give_item,
    teach_missed,
)
from stream_knn.engine.join.lateness import count_overdue
from stream_knn.engine.join.state import (
    JOINED,
    WAITING,
    JoinBuffer,
    JoinRules,
    JoinState,
    close_item,
    find_entry,
    index_entry,
    release,
)
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, inline, kernel, spliced
from stream_knn.jit.hashmap import ABSENT, lookup
from stream_knn.jit.heap import pop, push
from stream_knn.prediction import BY_TIMER

_TICKS_A_PROMISE: Final = 8
_SHORTEST_STEP: Final = 1e-3  # seconds
_WHOLE_SECONDS_FROM: Final = 60.0  # a longer step is rounded up, so that times have no fraction
_ROUNDING: Final = 1e-5  # seconds; more than a float64 time is ever off
# An overdue item's timers thin out: the next waits this share of how long it has been overdue.
_BACK_OFF: Final = 0.5


@inline
def _step(rules: JoinRules, began: float, due: float) -> float:
    """The seconds between an item's ticks, or NaN if it has none."""
    step = (due - began) / _TICKS_A_PROMISE if math.isnan(rules.every) else rules.every
    if not step >= _SHORTEST_STEP:
        return np.nan
    return float(np.ceil(step)) if step > _WHOLE_SECONDS_FROM else step


@inline
def _ticks_by(began: float, step: float, time: float) -> float:
    return float(np.floor((time - began + _ROUNDING) / step))


@helper
def pass_time(join: JoinState, queries: JoinBuffer, row: int, time: float) -> None:
    """Note that an item was still open at `time`, and count the ticks on the way."""
    rules, item, began = join.rules[0], queries.items[row, 0], queries.entries[row].time
    if rules.watched != NONE and not time <= item.open_at:
        due = queries.starts[row, rules.watched]
        step = _step(rules, began, due)
        ticks = _ticks_by(began, step, time) - _ticks_by(began, step, item.open_at)
        item.revision += int(ticks) if ticks > 0 else 0
        item.revision += due <= time and not due <= item.open_at
    item.open_at = np.fmax(item.open_at, time)


@helper
def open_deadlines(join: JoinState, buffer: JoinBuffer, row: int) -> int:
    """A bit for each target that has a deadline which an entry can still miss.

    A query that came long after both its times cannot: its outcome may have come and expired.
    """
    entry, targets = buffer.entries[row], 0
    for target in range(len(join.units)):
        due = buffer.starts[row, target]
        if join.units[target] == DEADLINE and due == due:
            if entry.state == WAITING:
                is_stale = due < entry.since and entry.time < entry.since - join.rules[0].max_age
                is_open = not (is_stale or buffer.items[row, 0].missed >> target & 1)
            else:
                is_open = entry.state == JOINED and math.isnan(buffer.labels[row, target])
            targets |= is_open << target
    return targets


@helper
def deadlines_before(join: JoinState, buffer: JoinBuffer, row: int, time: float) -> int:
    targets = open_deadlines(join, buffer, row)
    for target in range(len(join.units)):
        targets &= ~((buffer.starts[row, target] >= time) << target)
    return targets


@helper
def _next_tick(join: JoinState, queries: JoinBuffer, row: int) -> float:
    rules, item, entry = join.rules[0], queries.items[row, 0], queries.entries[row]
    if rules.watched == NONE:
        return np.inf
    due, is_live = (
        queries.starts[row, rules.watched],
        item.missed | open_deadlines(join, queries, row),
    )
    step = _step(rules, entry.time, due)
    pause = _BACK_OFF * max(item.open_at - due, step) if item.open_at >= due else 0.0
    tick = entry.time + step * (_ticks_by(entry.time, step, item.open_at + pause) + 1)
    tick = due if abs(tick - due) < _ROUNDING else tick
    return tick if tick == tick and (is_live or due != due) else np.inf


@inline
def _expiry(join: JoinState, queries: JoinBuffer, row: int) -> float:
    since: float = np.fmax(queries.entries[row].since, queries.items[row, 0].missed_at)
    return since + join.rules[0].max_age


@helper
def schedule(join: JoinState, buffer: JoinBuffer, row: int) -> None:
    """Put on the heap the next time at which an open item, or a note, needs a look."""
    entry, status, targets = buffer.entries[row], join.status[0], open_deadlines(join, buffer, row)
    time = np.inf
    for target in range(len(join.units)):
        if targets >> target & 1:
            time = min(time, buffer.starts[row, target])
            if entry.state != WAITING:  # the note must outlast its deadline
                entry.since = max(entry.since, buffer.starts[row, target])
    if entry.state == WAITING:
        time = min(time if targets else _expiry(join, buffer, row), _next_tick(join, buffer, row))
        if time == buffer.items[row, 0].wakes_at:
            return
        buffer.items[row, 0].wakes_at = time
    if time < np.inf:
        push(join.heap, status.heap_size, time, entry.id_hash)
        status.heap_size += 1


@kernel
def index_buffer(join: JoinState, buffer: JoinBuffer) -> None:
    """Enter a buffer that has no gaps in a fresh map and heap."""
    for row in range(buffer.ends[0].tail):
        entry = buffer.entries[row]
        index_entry(join.places, entry, row)
        if entry.state == WAITING:
            buffer.items[row, 0].wakes_at = np.nan
        if entry.state in (WAITING, JOINED):
            schedule(join, buffer, row)


@helper
def miss_deadlines(
    join: JoinState,
    queries: JoinBuffer,
    output: JoinOutput,
    cause: EventHeader,
    query: int,
    targets: int,
) -> None:
    """Have an open item learned as late for these targets."""
    status, item, row = join.status[0], queries.items[query, 0], emit(join, output, cause)
    give_item(output, row, queries, query)
    teach_missed(output, row, item.missed | targets, item.missed != 0)
    status.past_due += item.missed == 0
    item.missed, item.missed_at = item.missed | targets, arrival(cause)
    for target in range(len(join.units)):
        if targets >> target & 1:
            status.overdue += 1
            count_overdue(status.lateness)


@helper
def give_up(
    join: JoinState, queries: JoinBuffer, output: JoinOutput, cause: EventHeader, query: int
) -> None:
    """Say that an open item is about to leave the join with no outcome."""
    status, item, row = join.status[0], queries.items[query, 0], emit(join, output, cause)
    status.expired += item.missed == 0
    item.revision += 1
    give_item(output, row, queries, query)
    out, output.events.headers[row].trigger = output.items[row], BY_TIMER
    out.action, out.time = IS_CENSORED, np.fmax(item.open_at, status.known_until)


@spliced
def drop_item(
    join: JoinState,
    queries: JoinBuffer,
    notes: JoinBuffer,
    output: JoinOutput,
    cause: EventHeader,
    query: int,
) -> None:
    """Make room. An overdue item leaves a note, so that its outcome can still correct it."""
    item = queries.items[query, 0]
    give_up(join, queries, output, cause, query)
    if item.missed:
        schedule(join, notes, close_item(join, queries, notes, query, item.missed_at))
    else:
        release(join, queries, query)


@spliced
def _end_wait(join: JoinState, queries: JoinBuffer, row: int, expiry: float, now: float) -> bool:
    """Whether an item expires. Slow outcomes may have stretched its wait instead."""
    query, rules = queries.entries[row], join.rules[0]
    stretched = query.time + rules.stretch * join.status[0].waits.reading
    # Age counts from the first time seen.
    since = now if expiry == -np.inf else stretched - rules.max_age
    if since + rules.max_age > expiry:
        query.since = since
        return False
    return True


@spliced
def _wake_item(
    join: JoinState, queries: JoinBuffer, output: JoinOutput, cause: EventHeader, query: int
) -> None:
    rules, item, passed = join.rules[0], queries.items[query, 0], output.cursor[0].passed
    woken, item.wakes_at, fires_at = item.wakes_at, np.nan, np.nan
    missed = deadlines_before(join, queries, query, np.nextafter(woken, np.inf))
    if missed:
        miss_deadlines(join, queries, output, cause, query, missed)
        if rules.watched != NONE and missed >> rules.watched & 1 and not woken < item.open_at:
            fires_at = woken
    elif not open_deadlines(join, queries, query) and _expiry(join, queries, query) < passed:
        if _end_wait(join, queries, query, _expiry(join, queries, query), arrival(cause)):
            give_up(join, queries, output, cause, query)
            release(join, queries, query)
            return
    else:
        # Ticks that pass together give one timer, and none if a deadline has passed with them.
        began, due = queries.entries[query].time, queries.starts[query, rules.watched]
        until, passing = passed, deadlines_before(join, queries, query, passed)
        for target in range(len(join.units)):
            until = min(until, queries.starts[query, target]) if passing >> target & 1 else until
        step = _step(rules, began, due)
        tick = max(woken, began + step * _ticks_by(began, step, until - 2 * _ROUNDING))
        pass_time(join, queries, query, tick)
        fires_at = np.nan if passing >> rules.watched & 1 else tick
    if fires_at == fires_at:
        before = item.revision
        pass_time(join, queries, query, fires_at)
        item.revision += missed != 0 and item.revision == before  # an update was at its due time
        row = emit(join, output, cause)
        give_item(output, row, queries, query)
        output.events.headers[row].trigger = BY_TIMER
        ask_for_answer(join, output, row, WAITS)
        join.status[0].timers += 1
    schedule(join, queries, query)


@spliced
def _wake_note(
    join: JoinState,
    notes: JoinBuffer,
    output: JoinOutput,
    cause: EventHeader,
    note: int,
    due: float,
) -> None:
    """An outcome that had no time of its own left this item's deadlines to be judged."""
    missed = deadlines_before(join, notes, note, np.nextafter(due, np.inf))
    if not missed:
        return
    row = emit(join, output, cause)
    late, labels = output.events.headers[row], notes.labels[note]
    late.role, late.id_hash = OUTCOME, notes.entries[note].id_hash
    late.happened_at, late.row = np.nan, NONE
    for target in range(len(join.units)):
        if missed >> target & 1:
            labels[target] = np.inf
            join.status[0].overdue += 1
            count_overdue(join.status[0].lateness)
        start = notes.starts[note, target]
        output.events.labels[row, target] = resolve_label(join.units[target], start, labels[target])
    schedule(join, notes, note)


@spliced
def wake_next(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, given: JoinInput, output: JoinOutput
) -> None:
    """Take the earliest time off the heap, which the last event has carried the watermark past."""
    status, cause = join.status[0], given.events.headers[output.cursor[0].at]
    time, id_hash = pop(join.heap, status.heap_size)
    status.heap_size -= 1
    state, row = find_entry(join.places, notes.entries, id_hash)
    awaited = lookup(given.awaited, id_hash)
    if awaited != ABSENT and given.awaited_times[awaited] <= time:
        return
    if state == WAITING and queries.items[row, 0].wakes_at == time:
        _wake_item(join, queries, output, cause, row)
    elif state == JOINED:
        _wake_note(join, notes, output, cause, row, time)
