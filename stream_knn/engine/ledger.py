"""Applies events to a window one at a time, and plans the searches that they call for.

The rules:
- A sample takes the next sequence number. One that repeats an id kills the earlier sample, unless
  they are identical. An outcome, or a sample with no features at all, does the same with the
  earlier sample's features.
- A query's probe sees the window as it stands at that event.
- A teaching probe sees the window as it stood at the sample's `time`, less what has left since.
  Each target of an item teaches once, when its label is first known.
"""

import math
from typing import Final

import numpy as np

from stream_knn.batch import ASK, FORGET, OUTCOME, Array
from stream_knn.engine.books import (
    AUDIT_EVERY,
    CORRECTED,
    ENTRIES,
    FORGOTTEN,
    LEARNED_COUNT,
    MAX_SIZE,
    NEXT_CUT,
    TEACH_EVERY,
    TICKS,
    TOO_OLD,
    UNAUDITED,
    UNTUNED,
    Books,
    enter,
    evict,
    flag_features,
    withdraw,
)
from stream_knn.engine.events import ANSWER, CLOCK, ID, MOMENT, ROLE, TIME, Events, copy_row
from stream_knn.index.probes import (
    DEAD,
    FROM,
    LEARNED_SO_FAR,
    NONE,
    OWN,
    SLOT,
    TARGETS,
    TEACHES,
    TICK,
    UNTIL,
    Probes,
)
from stream_knn.index.table import ABSENT, LOAD, expect, lookup, mix
from stream_knn.index.window import ALIVE, DIED, HI, KEY, LEARNED_AT, LIVE, LO, SCORED_AT, Rows
from stream_knn.kernel import inline, inner, kernel
from stream_knn.prediction import LEARNED, SIZE

# Why `apply` returned.
DONE: Final = 0
PROBES_FULL: Final = 1
CUT: Final = 2
AUDIT: Final = 3
NEEDS_ROOM: Final = 4

DRAW_ALL_UNTIL: Final = 1024
# A sample teaches only if this much of its old window is left: a share of the size, up to a count.
ENOUGH_SHARE: Final = 0.25
ENOUGH: Final = 2048
# A large table misses the cache, so slots are asked for this many events, or evictions, early.
_AHEAD: Final = 8


@inline
def _plan(
    probes: Probes, at: int, scalars: Array, vectors: Array, tally: Array, until: int, own: int
) -> None:
    copy_row(scalars, probes.scalars[at])
    copy_row(vectors, probes.vectors[at])
    plan = probes.plan[at]
    plan[FROM], plan[UNTIL], plan[TICK], plan[OWN] = tally[LO], until, tally[TICKS], own
    plan[DEAD] = tally[HI] - tally[LO] - tally[LIVE]
    plan[SLOT], plan[TEACHES], plan[TARGETS] = NONE, NONE, 0
    plan[LEARNED_SO_FAR] = tally[LEARNED_COUNT]


@kernel
def plan_newest(rows: Rows, tally: Array, probes: Probes) -> None:
    """Make the first probe a search for the neighbors of the newest sample."""
    row = tally[HI] - 1 - rows.base
    _plan(probes, 0, rows.scalars[row], rows.vectors[row], tally, tally[HI], tally[HI] - 1)


@inline
def _is_blank(values: Array) -> bool:
    present = 0
    for value in values:
        present += value == value
    return present == 0


@inline
def _same(first: Array, second: Array) -> bool:
    for at in range(len(first)):
        if first[at] != second[at] and not (math.isnan(first[at]) and math.isnan(second[at])):
            return False
    return True


@inline
def learned_by(rows: Rows, lo: int, hi: int, time: float) -> int:
    """The end of the window as it stood at `time`; a label known at that very time is in."""
    if lo == hi or not rows.times[hi - 1 - rows.base, LEARNED_AT] > time:
        return hi
    while lo < hi:
        middle = (lo + hi) >> 1
        if rows.times[middle - rows.base, LEARNED_AT] > time:
            hi = middle
        else:
            lo = middle + 1
    return lo


@inline
def is_drawn(seq: int, one_in: int) -> bool:
    """Picks every early sample, then one in a power of two, out of step with any cycle."""
    return seq < DRAW_ALL_UNTIL or (mix(seq) >> 8) & (one_in - 1) == 0


@inner
def _plan_teaching(
    rows: Rows, tally: Array, probes: Probes, count: int, targets: int, own: int
) -> int:
    """Plan a probe for the sample being added, if it is to teach. Return the new count."""
    seq, lo = tally[HI], tally[LO]
    if not is_drawn(seq, tally[TEACH_EVERY]):
        return count
    row = seq - rows.base
    scalars, vectors = rows.scalars[row], rows.vectors[row]
    until = learned_by(rows, lo, seq, rows.times[row, SCORED_AT])
    if lo > 0 and until < seq and until - lo < min(ENOUGH_SHARE * tally[MAX_SIZE], ENOUGH):
        tally[UNTUNED] += 1
        return count
    last = probes.plan[count - 1]
    # A label straight after its own query needs no second search.
    if not (
        count
        and last[TICK] == tally[TICKS]
        and last[TEACHES] == NONE
        and (last[FROM], last[UNTIL]) == (lo, until)
        and last[OWN] == own
        and _same(probes.scalars[count - 1], scalars)
        and _same(probes.vectors[count - 1], vectors)
    ):
        _plan(probes, count, scalars, vectors, tally, until, own)
        count += 1
    probes.plan[count - 1, TEACHES], probes.plan[count - 1, TARGETS] = seq, targets
    return count


