"""Where the join keeps its entries: three buffers, a map of ids and a heap of times."""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.clock import Clock
from stream_knn.engine.erasures import QueueEnds
from stream_knn.engine.join.lateness import Lateness
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, put, remove
from stream_knn.jit.heap import HeapEntry
from stream_knn.structs import Flag32, Float32, Int32, Struct, Structs

# The states of an entry.
GONE: Final = 0
WAITING: Final = 1  # an open item: a query that waits for its outcome
EARLY: Final = 2  # an outcome that waits for its query
JOINED: Final = 3  # an item that has been learned, and may yet be amended
CANCELED: Final = 4
EARLY_UPDATE: Final = 5  # an update that waits for its query
EARLY_CANCEL: Final = 6

# The key of an id's first early update is its hash plus this, of its second twice this, and so on.
NEXT_EARLY: Final = 2


class JoinEntry(Struct):
    state: Int32
    model: Int32
    id_hash: int
    since: float
    """The time from which it ages; minus infinity before the stream has had any."""
    time: float
    """The `time` of the item's query, or that of an early update."""


class Item(Struct):
    """What an open item has beside its entry. Each time is NaN until there is one."""

    status: float = np.nan
    former_status: float = np.nan
    is_in_first_stage: Flag32 = True
    promise: Float32 = np.nan
    entered: float = np.nan
    revision: int
    """See `ItemEvent` for these."""
    status_at: float = np.nan
    features_at: float = np.nan
    due_at: float = np.nan
    """The time of the update that last set each, which one that is out of order cannot undo."""
    heard_at: float = np.nan
    """The latest time of any of its own events."""
    open_at: float = np.nan
    """The same, counting its timers."""
    missed: int
    """A bit for each target whose deadline it has been learned to have missed."""
    missed_at: float = np.nan
    wakes_at: float = np.nan
    """The time of its entry on the heap. Any other entry of its id there is stale."""


_BLANK_ITEM: Final = Item.new()


class JoinBuffer(NamedTuple):
    """The buffers of *queries* and of early *updates* hold points, and that of *notes* labels.

    A column that a buffer has no use for has a width of 0.
    """

    ends: Structs[QueueEnds]
    entries: Structs[JoinEntry]
    items: Any
    """`Item` [rows, 1]"""
    starts: Array
    """float64 [rows, targets]; see `Batch.starts`."""
    labels: Array
    """As given: for a deadline or a duration, the time that ends it; infinite if overdue."""
    scalars: Array
    vectors: Array


class JoinStatus(Struct):
    """The first nine are counts; see `Stats`."""

    early: int
    overdue: int
    expired: int
    unmatched: int
    updated: int
    skipped_updates: int
    canceled: int
    timers: int
    past_due: int
    """The open items that have missed a deadline."""
    heap_size: int
    known_until: float = -np.inf
    """See `ItemEvent`."""
    watermark: Clock
    """Of the outcomes that closed an item."""
    waits: Clock
    """Of how long their queries had waited, so it reads the lower quartile of that."""
    lateness: Lateness


class JoinRules(Struct):
    """What the config says."""

    size: int
    max_age: float
    stretch: float
    """No query expires before this many times the usual wait."""
    ages_by_queries: bool
    """Whether a query expires by the queries' clock too, and so while no outcome comes at all."""
    first_status: float
    """The status that stands for FIRST_STAGE, or NaN if every query's does."""
    first_deadline: int
    watched: int
    """The positions of these two targets, or NONE."""
    every: float
    """The seconds between timers, or NaN for a share of each item's promise."""
    movable: int
    """A bit for each target whose due time an update may move."""
    timed: int
    """A bit for each of `Config.timed_targets`."""
    has_only_curves: bool
    """Whether those need nothing of the window once an item is open, and there are no others."""


class JoinState(NamedTuple):
    """All but the buffers."""

    status: Structs[JoinStatus]
    places: HashMap
    """From an id to twice the row of its entry, plus 1 unless it is open; see `find_entry`."""
    heap: Structs[HeapEntry]
    units: Array
    """See `target_units`."""
    rules: Structs[JoinRules]
    is_fixed: Array
    """bool [scalars]: the features that only a query gives, since they read its time or status."""


