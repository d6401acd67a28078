"""Applies events to a window one at a time, and plans the searches that they call for.

The rules:
- A sample takes the next sequence number. One that repeats an id kills the earlier sample, unless
  they are identical. An outcome, or a sample with no features at all, does the same with the
  earlier sample's features.
- A query's probe sees the window as it stands at that event, less what is too old for its `time`.
- A teaching probe sees the window as it stood at the sample's `time`, less what has left since.
  If little of that is there, it sees the older half of the window instead. Each target of an item
  teaches once, when its label is first known.
- A retracting probe follows the correction or forgetting of a recent sample.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, OUTCOME
from stream_knn.engine.classes import find_slots
from stream_knn.engine.events import (
    ANSWER,
    ID,
    KNOWN,
    LABEL_CLOCK,
    MOMENT,
    ROLE,
    TIME,
    Events,
    copy_row,
    has_features,
)
from stream_knn.engine.learner.time_search import first_since, known_by
from stream_knn.engine.learner.window_state import (
    AUDIT_EVERY,
    CORRECTED,
    ENTRIES,
    ERASED,
    FORGOTTEN,
    LEARNED_COUNT,
    NEXT_CUT,
    TEACH_EVERY,
    TICKS,
    TOO_OLD,
    UNAUDITED,
    UNTUNED,
    VACATED,
    Books,
    enter,
    evict,
    flag_features,
    has_rare_feature,
    withdraw,
)
from stream_knn.index.search_batch import (
    DEAD,
    FROM,
    LAST,
    LATE_BY,
    LEARNED_SO_FAR,
    NONE,
    OLDEST,
    OWN,
    RETRACTS,
    SLOT,
    TARGETS,
    TEACHES,
    TICK,
    UNTIL,
    SearchBatch,
)
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.jit.hashmap import ABSENT, LOAD, expect, lookup, mix
from stream_knn.prediction import LEARNED, SIZE
from stream_knn.window import (
    ALIVE,
    CLOCK_AT,
    DIED,
    HI,
    KEY,
    KNOWN_AT,
    LIVE,
    LO,
    SCORED_AT,
    WindowColumns,
)

# Why `apply` returned.
DONE: Final = 0
PROBES_FULL: Final = 1
CUT: Final = 2
AUDIT: Final = 3
NEEDS_ROOM: Final = 4
NEW_CLASS: Final = 5  # the next event has a class with no slot
CLASS_LEFT: Final = 6
RESCALE: Final = 7  # the scales show a forgotten sample
START_OVER: Final = 8  # so does all that was learned

DRAW_ALL_UNTIL: Final = 1024
# A sample's old window serves if it has this share of the present one's samples, or this many.
ENOUGH_SHARE: Final = 0.25
ENOUGH: Final = 2048
# An average of fewer samples than this gives each of them away.
FEW: Final = 16
# Starting over holds up answers, for about a second at this size. A larger model only fades.
MAX_RELEARNED: Final = 8192
# What a sample taught has faded after so many others, and is not worth taking back.
MAX_RETRACTED_AGE: Final = 20_000
# A large table misses the cache, so slots are asked for this many events, or evictions, early.
_AHEAD: Final = 8


@inline
def _plan(
    probes: SearchBatch,
    at: int,
    scalars: Array,
    vectors: Array,
    tally: Array,
    span: tuple[int, int],
) -> None:
    copy_row(scalars, probes.scalars[at])
    copy_row(vectors, probes.vectors[at])
    plan = probes.plan[at]
    plan[FROM], plan[UNTIL], plan[TICK], plan[OLDEST] = span[0], span[1], tally[TICKS], tally[LO]
    plan[DEAD] = tally[HI] - tally[LO] - tally[LIVE]
    plan[SLOT], plan[TEACHES], plan[TARGETS], plan[OWN] = NONE, NONE, 0, NONE
    plan[LEARNED_SO_FAR], plan[RETRACTS], plan[LAST] = tally[LEARNED_COUNT], NONE, tally[HI] - 1


@kernel
def plan_newest(rows: WindowColumns, tally: Array, probes: SearchBatch) -> None:
    """Make the first probe a search for the neighbors of the newest sample."""
    row = tally[HI] - 1 - rows.base
    _plan(probes, 0, rows.scalars[row], rows.vectors[row], tally, (tally[LO], tally[HI]))
    probes.plan[0, OWN] = tally[HI] - 1


@inline
def _first_seen_at(rows: WindowColumns, books: Books, time: float) -> int:
    """The oldest sample that a query with this `time` sees."""
    lo: int = books.tally[LO]
    if books.max_age == np.inf:
        return lo
    return first_since(rows, lo, books.tally[HI], time - books.max_age)


@inline
def _live_from(rows: WindowColumns, tally: Array, first: int) -> int:
    live: int = tally[LIVE] - (first - tally[LO])
    for seq in range(tally[LO], first if tally[LIVE] < tally[HI] - tally[LO] else 0):
        live += rows.stamps[seq - rows.base, DIED] != ALIVE
    return live


@inline
def _same(first: Array, second: Array) -> bool:
    for at in range(len(first)):
        if first[at] != second[at] and not (math.isnan(first[at]) and math.isnan(second[at])):
            return False
    return True


@inline
def is_drawn(seq: int, one_in: int) -> bool:
    """Picks every early sample, then one in a power of two, out of step with any cycle."""
    return seq < DRAW_ALL_UNTIL or (mix(seq) >> 8) & (one_in - 1) == 0


@helper
def _plan_teaching(
    rows: WindowColumns, books: Books, probes: SearchBatch, count: int, targets: int, own: int
) -> int:
    """Plan a probe for the sample being added, if it is to teach. Return the new count."""
    tally = books.tally
    seq, row = tally[HI], tally[HI] - rows.base
    if not is_drawn(seq, tally[TEACH_EVERY]):
        return count
    scalars, vectors, time = rows.scalars[row], rows.vectors[row], rows.times[row, SCORED_AT]
    lo = _first_seen_at(rows, books, time)
    until = known_by(rows, lo, seq, time)
    late_by = seq - until
    if until - lo < min(ENOUGH_SHARE * (seq - lo), ENOUGH):
        # A young model's first labels were asked about before it knew anything, which is no fault.
        tally[UNTUNED] += tally[LEARNED_COUNT] - tally[FORGOTTEN] > tally[LIVE]
        until = (lo + seq) // 2
    last = probes.plan[count - 1]
    # A label straight after its own query needs no second search.
    if not (
        count
        and last[TICK] == tally[TICKS]
        and last[TEACHES] == last[RETRACTS] == NONE
        and (last[FROM], last[UNTIL]) == (lo, until)
        and last[OWN] == own
        and _same(probes.scalars[count - 1], scalars)
        and _same(probes.vectors[count - 1], vectors)
    ):
        _plan(probes, count, scalars, vectors, tally, (lo, until))
        probes.plan[count, OWN] = own
        count += 1
    probes.plan[count - 1, TEACHES], probes.plan[count - 1, TARGETS] = seq, targets
    probes.plan[count - 1, LATE_BY], probes.plan[count - 1, LAST] = late_by, seq
    return count


@helper
def _plan_retraction(
    rows: WindowColumns, books: Books, probes: SearchBatch, count: int, old: int, new: int
) -> int:
    """Plan a probe for the labels that sample `old` had and `new` has not. Return the new count.

    `new` is the sample that corrects it, or NONE if it was forgotten.
    """
    tally, row, targets = books.tally, old - rows.base, 0
    for target in range(rows.labels.shape[1]):
        label = rows.labels[row, target]
        stands = new != NONE and rows.labels[new - rows.base, target] == label
        targets |= (label == label and not stands) << target
    if not targets or tally[HI] - old > MAX_RETRACTED_AGE or not tally[LIVE]:
        return count
    lo = until = tally[LO]
    # Only a correction needs the neighbors, and only in a model that every label teaches.
    if new != NONE and tally[TEACH_EVERY] == 1:
        until = max(known_by(rows, lo, max(old, lo), rows.times[row, SCORED_AT]), (lo + old) // 2)
    _plan(probes, count, rows.scalars[row], rows.vectors[row], tally, (lo, until))
    plan = probes.plan[count]
    plan[RETRACTS], plan[TARGETS], plan[OWN] = old, targets, new
    return count + 1


@inline
def _draft(rows: WindowColumns, events: Events, at: int, row: int, earlier: int) -> int:
    """Complete a free row that has an event's labels. Return a bit for each that is news.

    `earlier` is the row of the sample with the same id, or negative. The result is NONE where the
    event changes nothing.
    """
    amends = events.marks[at, ROLE] == OUTCOME or (earlier >= 0 and not has_features(events, at))
    copy_row(rows.scalars[earlier] if amends else events.scalars[at], rows.scalars[row])
    copy_row(rows.vectors[earlier] if amends else events.vectors[at], rows.vectors[row])
    rows.times[row, KNOWN_AT] = events.times[at, KNOWN]
    rows.times[row, CLOCK_AT] = events.times[at, LABEL_CLOCK]
    rows.times[row, SCORED_AT] = (
        rows.times[earlier, SCORED_AT] if amends else events.times[at, TIME]
    )
    rows.stamps[row, KEY], rows.stamps[row, DIED] = events.marks[at, ID], ALIVE
    news = 0
    for target in range(rows.labels.shape[1]):
        label = rows.labels[row, target]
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
def _admit(rows: WindowColumns, books: Books, earlier: int) -> None:
    """Make the drafted sample part of the window, in place of sample `earlier` if there is one."""
    tally = books.tally
    tally[TICKS] += 1
    tally[LEARNED_COUNT if earlier == ABSENT else CORRECTED] += 1
    if earlier != ABSENT:
        withdraw(rows, books, earlier)
    enter(rows, books, tally[HI], 1)
    tally[HI] += 1


@helper
def _forget(rows: WindowColumns, books: Books, seq: int, clock: float) -> int:
    """Take a sample out of the window. Returns what else must be rid of it, or DONE."""
    tally = books.tally
    tally[TICKS] += 1
    tally[FORGOTTEN] += 1
    tally[ERASED] += 1
    withdraw(rows, books, seq)
    evict(rows, books, clock)
    is_mostly_erased = 2 * tally[ERASED] > tally[HI] and tally[LIVE] <= MAX_RELEARNED
    reason = RESCALE if has_rare_feature(rows, books, seq) else DONE
    return START_OVER if tally[LIVE] < FEW or is_mostly_erased else reason


@kernel
def apply(
    rows: WindowColumns,
    books: Books,
    events: Events,
    at: int,
    stop: int,
    probes: SearchBatch,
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
        role, key = events.marks[at, ROLE], events.marks[at, ID]
        clock = events.times[at, LABEL_CLOCK]
        if count + 2 > len(probes.plan):
            return PROBES_FULL, at, count, added, amends
        if role > ASK and not (
            tally[HI] - rows.base < len(rows.stamps)
            and tally[ENTRIES] + 1 + len(books.features) <= LOAD * len(books.table)
        ):
            return NEEDS_ROOM, at, count, added, amends
        if books.max_age < np.inf and role != ASK:
            evict(rows, books, clock)
        if tally[VACATED]:
            break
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
                first = _first_seen_at(rows, books, events.times[event, TIME])
                _plan(probes, count, scalars, vectors, tally, (first, tally[HI]))
                probes.plan[count, SLOT], probes.plan[count, OWN] = slot, lookup(books.table, key)
                count += 1
            if slot != NONE:
                flag_features(books, scalars, vectors, flags[slot])
                counts[slot, SIZE] = _live_from(rows, tally, probes.plan[count - 1, FROM])
                counts[slot, LEARNED] = tally[LEARNED_COUNT]
            if audited:
                tally[UNAUDITED] = 0
                return AUDIT, at, count, added, amends
            continue
        earlier = lookup(books.table, key)
        if role == FORGET:
            if earlier == ABSENT:
                continue
            reason = _forget(rows, books, earlier, clock)
            count = _plan_retraction(rows, books, probes, count, earlier, NONE)
            if reason != DONE:
                return reason, at, count, added, amends
            continue
        if earlier == ABSENT and role == OUTCOME:
            continue
        if earlier == ABSENT and events.times[event, MOMENT] < clock - books.max_age:
            tally[TOO_OLD] += 1
            continue
        row, earlier_row = tally[HI] - rows.base, NONE if earlier == ABSENT else earlier - rows.base
        if not find_slots(books.classes, events.labels[event], rows.labels[row]):
            return NEW_CLASS, event, count, added, amends
        news = _draft(rows, events, event, row, earlier_row)
        if news == NONE:
            continue
        if news:
            count = _plan_teaching(rows, books, probes, count, news, earlier)
        _admit(rows, books, earlier)
        evict(rows, books, clock)
        if earlier != ABSENT:
            count = _plan_retraction(rows, books, probes, count, earlier, tally[HI] - 1)
        sources[added] = event
        if role == OUTCOME:  # it may have no id of its own
            amends = True
            back = tally[HI] - 1 - earlier
            sources[added] = sources[added - back] if back <= added else -1 - earlier_row
        added += 1
        if tally[HI] == tally[NEXT_CUT]:
            return CUT, at, count, added, amends
    return CLASS_LEFT if tally[VACATED] else DONE, at, count, added, amends
