"""Which models hold an id, for outcomes and tombstones, which carry no key.

It is a hash table in which a key may stand several times. Entries are only added, and dropped
all at once by a rebuild, so it may name a model that no longer has the id; that model then
ignores the event.
"""

from collections.abc import Callable, Iterable

import numpy as np

from stream_knn.batch import OUTCOME, SAMPLE, Array
from stream_knn.engine.events import ID, MODEL, ROLE
from stream_knn.index.table import LOAD, home, new_table
from stream_knn.kernel import kernel


class Directory:
    def __init__(self, live_keys: Callable[[], Iterable[Array]]) -> None:
        """`live_keys` gives the keys that each model holds now, in order of model."""
        self._live_keys = live_keys
        self._table, self._entries = new_table(0), np.inf

    def route(self, marks: Array) -> tuple[Array, Array]:
        """Pairs of event and model, grouped by model and otherwise in order."""
        if self._entries + len(marks) > LOAD * len(self._table):
            self._rebuild(len(marks))
        samples = marks[marks[:, ROLE] == SAMPLE]
        _enter(self._table, samples[:, ID].copy(), samples[:, MODEL].copy())
        self._entries += len(samples)
        pairs = np.empty((len(marks), 2), np.int64)
        while (count := _route(self._table, marks, pairs)) > len(pairs):
            pairs = np.empty((count, 2), np.int64)
        pairs = pairs[np.argsort(pairs[:count, 1], kind="stable")]
        return pairs[:, 0], pairs[:, 1]

    def _rebuild(self, spare: int) -> None:
        keys = list(self._live_keys())
        models = np.repeat(np.arange(len(keys)), [len(each) for each in keys])
        self._table, self._entries = new_table(len(models) * 3 // 2 + 4 * spare + 4096), len(models)
        _enter(self._table, np.concatenate([*keys, np.empty(0, np.int64)]), models)


@kernel
def _enter(table: Array, keys: Array, models: Array) -> None:
    for at in range(len(keys)):
        slot = home(table, keys[at])
        while table[slot, 0] != 0 and (table[slot, 0], table[slot, 1]) != (keys[at], models[at]):
            slot = (slot + 1) & (len(table) - 1)
        table[slot, 0], table[slot, 1] = keys[at], models[at]


@kernel
def _route(table: Array, marks: Array, pairs: Array) -> int:
    """Write the pairs that fit, and return how many there are."""
    count = 0
    for at in range(len(marks)):
        if marks[at, ROLE] < OUTCOME:
            if count < len(pairs):
                pairs[count, 0], pairs[count, 1] = at, marks[at, MODEL]
            count += 1
            continue
        slot = home(table, marks[at, ID])
        while table[slot, 0] != 0:
            if table[slot, 0] == marks[at, ID]:
                if count < len(pairs):
                    pairs[count, 0], pairs[count, 1] = at, table[slot, 1]
                count += 1
            slot = (slot + 1) & (len(table) - 1)
    return count
