"""The first pass over a round's events: spells enter and leave, and searches are requested.

Who is whose neighbor rests only on features, so all of a round's searches can be made together.
What became of each spell is left to the second pass, which is in `forecast.py`.

An item has two lists of neighbors. One is from the *mature* spells, nearly all of which have
closed. The other is from the newer ones, or for the textbook model from them all. One list would
not do: where many items are alike, the nearest would be the newest, and all of those still open.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.events import EventHeader, Events
from stream_knn.engine.item_events import (
    ENDS,
    IS_CENSORED,
    IS_FORGOTTEN,
    MOVES,
    NOTHING,
    OPENS,
    ItemEvent,
)
from stream_knn.engine.survival.spells import Spell, SpellColumns, SurvivalStatus, write_point
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE, copy_row, is_same
from stream_knn.jit.compile import Plain, helper, inline, kernel, spliced
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, mix_bits, put, remove
from stream_knn.prediction import BY_TIMER
from stream_knn.structs import Struct, Structs
from stream_knn.window import ALIVE, WindowColumns

# Why `admit_spells` returned.
ROUND_OVER: Final = 0
WINDOW_FULL: Final = 1
REVIEW: Final = 2
EMPTIED: Final = 3

_BLANK_SPELL: Final = Spell.new()


class Plan(Struct):
    """What the second pass needs to know of the window as it stood at one event."""

    lo: int
    hi: int
    mature: int
    ends: int
    """Before the event's own spell entered."""
    latest: int
    """The item's newest spell before the event, or NONE."""
    is_dropped: bool
    """Whether that spell, and those before it, leave the window."""
    own: int
    """The spell that the event begins, or NONE."""
    search: int
    """The first of its two searches, or NONE."""


@inline
def list_range(plan: Plan, is_mature: bool, is_adaptive: bool) -> tuple[int, int]:
    """The spells from which one of an item's two lists is drawn."""
    if is_mature:
        return plan.lo, plan.mature
    return plan.mature if is_adaptive else plan.lo, plan.hi


@spliced
def _request_lists(
    status: SurvivalStatus, plan: Plan, searches: SearchBatch, vector: Array, is_adaptive: bool
) -> None:
    """The point is already that of the first search."""
    copy_row(searches.scalars[plan.search], searches.scalars[plan.search + 1])
    for which in range(2):
        request = searches.requests[plan.search + which]
        copy_row(vector, searches.vectors[plan.search + which])
        request.start, request.stop = list_range(plan, which == 1, is_adaptive)
        request.version, request.has_dead = status.version, status.hi - status.lo > status.live
        request.oldest, request.exclude_seq = status.lo, NONE


@inline
def _is_kept(status: SurvivalStatus, id_hash: int) -> bool:
    return (mix_bits(id_hash) >> 11 & 2**52 - 1) < status.kept_share * 2**52


@helper
def _drop(samples: WindowColumns, columns: SpellColumns, table: HashMap, seq: int) -> None:
    """Take an item's spells out of the window, from its newest."""
    status = columns.status[0]
    status.version += 1
    remove(table, samples.headers[seq - samples.base].id_hash)
    while seq >= status.lo:
        header = samples.headers[seq - samples.base]
        status.live -= header.died_at == ALIVE
        header.died_at = min(header.died_at, status.version)
        seq = columns.spells[seq - samples.base].previous


@spliced
def _append(
    samples: WindowColumns,
    columns: SpellColumns,
    table: HashMap,
    event: EventHeader,
    item: ItemEvent,
    previous: int,
) -> None:
    """Complete the next row, which has its point, and evict the oldest if there is no room."""
    status = columns.status[0]
    row = status.hi - samples.base
    columns.spells[row] = _BLANK_SPELL[0]
    header, spell = samples.headers[row], columns.spells[row]
    header.id_hash, header.died_at, header.time = event.id_hash, ALIVE, item.began
    header.known_at = header.label_clock = event.label_clock
    spell.entered, spell.stage, spell.previous = item.entered, item.stage, previous
    spell.stands_for = 1 / status.kept_share
    put(table, event.id_hash, status.hi)
    status.hi += 1
    status.live += 1
    if status.hi - status.lo > status.size:
        oldest = samples.headers[status.lo - samples.base]
        status.live -= oldest.died_at == ALIVE
        if oldest.died_at == ALIVE and lookup(table, oldest.id_hash) == status.lo:
            remove(table, oldest.id_hash)
        status.lo += 1


