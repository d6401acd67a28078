"""Where the join keeps its entries: two buffers, a map of ids and a heap of deadlines."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.clock import Clock
from stream_knn.engine.derived_labels import DEADLINE
from stream_knn.engine.erasures import QueueEnds
from stream_knn.engine.join.lateness import Lateness
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, put, remove
from stream_knn.jit.heap import HeapEntry, push
from stream_knn.structs import Struct, Structs

# The states of an entry.
GONE: Final = 0
WAITING: Final = 1  # a query that waits for its outcome
EARLY: Final = 2  # an outcome that waits for its query
JOINED: Final = 3  # an item that has been learned, and may yet be amended


class JoinEntry(Struct):
    state: int
    id_hash: int
    model: int
    since: float
    """The time from which it ages; minus infinity before the stream has had any."""
    time: float
    """The `time` of the item's query."""


class JoinBuffer(NamedTuple):
    """The buffer of *queries* holds their points. The buffer of *notes* holds labels instead."""

    ends: Structs[QueueEnds]
    entries: Structs[JoinEntry]
    starts: Array
    """float64 [rows, targets]; see `Batch.starts`."""
    labels: Array
    """As given: for a deadline or a duration, the time that ends it."""
    scalars: Array
    vectors: Array


class JoinStatus(Struct):
    """The first four are counts; see `Stats`."""

    early: int
    overdue: int
    expired: int
    unmatched: int
    heap_size: int
    watermark: Clock
    """Of the outcomes that closed an item."""
    waits: Clock
    """Of how long their queries had waited, so it reads the lower quartile of that."""
    lateness: Lateness


class JoinState(NamedTuple):
    """All but the buffers."""

    status: Structs[JoinStatus]
    places: HashMap
    """From an id to twice the row of its entry, plus 1 for a note; see `find_entry`."""
    heap: Structs[HeapEntry]
    units: Array
    """See `target_units`."""
    size: int
    max_age: float
    stretch: float
    """No query expires before this many times the usual wait."""
    ages_by_queries: bool
    """Whether a query expires by the queries' clock too, and so while no outcome comes at all."""


@inline
def _index_entry(places: HashMap, entry: JoinEntry, row: int) -> None:
    put(places, entry.id_hash, 2 * row + (entry.state != WAITING))


@inline
def find_entry(places: HashMap, notes: Structs[JoinEntry], id_hash: int) -> tuple[int, int]:
    """An id's state, and its row among the queries or the notes."""
    place = lookup(places, id_hash)
    if place == ABSENT:
        return GONE, NONE
    return notes[place >> 1].state if place & 1 else WAITING, place >> 1


@helper
def add_entry(join: JoinState, buffer: JoinBuffer, state: int, id_hash: int, since: float) -> int:
    """Begin a blank entry, and return its row."""
    ends = buffer.ends[0]
    row, entry = ends.tail, buffer.entries[ends.tail]
    ends.tail += 1
    ends.held += 1
    join.status[0].early += state == EARLY
    entry.state, entry.id_hash, entry.model, entry.since, entry.time = (
        state,
        id_hash,
        0,
        since,
        np.nan,
    )
    fill(buffer.starts[row], np.nan)
    fill(buffer.labels[row], np.nan)
    _index_entry(join.places, entry, row)
    return row


@helper
def release(join: JoinState, ends: QueueEnds, entry: JoinEntry) -> None:
    join.status[0].early -= entry.state == EARLY
    entry.state = GONE
    ends.held -= 1
    remove(join.places, entry.id_hash)


@helper
def expire(join: JoinState, buffer: JoinBuffer, clock: float) -> None:
    """Drop the oldest entries while there are too many, or they are too old at `clock`."""
    ends, status = buffer.ends[0], join.status[0]
    while ends.head < ends.tail:
        oldest = buffer.entries[ends.head]
        if oldest.state != GONE:
            if oldest.since == -np.inf < clock:  # age counts from the first time seen
                for row in range(ends.head, ends.tail):
                    buffer.entries[row].since = max(buffer.entries[row].since, clock)
            if ends.held <= join.size and not oldest.since < clock - join.max_age:
                return
            status.expired += oldest.state == WAITING
            status.unmatched += oldest.state == EARLY
            release(join, ends, oldest)
        ends.head += 1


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
                is_open = not (due < entry.since and entry.time < entry.since - join.max_age)
            else:
                is_open = math.isnan(buffer.labels[row, target])
            targets |= is_open << target
    return targets


@helper
def schedule(join: JoinState, buffer: JoinBuffer, row: int) -> None:
    """Put an entry's open deadlines on the heap, or else the end of a query's wait."""
    entry, status, targets = buffer.entries[row], join.status[0], open_deadlines(join, buffer, row)
    for target in range(len(join.units)):
        if targets >> target & 1:
            push(join.heap, status.heap_size, buffer.starts[row, target], entry.id_hash)
            status.heap_size += 1
            if entry.state != WAITING:  # the note must outlast its deadline
                entry.since = max(entry.since, buffer.starts[row, target])
    if entry.state == WAITING and not targets:
        push(join.heap, status.heap_size, entry.since + join.max_age, entry.id_hash)
        status.heap_size += 1


@kernel
def index_buffer(join: JoinState, buffer: JoinBuffer) -> None:
    """Enter a buffer that has no gaps in a fresh map and heap."""
    for row in range(buffer.ends[0].tail):
        _index_entry(join.places, buffer.entries[row], row)
        if buffer.entries[row].state != EARLY:
            schedule(join, buffer, row)


@helper
def mark_joined(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, row: int, since: float
) -> int:
    """Replace a waiting query by a note, and return the note's row."""
    query = queries.entries[row]
    release(join, queries.ends[0], query)
    note = add_entry(join, notes, JOINED, query.id_hash, since)
    notes.entries[note].time = query.time
    copy_row(queries.starts[row], notes.starts[note])
    return note
