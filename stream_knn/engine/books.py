"""What is kept track of beside a window's samples: counts, live ids and category values."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.index.table import ABSENT, lookup, mix, remove, store
from stream_knn.index.window import ALIVE, DIED, HI, KEY, LEARNED_AT, LIVE, LO, Rows
from stream_knn.kernel import inline, inner, kernel
from stream_knn.prediction import FEATURE_FLAGS, MISSING, UNSEEN

# Entries of `Books.tally`, after the window's LO, HI and LIVE.
TICKS: Final = 3
LEARNED_COUNT: Final = 4
CORRECTED: Final = 5
FORGOTTEN: Final = 6
TOO_OLD: Final = 7
UNTUNED: Final = 8
ENTRIES: Final = 9  # of the table
UNAUDITED: Final = 10  # queries since the last audit
# Settings, kept here to spare arguments.
NEXT_CUT: Final = 11
AUDIT_EVERY: Final = 12  # 0 for never
MAX_SIZE: Final = 13
TEACH_EVERY: Final = 14
TALLY_SIZE = 15

# Columns of `Books.features`.
COLUMN: Final = 0  # the first scalar column, or -1 less the first vector component
IS_CATEGORY: Final = 1
IS_USUAL: Final = 2


class Books(NamedTuple):
    tally: Array
    table: Array
    """The key of each live id to its sequence number; of each category value to its count."""
    features: Array
    """int64 [features, 3]"""
    debuts: Array
    """int64 [targets, classes]: the tick at which each class was first learned. A number target's
    row starts with NONE."""
    max_age: float


@inline
def category_key(feature: int, code: float) -> int:
    return mix(int(code) + (feature << 52))


@inner
def enter(books: Books, scalars: Array, key: int, seq: int, change: int) -> None:
    """Enter a sample in the table (`change` 1), or take it out (-1)."""
    table, tally = books.table, books.tally
    tally[LIVE] += change
    tally[ENTRIES] += change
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
def enter_window(rows: Rows, books: Books, start: int) -> None:
    """Enter the live samples from `start` on."""
    for seq in range(start, books.tally[HI]):
        row = seq - rows.base
        if rows.stamps[row, DIED] == ALIVE:
            enter(books, rows.scalars[row], rows.stamps[row, KEY], seq, 1)


@inline
def withdraw(rows: Rows, books: Books, seq: int) -> None:
    row = seq - rows.base
    enter(books, rows.scalars[row], rows.stamps[row, KEY], seq, -1)


@inner
def evict(rows: Rows, books: Books, clock: float) -> None:
    tally = books.tally
    while tally[LO] < tally[HI]:
        row = tally[LO] - rows.base
        if rows.stamps[row, DIED] == ALIVE:
            if rows.times[row, LEARNED_AT] < clock - books.max_age:
                if rows.times[row, LEARNED_AT] == -np.inf:  # age counts from the first time seen
                    for later in range(row, tally[HI] - rows.base):
                        rows.times[later, LEARNED_AT] = clock
                    continue
            elif tally[LIVE] <= tally[MAX_SIZE]:
                return
            withdraw(rows, books, tally[LO])
        tally[LO] += 1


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