@kernel
def index_spells(samples: WindowColumns, status: Structs[SurvivalStatus], table: HashMap) -> None:
    """Fill an empty map from each id to its newest spell."""
    for seq in range(status[0].lo, status[0].hi):
        if samples.headers[seq - samples.base].died_at == ALIVE:
            put(table, samples.headers[seq - samples.base].id_hash, seq)


@kernel
def admit_spells(
    window: Plain[WindowColumns],
    kept: Plain[SpellColumns],
    table: HashMap,
    given: tuple[Plain[Events], Structs[ItemEvent]],
    span: tuple[int, int],
    batch: Plain[SearchBatch],
    plans: Structs[Plan],
    is_adaptive: bool,
) -> tuple[int, int, int]:
    """Write a plan for each event from the start of `span`, until Python is needed.

    Returns why it stopped, the next event, and the count of searches. `searches` has room for two
    for each plan.
    """
    samples, columns, searches = WindowColumns(*window), SpellColumns(*kept), SearchBatch(*batch)
    events, items, status, count = Events(*given[0]), given[1], columns.status[0], 0
    stop = min(span[1], span[0] + len(plans))
    for at in range(span[0], stop):
        event, item, plan = events.headers[at], items[at], plans[at - span[0]]
        action, row = item.action, status.hi - samples.base
        if action >= OPENS and row >= len(samples.headers):
            return WINDOW_FULL, at, count
        plan.lo, plan.hi, plan.mature = status.lo, status.hi, max(status.mature, status.lo)
        plan.own = plan.search = plan.latest = NONE
        plan.is_dropped, plan.ends = False, status.ends
        if action == NOTHING:
            continue
        plan.latest = lookup(table, event.id_hash)
        has_point, is_whole = not np.isnan(item.entered), action == ENDS and item.item_row == NONE
        is_changed = action <= MOVES and (action >= OPENS or item.has_new_features)
        if has_point and is_changed and status.ends:  # Until an end, a list can wait.
            plan.search, count = count, count + 2
            write_point(columns.sources, item, events.scalars[at], searches.scalars[plan.search])
            _request_lists(status, plan, searches, events.vectors[at], is_adaptive)
        if action < OPENS:
            continue

        enters = has_point and action <= MOVES
        if is_whole and item.has_new_features:
            item.entered = item.began
            enters = item.began <= item.time
        if enters:
            write_point(columns.sources, item, events.scalars[at], samples.scalars[row])
            copy_row(events.vectors[at], samples.vectors[row])
        if plan.latest != ABSENT:
            # An id that opens again is a new item. A model that has seen no end keeps no junk.
            is_junk = action == IS_CENSORED and event.trigger == BY_TIMER and not status.ends
            plan.is_dropped = action in (OPENS, IS_FORGOTTEN) or is_junk
            if is_whole and enters:  # a sample that corrects its features takes the old one's place
                old = plan.latest - samples.base
                enters = plan.is_dropped = columns.spells[old].previous == NONE and not (
                    is_same(samples.scalars[row], samples.scalars[old])
                    and is_same(samples.vectors[row], samples.vectors[old])
                    and item.began == samples.headers[old].time
                )
        if plan.is_dropped:
            _drop(samples, columns, table, plan.latest)
        if enters and _is_kept(status, event.id_hash):
            plan.own = status.hi
            _append(samples, columns, table, event, item, NONE if plan.is_dropped else plan.latest)

        is_end = action == ENDS and (plan.own if is_whole else plan.latest) != NONE
        status.ends += is_end and item.time == item.time
        if not (plan.own != NONE or plan.is_dropped or is_end):
            continue  # With keys, a model may be handed an event that is not its own.
        status.changes += 1
        if plan.is_dropped and not status.live:
            return EMPTIED, at + 1, count
        if action == IS_FORGOTTEN and plan.is_dropped and status.has_rare_values:
            status.next_refit = status.next_review = status.changes
        is_time = (
            status.changes >= status.early_review and event.label_clock > status.early_review_at
        )
        if (
            is_time
            or status.changes >= status.next_review
            or event.label_clock > status.next_expiry
        ):
            return REVIEW, at + 1, count
    return ROUND_OVER, stop, count
