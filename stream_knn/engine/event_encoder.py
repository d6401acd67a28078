"""Turns a batch into events: numbers for its ids, classes and keys, and the times of its clocks.

Labels and queries have a clock each, and neither moves the other's. A time counts only as far as
its record's timestamp, since nothing has happened later than it was written down.
"""

import struct
from functools import partial
from itertools import repeat
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, DRY_QUERY, FORGET, HOLD, UPDATE, Batch
from stream_knn.engine.clock import CLOCK_MEMORY, Clock, advance
from stream_knn.engine.context import EngineContext
from stream_knn.engine.events import EventHeader, Events
from stream_knn.event_time import event_time
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import hash_ids
from stream_knn.prediction import BY_ASK, BY_QUERY, BY_UPDATE, Moment, Predictions
from stream_knn.structs import Struct, Structs

_NO_TIMESTAMPS: Final = np.empty(0)
_NO_ANSWERS: Final = np.empty(0, np.int64), Moment.new(0)


class StreamClocks(Struct):
    labels: Clock
    queries: Clock
    newest: float = -np.inf
    """The latest time of any event. It is reported, and decides nothing."""
    reached: float = -np.inf
    """The highest reading of the labels' clock."""
    last: float = -np.inf
    before_last: float = -np.inf
    """The times of the last two events that had one."""


class EventEncoder:
    """Serves batches of one size. Each overwrites the `events` of the one before."""

    def __init__(self, context: EngineContext, clocks: Structs[StreamClocks], size: int) -> None:
        self._encoding = context.encoding
        self._vocabulary = context.vocabulary
        self._clocks = clocks
        self.events = Events.allocate(size, context.encoding, len(context.targets))
        self._models, self._labels = self.events.headers["model"], list(self.events.labels.T)
        self._models[...] = 0  # without keys it is never written, yet the join saves it
        self.events.headers["status"] = np.nan
        self._id_hashes, self._codes = np.empty(size, np.int64), np.empty(size)
        # Packing takes in Python's numbers several times faster than NumPy does.
        self._pack_hashes = partial(struct.Struct(f"{size}Q").pack_into, self._id_hashes.data, 0)
        self._pack_codes = partial(struct.Struct(f"{size}d").pack_into, self._codes.data, 0)

    def encode(
        self, batch: Batch, timestamps: Array | None, predictions: Predictions | None
    ) -> None:
        """Fill in the events. With no join to do so, also say which `predictions` they get."""
        headers, scalars, vectors, _ = self.events
        for at, given in enumerate(batch.labels):
            if given.dtype == object:
                self._pack_codes(*map(self._vocabulary.codes.__getitem__, given.tolist()))
                given = self._codes
            self._labels[at][...] = given
        if batch.statuses is not None:
            self._pack_codes(*map(self._vocabulary.codes.__getitem__, batch.statuses.tolist()))
            headers["status"] = self._codes
        if batch.keys is not None:
            numbers, keys = self._vocabulary.keys, batch.keys.tolist()
            if NONE in (models := [*map(numbers.get, keys, repeat(NONE))]):
                self._vocabulary.number_keys(batch)
                models = [*map(numbers.get, keys, repeat(NONE))]
            self._models[...] = models
        self._encoding.encode(batch.values, scalars, vectors)
        self._pack_hashes(*hash_ids(batch.ids))
        written = _NO_TIMESTAMPS if timestamps is None else timestamps
        columns = batch.roles, self._id_hashes, batch.time, batch.label_time, written
        answers = _NO_ANSWERS if predictions is None else (predictions.rows, predictions.moments)
        _stamp(columns, self._clocks, headers, *answers)


@kernel
def _stamp(
    columns: tuple[Array, ...],
    all_clocks: Structs[StreamClocks],
    headers: Structs[EventHeader],
    answered: Array,
    moments: Structs[Moment],
) -> None:
    roles, id_hashes, times, label_times, timestamps = columns
    clocks, answers = all_clocks[0], 0
    for row, event in enumerate(headers):
        role, written = roles[row], timestamps[row] if len(timestamps) else np.nan
        event.trigger = BY_ASK if role == ASK else BY_UPDATE if role == UPDATE else BY_QUERY
        role, event.is_searched = ASK if role == DRY_QUERY else role, True
        happened = event_time(role, times[row], label_times[row])
        happened = written if happened > written else happened
        event.previous_at = clocks.last
        if role != ASK and role != FORGET and happened == happened:
            clocks.newest = max(clocks.newest, happened)
            clocks.before_last, clocks.last = clocks.last, happened
            if role < ASK:
                advance(clocks.queries, happened)
        # An event with no time of its own takes one that the last two agree has passed.
        known = happened if happened == happened else min(clocks.last, clocks.before_last)
        if ASK < role < CANCEL and known > -np.inf:
            reading = advance(clocks.labels, known)
            # The first readings rest on few labels, and may still be taken back.
            is_firm = clocks.labels.seen > CLOCK_MEMORY
            clocks.reached = max(clocks.reached, reading) if is_firm else reading
            known = max(known, reading)
        event.role, event.id_hash, event.row, event.answer = role, id_hashes[row] | 1, row, NONE
        event.time, event.happened_at, event.known_at = times[row], happened, known
        event.written_at, event.label_clock = written, clocks.reached
        event.query_clock = clocks.queries.reading
        if role <= ASK and role != HOLD:
            event.answer = answers
            if len(answered):
                answered[answers], moment = row, moments[answers]
                moment.time, moment.trigger, moment.revision = times[row], event.trigger, 0
            answers += 1
