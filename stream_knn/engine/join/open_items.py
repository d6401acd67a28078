"""The events that open an item, change it, ask about it or cancel it.

- An update replaces the fields that it gives, except those that a later update has already set.
  One that changes nothing, and is no later than the item's last event, is a repeat.
- A new due time counts if it comes before the old one has passed.
- An update or a cancel that comes before its query waits for it. One for a closed item is skipped.
- A label that was learned from an item's silence is withdrawn if a late event shows it wrong.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import CANCEL
from stream_knn.engine.derived_labels import DEADLINE
from stream_knn.engine.events import EventHeader
from stream_knn.engine.item_events import IS_CENSORED, LOOKS, MOVES, OPENS, WAITS
from stream_knn.engine.join.flow import (
    JoinInput,
    JoinOutput,
    arrival,
    ask_for_answer,
    emit,
    give_features,
    give_item,
)
from stream_knn.engine.join.state import (
    CANCELED,
    EARLY_CANCEL,
    EARLY_UPDATE,
    NEXT_EARLY,
    WAITING,
    Item,
    JoinBuffer,
    JoinRules,
    JoinState,
    add_entry,
    close_item,
    find_early_update,
    release,
)
from stream_knn.engine.join.timers import deadlines_before, miss_deadlines, pass_time, schedule
from stream_knn.jit.basics import NONE, copy_row
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.prediction import BY_ASK, BY_UPDATE

# So many updates wait for one query. Each further one takes the place of the last.
MAX_EARLY_UPDATES: Final = 32


class Change(NamedTuple):
    """An update or a cancel. What it does not give is NaN."""

    is_cancel: bool
    time: float
    status: float
    starts: Array
    scalars: Array
    vector: Array


@inline
def first_promise(rules: JoinRules, starts: Array, began: float) -> float:
    return np.nan if rules.first_deadline == NONE else starts[rules.first_deadline] - began


@helper
def _overlay(own: Array, given: Array, is_fixed: Array, only_gaps: bool) -> tuple[bool, bool]:
    """Put given values in place of a point's own. Returns whether any was given, and differed."""
    gives = differs = False
    for at in range(len(own)):
        if given[at] == given[at] and not (at < len(is_fixed) and is_fixed[at]):
            gives = True
            if own[at] != given[at] and (math.isnan(own[at]) or not only_gaps):
                own[at], differs = given[at], True
    return gives, differs


@helper
def _overlay_point(
    join: JoinState, scalars: Array, vector: Array, change: Change, only_gaps: bool
) -> tuple[bool, bool]:
    gives, differs = _overlay(scalars, change.scalars, join.is_fixed, only_gaps)
    gives_vector, vector_differs = _overlay(vector, change.vector, join.is_fixed[:0], only_gaps)
    return gives or gives_vector, differs or vector_differs


@inline
def change_at(given: JoinInput, at: int) -> Change:
    events = given.events
    header = events.headers[at]
    time = header.happened_at if header.role == CANCEL else header.time
    time = header.known_at if math.isnan(time) and header.known_at > -np.inf else time
    point = events.scalars[at], events.vectors[at]
    return Change(header.role == CANCEL, time, header.status, given.starts[at], point[0], point[1])


@inline
def early_change(updates: JoinBuffer, row: int) -> Change:
    entry, status = updates.entries[row], updates.items[row, 0].status
    point = updates.scalars[row], updates.vectors[row]
    is_cancel = entry.state == EARLY_CANCEL
    return Change(is_cancel, entry.time, status, updates.starts[row], point[0], point[1])


@helper
def _store(buffer: JoinBuffer, row: int, time: float, given: Change) -> None:
    buffer.entries[row].time, buffer.items[row, 0].status = time, given.status
    copy_row(given.starts, buffer.starts[row])
    copy_row(given.scalars, buffer.scalars[row])
    copy_row(given.vector, buffer.vectors[row])


@spliced
def open_item(join: JoinState, queries: JoinBuffer, given: JoinInput, output: JoinOutput) -> None:
    at, rules = output.cursor[0].at, join.rules[0]
    query = given.events.headers[at]
    entry = add_entry(join, queries, WAITING, query.id_hash, arrival(query))
    _store(queries, entry, query.time, change_at(given, at))
    item, queries.entries[entry].model = queries.items[entry, 0], query.model
    is_under_way = query.status < rules.first_status or query.status > rules.first_status
    item.is_in_first_stage = not is_under_way  # also if either is NaN
    item.entered = item.heard_at = item.open_at = query.time
    item.promise = first_promise(rules, given.starts[at], query.time)
    schedule(join, queries, entry)
    row = emit(join, output, query)
    give_item(output, row, queries, entry)
    output.events.headers[row].role, output.items[row].has_new_features = query.role, True
    if query.answer != NONE or rules.timed:
        ask_for_answer(join, output, row, OPENS)
    output.items[row].action = OPENS


