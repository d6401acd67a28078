"""Which models hold an id, for outcomes and tombstones, which carry no key.

It is a hash table in which a key may stand several times. Entries are only added, and dropped
all at once by a rebuild, so it may name a model that no longer has the id; that model then
ignores the event.
"""

from collections.abc import Callable, Iterable
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import OUTCOME, SAMPLE
from stream_knn.engine.events import ID, MARKS, MODEL, ROLE
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import LOAD, home, new_table

# A model and an event share one integer, which sorts by both.
_EVENT_BITS: Final = 32
# A rebuild visits every model, however few samples it holds, so many models make it rarer.
_SPARE_A_MODEL: Final = 16


class KeyRouter:
    def __init__(self, live_keys: Callable[[], Iterable[tuple[int, Array]]]) -> None:
        """`live_keys` gives each model's number, and the keys that it holds now."""
        self._live_keys = live_keys
        self._table, self._entries = new_table(0), np.inf

    def route(self, marks: Array) -> tuple[Array, list[list[int]]]:
        """Events grouped by model, otherwise in order, and each group's model, start and stop."""
        if self._entries + len(marks) > LOAD * len(self._table):
            self._rebuild(len(marks))
        self._entries += _enter(self._table, marks)
        pairs = np.empty(len(marks), np.int64)
        while (count := _route(self._table, marks, pairs)) > len(pairs):
            pairs = np.empty(count, np.int64)
        pairs, runs = pairs[:count], np.empty((count, 3), np.int64)
        pairs.sort()
        return pairs, runs[: _split(pairs, runs)].tolist()

    def _rebuild(self, spare: int) -> None:
        held = dict(self._live_keys())
        keys = list(held.values())
        models = np.fromiter(held, np.int64).repeat([len(each) for each in keys])
        room = len(models) * 3 // 2 + 4 * spare + 4096 + _SPARE_A_MODEL * len(keys)
        self._table, self._entries = new_table(room), len(models)
        marks = np.empty((len(models), MARKS), np.int64)
        marks[:, ROLE], marks[:, MODEL] = SAMPLE, models
        marks[:, ID] = np.concatenate([*keys, np.empty(0, np.int64)])
        _enter(self._table, marks)


@kernel
def _enter(table: Array, marks: Array) -> int:
    """Enter the samples among these events, and return how many entries are new."""
    added = 0
    for at in range(len(marks)):
        if marks[at, ROLE] == SAMPLE:
            key, model = marks[at, ID], marks[at, MODEL]
            slot = home(table, key)
            while table[slot, 0] != 0 and (table[slot, 0] != key or table[slot, 1] != model):
                slot = (slot + 1) & (len(table) - 1)
            added += table[slot, 0] == 0
            table[slot, 0], table[slot, 1] = key, model
    return added


@kernel
def _route(table: Array, marks: Array, pairs: Array) -> int:
    """Write the pairs of model and event that fit, and return how many there are."""
    count = 0
    for at in range(len(marks)):
        if marks[at, ROLE] < OUTCOME:
            if count < len(pairs):
                pairs[count] = marks[at, MODEL] << _EVENT_BITS | at
            count += 1
            continue
        slot = home(table, marks[at, ID])
        while table[slot, 0] != 0:
            if table[slot, 0] == marks[at, ID]:
                if count < len(pairs):
                    pairs[count] = table[slot, 1] << _EVENT_BITS | at
                count += 1
            slot = (slot + 1) & (len(table) - 1)
    return count


@kernel
def _split(pairs: Array, runs: Array) -> int:
    """Leave only the event in each sorted pair. List the runs of one model, and count them."""
    count = 0
    for at in range(len(pairs)):
        model = pairs[at] >> _EVENT_BITS
        pairs[at] -= model << _EVENT_BITS
        if count == 0 or runs[count - 1, 0] != model:
            runs[count, 0], runs[count, 1] = model, at
            count += 1
        runs[count - 1, 2] = at + 1
    return count
