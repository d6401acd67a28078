"""What goes into the join's kernel, and how it passes events on."""

from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, OUTCOME, SAMPLE
from stream_knn.engine.events import EventHeader, Events
from stream_knn.engine.item_events import FIRST_STAGE, NOTHING, ItemEvent
from stream_knn.engine.join.state import JoinBuffer, JoinState
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, put
from stream_knn.structs import Struct, Structs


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

    at: int = NONE
    """The event that is being applied, or whose consequences are."""
    passed: float = -np.inf
    """What fell due before this time is dealt with ahead of the next event."""
    early_key: int
    """The key of an early update that is to be applied ahead of the next event, or 0."""
    emitted: int
    answers: int
    """The events that the last call passed on, and those of them that get a prediction."""


class JoinOutput(NamedTuple):
    cursor: Structs[JoinCursor]
    events: Events
    items: Structs[ItemEvent]
    starts: Array


@kernel
def index_awaited(awaited: HashMap, ids: Array, times: Array) -> None:
    """Fill `JoinInput.awaited`, with the earliest label of each id."""
    for at in range(len(ids)):
        other = lookup(awaited, ids[at] | 1)
        if other == ABSENT or times[at] < times[other]:
            put(awaited, ids[at] | 1, at)


@inline
def arrival(event: EventHeader) -> float:
    """The time from which an entry for this event ages."""
    return max(event.known_at, event.label_clock)


@helper
def emit(join: JoinState, output: JoinOutput, cause: EventHeader) -> int:
    """Begin an event with the clocks of its cause, and return its row. As yet it does nothing."""
    cursor = output.cursor[0]
    row = cursor.emitted
    cursor.emitted += 1
    output.events.headers[row] = cause
    header, item = output.events.headers[row], output.items[row]
    header.role, header.answer = ASK, NONE
    item.action, item.item_row, item.source, item.revision = NOTHING, NONE, cursor.at, 0
    item.status, item.stage, item.has_new_features = cause.status, FIRST_STAGE, False
    item.time = item.began = item.entered = cause.time
    item.promise, item.known_until = np.nan, join.status[0].known_until
    return row


@helper
def give_features(output: JoinOutput, row: int, scalars: Array, vector: Array) -> None:
    copy_row(scalars, output.events.scalars[row])
    copy_row(vector, output.events.vectors[row])


@helper
def give_item(output: JoinOutput, row: int, queries: JoinBuffer, query: int) -> None:
    """Make an emitted event one about an open item, as that now stands."""
    header, out = output.events.headers[row], output.items[row]
    entry, item = queries.entries[query], queries.items[query, 0]
    header.id_hash, header.model, header.time = entry.id_hash, entry.model, item.open_at
    out.item_row, out.revision, out.status = query, item.revision, item.status
    out.stage = FIRST_STAGE if item.is_in_first_stage else item.status
    out.time, out.began, out.entered = item.open_at, entry.time, item.entered
    out.promise = item.promise
    copy_row(queries.starts[query], output.starts[row])
    give_features(output, row, queries.scalars[query], queries.vectors[query])


@helper
def ask_for_answer(join: JoinState, output: JoinOutput, row: int, action: int) -> None:
    """Give an emitted event a prediction. An open item's curve needs no search of the window."""
    header, item, cursor = output.events.headers[row], output.items[row], output.cursor[0]
    header.answer, item.action = cursor.answers, action
    header.is_searched = item.has_new_features or not join.rules[0].has_only_curves
    cursor.answers += 1


@helper
def teach_missed(output: JoinOutput, row: int, missed: int, was_learned: bool) -> None:
    """Make an event that `give_item` has filled in teach that the item is late."""
    header, labels = output.events.headers[row], output.events.labels[row]
    header.role, header.row = OUTCOME if was_learned else SAMPLE, NONE
    header.time, header.happened_at = output.items[row].began, np.nan
    fill(labels, np.nan)
    for target in range(len(labels)):
        if missed >> target & 1:
            labels[target] = 1.0
