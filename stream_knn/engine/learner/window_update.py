"""Applies events to a window one at a time, and requests the searches that they call for.

The rules:
- A sample takes the next sequence number. One that repeats an id kills the earlier sample, unless
  they are identical. An outcome, or a sample with no features at all, does the same with the
  earlier sample's features.
- A query's search sees the window as it stands at that event, less what is too old for its `time`.
- A new label is *evaluated*: the model predicts it, and learns from its error. That search sees the
  window as it stood at the sample's `time`, less what has left since. If little of that is there,
  it sees the older half of the window instead. Each target of an item is evaluated once.
- A cancel withdraws the sample with its id, which the join had taken for late.
- A recent label that is corrected or forgotten is *retracted*: the model takes back what it taught.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, OUTCOME, SAMPLE
from stream_knn.engine.classes import find_slots
from stream_knn.engine.events import Event, Events, has_features
from stream_knn.engine.learner.time_search import first_since, known_by
from stream_knn.engine.learner.window_state import (
    LearnerStatus,
    WindowState,
    count_sample,
    evict,
    flag_features,
    has_rare_feature,
)
from stream_knn.index.search_batch import SearchBatch, SearchRequest
from stream_knn.jit.basics import NONE, copy_row, is_same
from stream_knn.jit.compile import Plain, helper, inline, kernel, spliced
from stream_knn.jit.hashmap import ABSENT, MAX_LOAD, expect, lookup, mix_bits
from stream_knn.prediction import PredictionCounts
from stream_knn.structs import Structs
from stream_knn.window import ALIVE, WindowColumns

# Why `apply_events` returned.
DONE: Final = 0
SEARCHES_FULL: Final = 1
REFRESH: Final = 2
AUDIT: Final = 3
NEEDS_ROOM: Final = 4
NEW_CLASS: Final = 5  # the next event has a class with no slot
CLASS_LEFT: Final = 6
RESCALE: Final = 7  # the scales show a forgotten sample
START_OVER: Final = 8  # so does all that was learned

# A model that evaluates only some of its samples still evaluates this many of the first.
_DRAW_ALL_UNTIL: Final = 1024
# A sample's old window serves if it has this share of the present one's samples, or this many.
_ENOUGH_SHARE: Final = 0.25
_ENOUGH: Final = 2048
# An average of fewer samples than this gives each of them away.
MIN_ANONYMOUS: Final = 16
# Starting over holds up answers, for about a second at this size. A larger model only fades.
_MAX_RELEARNED: Final = 8192
# What a sample taught has faded after so many others, and is not worth taking back.
_MAX_RETRACTED_AGE: Final = 20_000
# A large map misses the cache, so buckets are asked for this many events, or evictions, early.
_AHEAD: Final = 8


@helper
def _request(
    searches: SearchBatch, at: int, scalars: Array, vector: Array, status: LearnerStatus
) -> SearchRequest:
    """Request a search of the whole window for a point, with no purpose as yet."""
    copy_row(scalars, searches.scalars[at])
    copy_row(vector, searches.vectors[at])
    request = searches.requests[at]
    request.start, request.stop, request.version = status.lo, status.hi, status.version
    request.oldest, request.newest = status.lo, status.hi - 1
    request.has_dead, request.learned = status.hi - status.lo > status.live, status.counters.learned
    request.exclude_seq = request.answer = request.evaluates = request.retracts = NONE
    request.targets = 0
    return request


@kernel
def request_newest(samples: WindowColumns, state: WindowState, searches: SearchBatch) -> None:
    """Make the first search one for the neighbors of the newest sample."""
    status = state.status[0]
    row = status.hi - 1 - samples.base
    request = _request(searches, 0, samples.scalars[row], samples.vectors[row], status)
    request.exclude_seq = status.hi - 1


@inline
def _oldest_seen_at(samples: WindowColumns, status: LearnerStatus, time: float) -> int:
    """The oldest sample that a query with this `time` sees."""
    if status.max_age == np.inf:
        return status.lo
    lo, hi = status.lo - samples.base, status.hi - samples.base
    return samples.base + first_since(samples.headers, lo, hi, time - status.max_age)


@inline
def _known_by(samples: WindowColumns, lo: int, hi: int, time: float) -> int:
    return samples.base + known_by(samples.headers, lo - samples.base, hi - samples.base, time)


@inline
def is_drawn(seq: int, one_in: int) -> bool:
    """Picks every early sample, then one in a power of two, out of step with any cycle."""
    return seq < _DRAW_ALL_UNTIL or (mix_bits(seq) >> 8) & (one_in - 1) == 0


@spliced
def _request_answer(
    samples: WindowColumns, state: WindowState, searches: SearchBatch, count: int, query: Event
) -> None:
    status = state.status[0]
    request = _request(searches, count, query.scalars, query.vector, status)
    request.start = _oldest_seen_at(samples, status, query.header.time)
    request.answer = query.header.answer
    request.exclude_seq = lookup(state.table, query.header.id_hash)


@spliced
def _count_for(
    samples: WindowColumns, status: LearnerStatus, time: float, counts: PredictionCounts
) -> None:
    start = _oldest_seen_at(samples, status, time)
    counts.size, counts.learned = status.live - (start - status.lo), status.counters.learned
    for seq in range(status.lo, start if status.hi - status.lo > status.live else 0):
        counts.size += samples.headers[seq - samples.base].died_at != ALIVE


@spliced
def _request_evaluation(
    samples: WindowColumns, status: LearnerStatus, searches: SearchBatch, count: int, earlier: int
) -> int:
    """Request the search that evaluates the drafted sample. Returns the new count of searches."""
    seq, row, counters = status.hi, status.hi - samples.base, status.counters
    scalars, vector, time = samples.scalars[row], samples.vectors[row], samples.headers[row].time
    start = _oldest_seen_at(samples, status, time)
    stop = _known_by(samples, start, seq, time)
    late_by = seq - stop
    if stop - start < min(_ENOUGH_SHARE * (seq - start), _ENOUGH):
        # A young model's first labels were asked about before it knew anything, which is no fault.
        counters.untuned += counters.learned - counters.forgotten > status.live
        stop = (start + seq) // 2
    request = searches.requests[count - 1]
    # A label straight after its own query needs no second search.
    if not (
        count
        and request.version == status.version
        and request.evaluates == request.retracts == NONE
        and (request.start, request.stop, request.exclude_seq) == (start, stop, earlier)
        and is_same(searches.scalars[count - 1], scalars)
        and is_same(searches.vectors[count - 1], vector)
    ):
        request = _request(searches, count, scalars, vector, status)
        request.start, request.stop, request.exclude_seq = start, stop, earlier
        count += 1
    request.evaluates, request.newest, request.late_by = seq, seq, late_by
    return count


@spliced
def _request_retraction(
    samples: WindowColumns,
    status: LearnerStatus,
    searches: SearchBatch,
    count: int,
    old: int,
    new: int,
) -> bool:
    """Request the retraction of the labels that sample `old` had and `new` has not, if any.

    `new` is the sample that corrects it, or NONE if it was forgotten.
    """
    row, targets = old - samples.base, 0
    for target in range(samples.labels.shape[1]):
        label = samples.labels[row, target]
        stands = new != NONE and samples.labels[new - samples.base, target] == label
        targets |= (label == label and not stands) << target
    if not targets or status.hi - old > _MAX_RETRACTED_AGE or not status.live:
        return False
    request, lo = (
        _request(searches, count, samples.scalars[row], samples.vectors[row], status),
        status.lo,
    )
    request.retracts, request.correction, request.exclude_seq = old, new, new
    request.targets, request.stop = targets, lo
    # Only a correction needs the neighbors, and only in a model that evaluates every label.
    if new != NONE and status.evaluate_every == 1:
        known = _known_by(samples, lo, max(old, lo), samples.headers[row].time)
        request.stop = max(known, (lo + old) // 2)
    return True


@spliced
def _draft(samples: WindowColumns, event: Event, row: int, earlier: int) -> int:
    """Complete a free row that has an event's labels. Return a bit for each that is news.

    `earlier` is the row of the sample with the same id, or NONE. The result is NONE where the
    event changes nothing.
    """
    given, sample = event.header, samples.headers[row]
    is_new = earlier == NONE
    amends = given.role == OUTCOME or not (is_new or has_features(event.scalars, event.vector))
    copy_row(samples.scalars[earlier] if amends else event.scalars, samples.scalars[row])
    copy_row(samples.vectors[earlier] if amends else event.vector, samples.vectors[row])
    sample.id_hash, sample.died_at = given.id_hash, ALIVE
    sample.known_at, sample.label_clock = given.known_at, given.label_clock
    sample.time = samples.headers[earlier].time if amends else given.time
    news = 0
    for target in range(samples.labels.shape[1]):
        label = samples.labels[row, target]
        before = np.nan if is_new else samples.labels[earlier, target]
        samples.labels[row, target] = before if amends and label != label else label
        news |= (label == label and before != before) << target
    if is_new:
        return news if news else NONE
    repeats = (
        is_same(samples.labels[row], samples.labels[earlier])
        and is_same(samples.scalars[row], samples.scalars[earlier])
        and is_same(samples.vectors[row], samples.vectors[earlier])
    )
    return NONE if repeats else news


@spliced
def _after_forgetting(samples: WindowColumns, state: WindowState, row: int) -> int:
    """Count a forgotten sample. Returns what else must be rid of it, or DONE."""
    status = state.status[0]
    status.counters.forgotten += 1
    status.erased += 1
    is_mostly_erased = 2 * status.erased > status.hi and status.live <= _MAX_RELEARNED
    if status.live < MIN_ANONYMOUS or is_mostly_erased:
        return START_OVER
    is_rare = has_rare_feature(state.features, samples.scalars[row], samples.vectors[row])
    return RESCALE if is_rare else DONE


@kernel
def apply_events(
    window: Plain[WindowColumns],
    kept: Plain[WindowState],
    given: Plain[Events],
    span: tuple[int, int],
    batch: Plain[SearchBatch],
    output: tuple[Array, Structs[PredictionCounts]],
    id_sources: Array,
) -> tuple[int, int, int, int, bool]:
    """Apply the events in `span`, or until Python is needed, and begin the queries' `output`.

    Returns why it stopped, the next event, the counts of searches requested and of samples added,
    and whether any amends another. `id_sources` gets where each added sample's id is: an event or,
    for an amendment, the complement (`~`) of a row of the window.
    """
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    state, events = WindowState(*kept), Events(*given)
    status, (at, stop), (flags, counts) = state.status[0], span, output
    reason, count, added, amends = DONE, 0, 0, False
    while at < stop and reason == DONE:
        header = events.headers[at]
        event, role = Event(header, events.scalars[at], events.vectors[at]), header.role
        row = status.hi - samples.base
        if count + 2 > len(searches.requests):
            return SEARCHES_FULL, at, count, added, amends
        is_crowded = status.entries + 1 + len(state.features) > MAX_LOAD * len(state.table)
        if role > ASK and (is_crowded or row >= len(samples.headers)):
            return NEEDS_ROOM, at, count, added, amends
        if status.max_age < np.inf and role != ASK:
            evict(samples, state, header.label_clock)
        if status.has_vacated:
            break
        at += 1
        if at + _AHEAD < stop:
            expect(state.table, events.headers[at + _AHEAD].id_hash)
            if status.lo + _AHEAD < status.hi:
                expect(state.table, samples.headers[status.lo + _AHEAD - samples.base].id_hash)

        if role <= ASK:
            status.unaudited += role != ASK and status.audit_every > 0
            if role != ASK and 0 < status.audit_every <= status.unaudited:
                reason, status.unaudited = AUDIT, 0
            if (header.answer != NONE and header.is_searched) or reason == AUDIT:
                _request_answer(samples, state, searches, count, event)
                count += 1
            if header.answer != NONE:
                flag_features(state, event.scalars, event.vector, flags[header.answer])
                _count_for(samples, status, header.time, counts[header.answer])
            continue

        earlier = lookup(state.table, header.id_hash)
        is_new, earlier_row = (
            earlier == ABSENT,
            NONE if earlier == ABSENT else earlier - samples.base,
        )
        if is_new and role != SAMPLE:
            continue
        if is_new and header.happened_at < header.label_clock - status.max_age:
            status.counters.too_old += 1
            continue
        if role < CANCEL:
            if not find_slots(state.classes, events.labels[at - 1], samples.labels[row]):
                return NEW_CLASS, at - 1, count, added, amends
            news = _draft(samples, event, row, earlier_row)
            if news == NONE:
                continue
            if news and is_drawn(status.hi, status.evaluate_every):
                count = _request_evaluation(samples, status, searches, count, earlier)
                searches.requests[count - 1].targets = news

        # The earlier sample leaves the window, and the drafted one enters it.
        status.version += 1
        if not is_new:
            count_sample(samples, state, earlier, False)
            samples.headers[earlier_row].died_at = status.version
        if role < CANCEL:
            count_sample(samples, state, status.hi, True)
            status.counters.learned += is_new
            status.counters.corrected += not is_new
            id_sources[added], back = at - 1, status.hi - earlier
            if role == OUTCOME:  # it may have no id of its own
                amends = True
                id_sources[added] = id_sources[added - back] if back <= added else ~earlier_row
            added += 1
            status.hi += 1
            reason = REFRESH if status.hi == status.next_refresh else DONE
        evict(samples, state, header.label_clock)
        if not is_new:
            correction = status.hi - 1 if role < CANCEL else NONE
            count += _request_retraction(samples, status, searches, count, earlier, correction)
        status.counters.corrected += role == CANCEL
        if role == FORGET:
            reason = _after_forgetting(samples, state, earlier_row)
    return CLASS_LEFT if reason == DONE and status.has_vacated else reason, at, count, added, amends
