"""What is kept track of beside a window's samples: counts, live ids, categories and classes."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import count_members
from stream_knn.engine.learner.time_search import is_older
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, lookup, mix, remove, store
from stream_knn.prediction import FEATURE_FLAGS, MISSING, UNSEEN
from stream_knn.window import ALIVE, CLOCK_AT, DIED, HI, KEY, KNOWN_AT, LIVE, LO, WindowColumns

# Entries of `Books.tally`, after the window's LO, HI and LIVE.
TICKS: Final = 3
LEARNED_COUNT: Final = 4
CORRECTED: Final = 5
FORGOTTEN: Final = 6
TOO_OLD: Final = 7
UNTUNED: Final = 8
DRIFT_EVENTS: Final = 9
COUNTS = slice(LEARNED_COUNT, DRIFT_EVENTS + 1)  # those that are reported, and outlast the rest
ENTRIES: Final = 10  # of the table
UNAUDITED: Final = 11  # queries since the last audit
ERASED: Final = 12  # samples forgotten since the model last started over
VACATED: Final = 13  # whether a class may have lost its last sample
# Settings, kept here to spare arguments.
NEXT_CUT: Final = 14
AUDIT_EVERY: Final = 15  # 0 for never
MAX_SIZE: Final = 16
TEACH_EVERY: Final = 17
TALLY_SIZE = 18

# Columns of `Books.features`.
COLUMN: Final = 0  # the first scalar column, or -1 less the first vector component
IS_CATEGORY: Final = 1
IS_USUAL: Final = 2
IS_RARE: Final = 3  # its scale rests on so few samples that it shows their values


class Books(NamedTuple):
    tally: Array
    table: Array
    """The key of each live id to its sequence number; of each category value to its count."""
    features: Array
    """int64 [features, 4]"""
    classes: Array
    """See `classes.Classes.table`."""
    max_age: float


@inline
def category_key(feature: int, code: float) -> int:
    return mix(int(code) + (feature << 52))


@helper
def enter(rows: WindowColumns, books: Books, seq: int, change: int) -> None:
    """Enter a sample in the books (`change` 1), or take it out (-1)."""
    table, tally, row = books.table, books.tally, seq - rows.base
    scalars, key = rows.scalars[row], rows.stamps[row, KEY]
    tally[LIVE] += change
    tally[ENTRIES] += change
    tally[VACATED] |= count_members(books.classes, rows.labels[row], change, tally[TICKS])
    if change > 0:
        store(table, key, seq)
    else:
        remove(table, key)
    for feature in range(len(books.features)):
        if books.features[feature, IS_CATEGORY]:
            code = scalars[books.features[feature, COLUMN]]
            if code == code:
                category = category_key(feature, code)
                before = max(lookup(table, category), 0)
                tally[ENTRIES] += (before == 0) - (before + change == 0)
                if before + change:
                    store(table, category, before + change)
                else:
                    remove(table, category)


@kernel
def enter_window(rows: WindowColumns, books: Books, start: int) -> None:
    """Enter the live samples from `start` on."""
    for seq in range(start, books.tally[HI]):
        if rows.stamps[seq - rows.base, DIED] == ALIVE:
            enter(rows, books, seq, 1)


@inline
def withdraw(rows: WindowColumns, books: Books, seq: int) -> None:
    """End a sample's life at the present tick."""
    enter(rows, books, seq, -1)
    rows.stamps[seq - rows.base, DIED] = books.tally[TICKS]


@helper
def evict(rows: WindowColumns, books: Books, clock: float) -> None:
    """Drop the samples past the window's size, and those too old by the labels' clock."""
    tally, cutoff = books.tally, clock - books.max_age
    while tally[LO] < tally[HI]:
        row = tally[LO] - rows.base
        if rows.stamps[row, DIED] == ALIVE:
            if rows.times[row, KNOWN_AT] == -np.inf < cutoff:  # age counts from the first time seen
                for later in range(row, tally[HI] - rows.base):
                    rows.times[later, KNOWN_AT] = max(rows.times[later, KNOWN_AT], clock)
                    rows.times[later, CLOCK_AT] = clock
            is_old = cutoff > -np.inf and is_older(rows, tally[LO], tally[HI], cutoff)
            if tally[LIVE] <= tally[MAX_SIZE] and not is_old:
                return
            enter(rows, books, tally[LO], -1)
        tally[LO] += 1


@inline
def has_rare_feature(rows: WindowColumns, books: Books, seq: int) -> bool:
    row, found = seq - rows.base, False
    for feature in range(len(books.features)):
        column = books.features[feature, COLUMN]
        value = rows.scalars[row, column] if column >= 0 else rows.vectors[row, -1 - column]
        found |= value == value and books.features[feature, IS_RARE] > 0
    return found


@inline
def flag_features(books: Books, scalars: Array, vectors: Array, flags: Array) -> None:
    for column in range(len(flags)):
        flags[column] = 0
    for feature in range(len(books.features) if books.tally[LIVE] else 0):
        column = books.features[feature, COLUMN]
        value = scalars[column] if column >= 0 else vectors[-1 - column]
        if value != value:
            flags[FEATURE_FLAGS + feature] = MISSING * books.features[feature, IS_USUAL]
        elif books.features[feature, IS_CATEGORY]:
            unseen = lookup(books.table, category_key(feature, value)) == ABSENT
            flags[FEATURE_FLAGS + feature] = UNSEEN * unseen