@inline
def index_entry(places: HashMap, entry: JoinEntry, row: int) -> None:
    put(places, entry.id_hash, 2 * row + (entry.state != WAITING))


@inline
def find_entry(places: HashMap, notes: Structs[JoinEntry], id_hash: int) -> tuple[int, int]:
    """An id's state, and its row among the queries or the notes."""
    place = lookup(places, id_hash)
    if place == ABSENT:
        return GONE, NONE
    return notes[place >> 1].state if place & 1 else WAITING, place >> 1


@inline
def find_early_update(places: HashMap, key: int) -> int:
    """A row among the updates, or NONE."""
    return lookup(places, key) >> 1


@helper
def add_entry(join: JoinState, buffer: JoinBuffer, state: int, id_hash: int, since: float) -> int:
    """Begin a blank entry, and return its row."""
    ends = buffer.ends[0]
    row, entry = ends.tail, buffer.entries[ends.tail]
    ends.tail += 1
    ends.held += 1
    join.status[0].early += state == EARLY
    entry.state, entry.id_hash, entry.model = state, id_hash, 0
    entry.since, entry.time = since, np.nan
    if buffer.items.shape[1]:
        buffer.items[row, 0] = _BLANK_ITEM[0]
    fill(buffer.starts[row], np.nan)
    fill(buffer.labels[row], np.nan)
    index_entry(join.places, entry, row)
    return row


@helper
def release(join: JoinState, buffer: JoinBuffer, row: int) -> None:
    status, entry = join.status[0], buffer.entries[row]
    status.early -= entry.state == EARLY
    status.past_due -= entry.state == WAITING and buffer.items[row, 0].missed != 0
    entry.state = GONE
    buffer.ends[0].held -= 1
    remove(join.places, entry.id_hash)


@helper
def drop_early_updates(join: JoinState, updates: JoinBuffer, key: int) -> None:
    """Skip the early update with this key, and the later ones of its id."""
    while updates.ends[0].held and find_early_update(join.places, key) != NONE:
        release(join, updates, find_early_update(join.places, key))
        join.status[0].skipped_updates += 1
        key += NEXT_EARLY


@helper
def next_to_expire(
    rules: JoinRules, ends: QueueEnds, entries: Structs[JoinEntry], clock: float
) -> int:
    """The oldest entry's row if there are too many, or it is too old at `clock`; or else NONE."""
    while ends.head < ends.tail and entries[ends.head].state == GONE:
        ends.head += 1
    if ends.head == ends.tail:
        return NONE
    oldest = entries[ends.head]
    if oldest.since == -np.inf < clock:  # age counts from the first time seen
        for row in range(ends.head, ends.tail):
            entries[row].since = max(entries[row].since, clock)
    return ends.head if ends.held > rules.size or oldest.since < clock - rules.max_age else NONE


@helper
def expire(join: JoinState, buffer: JoinBuffer, clock: float) -> None:
    """Drop the notes, or the early updates, that are too many or too old."""
    while True:
        row = next_to_expire(join.rules[0], buffer.ends[0], buffer.entries, clock)
        if row == NONE:
            return
        entry = buffer.entries[row]
        if entry.state >= EARLY_UPDATE:
            drop_early_updates(join, buffer, entry.id_hash)
        else:
            join.status[0].unmatched += entry.state == EARLY
            release(join, buffer, row)


@helper
def close_item(
    join: JoinState, queries: JoinBuffer, notes: JoinBuffer, row: int, since: float
) -> int:
    """Replace an open item by a note, and return the note's row."""
    query = queries.entries[row]
    release(join, queries, row)
    note = add_entry(join, notes, JOINED, query.id_hash, since)
    notes.entries[note].time = query.time
    copy_row(queries.starts[row], notes.starts[note])
    for target in range(len(join.units)):
        if queries.items[row, 0].missed >> target & 1:
            notes.labels[note, target] = np.inf
    return note