@helper
def look(
    join: JoinState, queries: JoinBuffer, given: JoinInput, output: JoinOutput, query: int
) -> None:
    """Answer an ask, or a query that opens nothing. `query` is its item's row if that is open."""
    at, rules = output.cursor[0].at, join.rules[0]
    event, asked = given.events.headers[at], change_at(given, at)
    if event.answer == NONE:
        return
    row = emit(join, output, event)
    scalars, vector, item = (
        output.events.scalars[row],
        output.events.vectors[row],
        output.items[row],
    )
    output.events.headers[row].role = event.role
    time = asked.time if event.trigger == BY_ASK else event.time
    if query == NONE:
        give_features(output, row, asked.scalars, asked.vector)
        copy_row(asked.starts, output.starts[row])
        if event.trigger == BY_ASK and not _overlay_point(join, scalars, vector, asked, True)[0]:
            return
        item.time = item.began = item.entered = time
        item.promise, item.has_new_features = first_promise(rules, asked.starts, time), True
        item.status = np.nan if event.trigger == BY_ASK else item.status
    else:
        give_item(output, row, queries, query)
        # A copy of the first query must not bring back what updates have replaced.
        is_outdated = event.trigger != BY_ASK and queries.items[query, 0].features_at >= time
        item.has_new_features = _overlay_point(join, scalars, vector, asked, is_outdated)[1]
        item.time = output.events.headers[row].time = np.fmax(item.time, time)
        for target in range(len(join.units) * (event.trigger == BY_ASK)):
            if rules.movable >> target & 1 and not math.isnan(asked.starts[target]):
                output.starts[row, target] = asked.starts[target]
    ask_for_answer(join, output, row, LOOKS)


@spliced
def hold_early(join: JoinState, updates: JoinBuffer, event: EventHeader, change: Change) -> None:
    key = event.id_hash + NEXT_EARLY
    for _ in range(MAX_EARLY_UPDATES - 1):
        key += NEXT_EARLY * (find_early_update(join.places, key) != NONE)
    if find_early_update(join.places, key) != NONE:
        release(join, updates, find_early_update(join.places, key))
        join.status[0].skipped_updates += 1
    state = EARLY_CANCEL if change.is_cancel else EARLY_UPDATE
    _store(updates, add_entry(join, updates, state, key, arrival(event)), change.time, change)


@spliced
def _take_status(rules: JoinRules, item: Item, change: Change) -> bool:
    """Returns whether the item has moved to another stage."""
    if math.isnan(change.status) or change.time < item.status_at:
        return False
    if change.time == item.status_at and change.status == item.former_status:
        return False  # the earlier of two at one time, repeated
    item.status_at = change.time
    if change.status == item.status:
        return False
    item.former_status, item.status = item.status, change.status
    item.is_in_first_stage = change.status == rules.first_status
    item.entered = np.fmax(change.time, item.entered)
    return True


@spliced
def _take_starts(join: JoinState, item: Item, starts: Array, change: Change) -> bool:
    """Take a new promise, or a duration's start if it had none. Returns whether any changed."""
    changed, is_outdated = False, change.time < item.due_at
    for target in range(len(starts)):
        own, new = starts[target], change.starts[target]
        may_move = join.rules[0].movable >> target & 1 and not (is_outdated or change.time > own)
        if new == new and (may_move or math.isnan(own)):
            starts[target], changed = new, changed or new != own
            item.due_at = change.time if join.units[target] == DEADLINE else item.due_at
    return changed


@spliced
def _withdraw(
    join: JoinState, queries: JoinBuffer, output: JoinOutput, cause: EventHeader, query: int
) -> None:
    """Take back that an item is late. It then misses afresh whatever it did miss."""
    item, row = queries.items[query, 0], emit(join, output, cause)
    give_item(output, row, queries, query)
    output.events.headers[row].role, output.events.headers[row].row = CANCEL, NONE
    item.missed, item.missed_at = 0, np.nan
    join.status[0].past_due -= 1


@spliced
def apply_change(
    join: JoinState,
    queries: JoinBuffer,
    notes: JoinBuffer,
    output: JoinOutput,
    cause: EventHeader,
    query: int,
    change: Change,
) -> None:
    """Apply an update or a cancel to an open item."""
    status, item, starts = join.status[0], queries.items[query, 0], queries.starts[query]
    is_later = not change.time <= item.heard_at
    pass_time(join, queries, query, change.time)
    item.heard_at = np.fmax(item.heard_at, change.time)
    moves = has_new_features = has_new_starts = False
    if not change.is_cancel:
        moves = _take_status(join.rules[0], item, change)
        has_new_starts = _take_starts(join, item, starts, change)
        is_outdated = change.time < item.features_at
        point = queries.scalars[query], queries.vectors[query]
        gives, has_new_features = _overlay_point(join, point[0], point[1], change, is_outdated)
        item.features_at = change.time if gives and not is_outdated else item.features_at
    is_wrong = False
    for target in range(len(starts) * (change.is_cancel or has_new_starts)):
        is_wrong |= item.missed >> target & 1 and starts[target] >= change.time
    if is_wrong:
        _withdraw(join, queries, output, cause, query)
    missed = deadlines_before(join, queries, query, change.time) if change.is_cancel else 0
    if missed and change.time == change.time:
        miss_deadlines(join, queries, output, cause, query, missed)

    is_news = change.is_cancel or is_later or moves or has_new_features or has_new_starts
    item.revision += is_news
    row = emit(join, output, cause)
    give_item(output, row, queries, query)
    out, output.events.headers[row].trigger = output.items[row], BY_UPDATE
    if change.is_cancel:
        out.action, out.time = IS_CENSORED, item.heard_at
        status.canceled += 1
        notes.entries[close_item(join, queries, notes, query, arrival(cause))].state = CANCELED
    else:
        out.has_new_features = has_new_features
        ask_for_answer(join, output, row, MOVES if moves else WAITS if is_news else LOOKS)
        status.updated += is_news
        schedule(join, queries, query)
