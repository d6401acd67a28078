"""Remembers which ids were forgotten, so that what is still on its way cannot bring them back.

Only a hash of each id is kept, with two times, and only for the newest `join.size` of them. None
goes by age, since a backfill may repeat an item after years.

These later events of a forgotten id are ignored:

- Any that was written before the forgetting. In a backlog, a tombstone can overtake its item.
- A query that is no newer than the forgotten item, since it is that item's, late or repeated.
- An outcome, an update or a cancel, unless a newer query or sample has begun the item again.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, SAMPLE, UPDATE
from stream_knn.engine.events import EventHeader, Events, has_features
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, Bucket, HashMap, lookup, new_map, put, put_all, remove
from stream_knn.structs import Struct, Structs, assign

# What is known of a forgotten item.
_UNMET: Final = 0  # no query of it has been seen, so its time is a guess
_MET: Final = 1
_REVIVED: Final = 2  # a newer query or sample has begun it again

_MIN_SPARE: Final = 64


class QueueEnds(Struct):
    """A queue's entries lie in rows `[head, tail)`, in order of arrival. Some may have gone."""

    head: int
    tail: int
    held: int


class Erasure(Struct):
    id_hash: int
    """0 once the entry has gone."""
    state: int
    erased_at: float
    """The timestamp of the forgetting, or NaN."""
    item_time: float
    """The latest `time` that a query of the forgotten item can have."""


class ErasureLog(NamedTuple):
    ends: Structs[QueueEnds]
    entries: Structs[Erasure]
    rows: HashMap
    """From each id to its entry."""
    size: int


class Erasures:
    def __init__(self, size: int) -> None:
        self._size = size
        self.restore(Erasure.new(0))

    def reserve(self, count: int) -> None:
        """Make room for so many more."""
        self.is_in_use = True
        if self.log.ends["tail"].item() + count > len(self.log.entries):
            self.restore(self.state(), count)

    def state(self) -> Structs[Erasure]:
        entries = self.log.entries
        return entries[np.flatnonzero(entries["id_hash"])]

    def restore(self, state: Array, spare: int = 0) -> None:
        held = len(state)
        entries = Erasure.new(held + held // 2 + spare + _MIN_SPARE)
        assign(entries[:held], state)
        rows = new_map(len(entries))
        put_all(rows, Bucket.new(held, key=state["id_hash"], value=np.arange(held)))
        self.log = ErasureLog(QueueEnds.new(tail=held, held=held), entries, rows, self._size)
        self.is_in_use = bool(held or spare)


@inline
def _release(log: ErasureLog, entry: Erasure) -> None:
    remove(log.rows, entry.id_hash)
    entry.id_hash = 0
    log.ends[0].held -= 1


@helper
def record_erasure(log: ErasureLog, event: EventHeader, item_time: float) -> None:
    """Enter a forgetting. `item_time` is that of the query that it erased, or minus infinity."""
    ends, written = log.ends[0], event.written_at
    row = lookup(log.rows, event.id_hash)
    if row != ABSENT:
        earlier = log.entries[row]
        written = np.fmax(written, earlier.erased_at)
        if earlier.state != _UNMET:
            item_time = max(item_time, earlier.item_time)
        _release(log, earlier)
    item_time = np.fmax(item_time, event.happened_at)
    entry = log.entries[ends.tail]
    put(log.rows, event.id_hash, ends.tail)
    ends.tail += 1
    ends.held += 1
    entry.id_hash, entry.erased_at = event.id_hash, written
    entry.state = _MET if item_time > -np.inf else _UNMET
    guess = written if written == written else event.known_at
    entry.item_time = item_time if item_time > -np.inf else guess
    while ends.held > log.size:
        if log.entries[ends.head].id_hash:
            _release(log, log.entries[ends.head])
        ends.head += 1


@helper
def screen(log: ErasureLog, event: EventHeader, scalars: Array, vector: Array) -> None:
    """If an event is to be ignored, make it an ASK, which changes nothing."""
    if event.role == ASK or event.role == FORGET or not log.ends[0].held:
        return
    row = lookup(log.rows, event.id_hash)
    if row == ABSENT:
        return
    entry = log.entries[row]
    is_ignored = event.written_at < entry.erased_at
    if event.role < UPDATE:
        is_ignored |= entry.state != _REVIVED and event.time <= entry.item_time
        if is_ignored and entry.state == _UNMET:
            entry.state, entry.item_time = _MET, event.time
    elif event.role != SAMPLE or not has_features(scalars, vector):
        is_ignored |= entry.state != _REVIVED
    if is_ignored:
        event.answer = NONE if event.role == UPDATE else event.answer
        event.role = ASK
    else:
        entry.state = _REVIVED


@kernel
def screen_all(log: ErasureLog, events: Events) -> None:
    """For an engine with no join. One that has a join screens each event as it joins it."""
    for at, event in enumerate(events.headers):
        screen(log, event, events.scalars[at], events.vectors[at])
        if event.role == FORGET:
            record_erasure(log, event, -np.inf)