@inline
def _draft(rows: Rows, events: Events, at: int, row: int, earlier: int) -> int:
    """Write an event's sample into a free row. Return a bit for each label that is news.

    `earlier` is the row of the sample with the same id, or negative. The result is NONE where the
    event changes nothing.
    """
    amends = events.marks[at, ROLE] == OUTCOME or (
        earlier >= 0 and _is_blank(events.scalars[at]) and _is_blank(events.vectors[at])
    )
    copy_row(rows.scalars[earlier] if amends else events.scalars[at], rows.scalars[row])
    copy_row(rows.vectors[earlier] if amends else events.vectors[at], rows.vectors[row])
    rows.times[row, LEARNED_AT] = events.times[at, CLOCK]
    rows.times[row, SCORED_AT] = (
        rows.times[earlier, SCORED_AT] if amends else events.times[at, TIME]
    )
    rows.stamps[row, KEY], rows.stamps[row, DIED] = events.marks[at, ID], ALIVE
    news = 0
    for target in range(rows.labels.shape[1]):
        label = events.labels[at, target]
        before = rows.labels[earlier, target] if earlier >= 0 else np.nan
        rows.labels[row, target] = before if amends and label != label else label
        news |= (label == label and before != before) << target
    if earlier < 0:
        return news if news else NONE
    repeats = (
        _same(rows.labels[row], rows.labels[earlier])
        and _same(rows.scalars[row], rows.scalars[earlier])
        and _same(rows.vectors[row], rows.vectors[earlier])
    )
    return NONE if repeats else news


@inline
def _admit(rows: Rows, books: Books, earlier: int) -> None:
    """Make the drafted sample part of the window, in place of sample `earlier` if there is one."""
    tally = books.tally
    row = tally[HI] - rows.base
    tally[TICKS] += 1
    tally[LEARNED_COUNT if earlier == ABSENT else CORRECTED] += 1
    if earlier != ABSENT:
        withdraw(rows, books, earlier)
        rows.stamps[earlier - rows.base, DIED] = tally[TICKS]
    enter(books, rows.scalars[row], rows.stamps[row, KEY], tally[HI], 1)
    tally[HI] += 1
    for target in range(len(books.debuts)):
        label = rows.labels[row, target]
        if label == label and books.debuts[target, 0] != NONE:
            books.debuts[target, int(label)] = min(books.debuts[target, int(label)], tally[TICKS])


@kernel
def apply(
    rows: Rows,
    books: Books,
    events: Events,
    at: int,
    stop: int,
    probes: Probes,
    flags: Array,
    counts: Array,
    sources: Array,
) -> tuple[int, int, int, int, bool]:
    """Apply events from `at` until `stop`, or until Python is needed.

    Returns why it stopped, the next event, the number of probes planned and of samples added,
    and whether any amends another.
    `sources` gets where each sample's id is: an event, or -1 less a row of the window.
    """
    tally, count, added, amends = books.tally, 0, 0, False
    while at < stop:
        role, key, clock = events.marks[at, ROLE], events.marks[at, ID], events.times[at, CLOCK]
        if count == len(probes.plan):
            return PROBES_FULL, at, count, added, amends
        if role > ASK and not (
            tally[HI] - rows.base < len(rows.stamps)
            and tally[ENTRIES] + 1 + len(books.features) <= LOAD * len(books.table)
        ):
            return NEEDS_ROOM, at, count, added, amends
        if books.max_age < np.inf and role != ASK:
            evict(rows, books, clock)
        event, at = at, at + 1
        if event + _AHEAD < stop:
            expect(books.table, events.marks[event + _AHEAD, ID])
            if tally[LO] + _AHEAD < tally[HI]:
                expect(books.table, rows.stamps[tally[LO] + _AHEAD - rows.base, KEY])
        if role <= ASK:
            scalars, vectors = events.scalars[event], events.vectors[event]
            slot = events.marks[event, ANSWER]
            tally[UNAUDITED] += role != ASK and tally[AUDIT_EVERY] > 0
            audited = role != ASK and 0 < tally[AUDIT_EVERY] <= tally[UNAUDITED]
            if slot != NONE or audited:
                _plan(probes, count, scalars, vectors, tally, tally[HI], lookup(books.table, key))
                probes.plan[count, SLOT] = slot
                count += 1
            if slot != NONE:
                flag_features(books, scalars, vectors, flags[slot])
                counts[slot, SIZE], counts[slot, LEARNED] = tally[LIVE], tally[LEARNED_COUNT]
            if audited:
                tally[UNAUDITED] = 0
                return AUDIT, at, count, added, amends
            continue
        earlier = lookup(books.table, key)
        if role == FORGET:
            if earlier != ABSENT:
                tally[TICKS] += 1
                tally[FORGOTTEN] += 1
                withdraw(rows, books, earlier)
                rows.stamps[earlier - rows.base, DIED] = tally[TICKS]
                evict(rows, books, clock)
            continue
        if earlier == ABSENT and role == OUTCOME:
            continue
        if earlier == ABSENT and events.times[event, MOMENT] < clock - books.max_age:
            tally[TOO_OLD] += 1
            continue
        earlier_row = NONE if earlier == ABSENT else earlier - rows.base
        news = _draft(rows, events, event, tally[HI] - rows.base, earlier_row)
        if news == NONE:
            continue
        if news:
            count = _plan_teaching(rows, tally, probes, count, news, earlier)
        _admit(rows, books, earlier)
        evict(rows, books, clock)
        sources[added] = event
        if role == OUTCOME:  # it may have no id of its own
            amends = True
            back = tally[HI] - 1 - earlier
            sources[added] = sources[added - back] if back <= added else -1 - earlier_row
        added += 1
        if tally[HI] == tally[NEXT_CUT]:
            return CUT, at, count, added, amends
    return DONE, at, count, added, amends
