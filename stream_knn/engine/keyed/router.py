"""Which models hold an id, for outcomes and tombstones, which carry no key.

It is a hash map in which an id may stand several times. Entries are only added, and dropped
all at once by a rebuild, so it may name a model that no longer has the id; that model then
ignores the event.
"""

from collections.abc import Callable, Iterable
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import OUTCOME, SAMPLE
from stream_knn.engine.events import EventHeader
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import MAX_LOAD, HashMap, first_bucket, new_map
from stream_knn.structs import Struct, Structs

# A model and an event share one integer, which sorts by both.
_EVENT_BITS: Final = 32
# A rebuild visits every model, however few samples it holds, so many models make it rarer.
_SPARE_A_MODEL: Final = 16
_MIN_SPARE: Final = 4096


class _Group(Struct):
    model: int
    start: int
    stop: int


class KeyRouter:
    def __init__(self, live_ids: Callable[[], Iterable[tuple[int, Array]]]) -> None:
        """`live_ids` gives each model's number, and the hashes of the ids that it holds now."""
        self._live_ids = live_ids
        self._models, self._entries = new_map(0), np.inf

    def route(self, events: Structs[EventHeader]) -> tuple[Array, list[tuple[int, int, int]]]:
        """Events grouped by model, otherwise in order, and each group's model, start and stop."""
        if self._entries + len(events) > MAX_LOAD * len(self._models):
            self._rebuild(len(events))
        self._entries += _enter(self._models, events)
        pairs = np.empty(len(events), np.int64)
        while (count := _route(self._models, events, pairs)) > len(pairs):
            pairs = np.empty(count, np.int64)
        pairs, groups = pairs[:count], _Group.empty(count)
        pairs.sort()
        return pairs, groups[: _split(pairs, groups)].tolist()

    def _rebuild(self, spare: int) -> None:
        held = dict(self._live_ids())
        ids = list(held.values())
        models = np.fromiter(held, np.int64).repeat([len(each) for each in ids])
        room = len(models) * 3 // 2 + 4 * spare + _MIN_SPARE + _SPARE_A_MODEL * len(ids)
        self._models, self._entries = new_map(room), len(models)
        samples = EventHeader.empty(len(models))
        samples["role"], samples["model"] = SAMPLE, models
        samples["id_hash"] = np.concatenate([*ids, np.empty(0, np.int64)])
        _enter(self._models, samples)


@kernel
def _enter(models: HashMap, events: Structs[EventHeader]) -> int:
    """Enter the samples among these events, and return how many entries are new."""
    added = 0
    for event in events:
        if event.role == SAMPLE:
            at = first_bucket(models, event.id_hash)
            while models[at].key and (models[at].key, models[at].value) != (
                event.id_hash,
                event.model,
            ):
                at = (at + 1) & (len(models) - 1)
            added += not models[at].key
            models[at].key, models[at].value = event.id_hash, event.model
    return added


@kernel
def _route(models: HashMap, events: Structs[EventHeader], pairs: Array) -> int:
    """Write the pairs of model and event that fit, and return how many there are."""
    count = 0
    for row, event in enumerate(events):
        if event.role < OUTCOME:
            if count < len(pairs):
                pairs[count] = event.model << _EVENT_BITS | row
            count += 1
            continue
        at = first_bucket(models, event.id_hash)
        while models[at].key:
            if models[at].key == event.id_hash:
                if count < len(pairs):
                    pairs[count] = models[at].value << _EVENT_BITS | row
                count += 1
            at = (at + 1) & (len(models) - 1)
    return count


@kernel
def _split(pairs: Array, groups: Structs[_Group]) -> int:
    """Leave only the event in each sorted pair. List the groups, and count them."""
    count = 0
    for at in range(len(pairs)):
        model = pairs[at] >> _EVENT_BITS
        pairs[at] -= model << _EVENT_BITS
        if count == 0 or groups[count - 1].model != model:
            groups[count].model, groups[count].start = model, at
            count += 1
        groups[count - 1].stop = at + 1
    return count
