"""What is kept track of beside a window's samples: counts, live ids, categories and classes."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import count_members
from stream_knn.engine.learner.time_search import is_older
from stream_knn.engine.stats import Counters
from stream_knn.jit.compile import helper, inline, kernel, spliced
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, mix_bits, put, remove
from stream_knn.prediction import FEATURE_FLAGS, MISSING, UNSEEN
from stream_knn.structs import Struct, Structs
from stream_knn.window import ALIVE, WindowBounds, WindowColumns

_CODE_BITS: Final = 52  # of a `category_code`


class LearnerStatus(WindowBounds):
    version: int
    """Rises with each sample that is added or forgotten."""
    counters: Counters
    entries: int
    """In the map."""
    unaudited: int
    """Queries since the last audit."""
    erased: int
    """Samples forgotten since the model last started over."""
    has_vacated: bool
    """Whether a class may have lost its last sample."""
    next_refresh: int = 1
    audit_every: int
    """0 for never."""
    evaluate_every: int
    max_size: int
    max_age: float


class FeatureStatus(Struct):
    start: int
    is_long: bool
    """See `Placement`."""
    is_category: bool
    is_usual: bool
    """Whether nearly all samples have it."""
    is_rare: bool
    """Whether its scale rests on so few samples that it shows their values."""


class WindowState(NamedTuple):
    status: Structs[LearnerStatus]
    table: HashMap
    """From each live id to its sequence number, and from each category value to its count."""
    features: Structs[FeatureStatus]
    classes: Array
    """See `Classes.table`."""


@inline
def _category_key(feature: int, code: float) -> int:
    return mix_bits(int(code) + (feature << _CODE_BITS))


@helper
def count_sample(samples: WindowColumns, state: WindowState, seq: int, is_in: bool) -> None:
    """Count a sample in, or out."""
    status, table, row, change = state.status[0], state.table, seq - samples.base, 2 * is_in - 1
    status.live += change
    status.entries += change
    status.has_vacated |= count_members(state.classes, samples.labels[row], change, status.version)
    if is_in:
        put(table, samples.headers[row].id_hash, seq)
    else:
        remove(table, samples.headers[row].id_hash)
    for at, feature in enumerate(state.features):
        if feature.is_category and not math.isnan(samples.scalars[row, feature.start]):
            category = _category_key(at, samples.scalars[row, feature.start])
            before = max(lookup(table, category), 0)
            status.entries += (before == 0) - (before + change == 0)
            if before + change:
                put(table, category, before + change)
            else:
                remove(table, category)


@kernel
def count_window(samples: WindowColumns, state: WindowState) -> None:
    """Count all the live samples in."""
    for seq in range(state.status[0].lo, state.status[0].hi):
        if samples.headers[seq - samples.base].died_at == ALIVE:
            count_sample(samples, state, seq, True)


@helper
def evict(samples: WindowColumns, state: WindowState, clock: float) -> None:
    """Drop the samples past the window's size, and those too old by the labels' clock."""
    status, headers = state.status[0], samples.headers
    cutoff, end = clock - status.max_age, status.hi - samples.base
    while status.lo < status.hi:
        row = status.lo - samples.base
        if headers[row].died_at == ALIVE:
            if headers[row].known_at == -np.inf < cutoff:  # age counts from the first time seen
                for later in range(row, end):
                    headers[later].known_at = max(headers[later].known_at, clock)
                    headers[later].label_clock = clock
            is_old = cutoff > -np.inf and is_older(headers, row, end, cutoff)
            if status.live <= status.max_size and not is_old:
                return
            count_sample(samples, state, status.lo, False)
        status.lo += 1


@inline
def _first_value(feature: FeatureStatus, scalars: Array, vector: Array) -> float:
    value: float = vector[feature.start] if feature.is_long else scalars[feature.start]
    return value


@spliced
def has_rare_feature(features: Structs[FeatureStatus], scalars: Array, vector: Array) -> bool:
    found = False
    for feature in features:
        found |= feature.is_rare > 0 and not math.isnan(_first_value(feature, scalars, vector))
    return found


@spliced
def flag_features(state: WindowState, scalars: Array, vector: Array, flags: Array) -> None:
    """Flag the features that a query lacks though samples have them, and its unseen categories."""
    for at, feature in enumerate(state.features):
        value, flag = _first_value(feature, scalars, vector), 0
        if value != value:
            flag = MISSING * feature.is_usual
        elif feature.is_category:
            flag = UNSEEN * (lookup(state.table, _category_key(at, value)) == ABSENT)
        flags[FEATURE_FLAGS + at] = flag if state.status[0].live else 0
