"""Unfolds a record into the events that it tells of: its query, its milestones and its end.

- A record's events are in the order of their times, but its own update or end comes last.
- A milestone that is not before the item's end is left out, since a closed item takes no update.
- One that is before the query stays where it is, and waits for the query as any update does.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import CANCEL, HOLD, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.records.batch_ops import clear_labels, has_label
from stream_knn.records.coercion import Column, Faults
from stream_knn.records.conversion import MAX_AHEAD, holds_any, read_column
from stream_knn.records.filters import ITEM, PROGRESS, SKIP
from stream_knn.records.item_events import has_features
from stream_knn.records.schema import WITH_MILESTONES, Reading, RecordSchema

NO_MILESTONE: Final = -1


class Unfolded(NamedTuple):
    batch: Batch
    sources: Array
    """int64: the record behind each event, ascending."""
    milestones: Array
    """int64: each event's position in `RecordSchema.milestones`, or NO_MILESTONE."""


def read_milestones(
    schema: RecordSchema, columns: Mapping[str, Column], roles: Array, now: Array | float
) -> tuple[Array, Faults]:
    """float64 [records, milestones]: when each was reached, or NaN. Call it before `convert`.

    It changes `roles`: a record that holds nothing but milestones is PROGRESS, and one that was
    PROGRESS but has none is SKIP.
    """
    reached, faults = np.empty((len(roles), len(schema.milestones))), Faults()
    if not schema.config.milestones:
        return reached, faults
    for at, each in enumerate(schema.milestones.values()):
        reached[:, at] = read_column(each, columns.get(each.field), roles, now + MAX_AHEAD, faults)
    reached[~np.isin(roles, list(WITH_MILESTONES))] = np.nan
    tells = ~np.isnan(reached).all(axis=1)
    tells[list(faults)] = True
    roles[(roles == PROGRESS) & ~tells] = SKIP
    for role in (QUERY, UPDATE, SAMPLE, OUTCOME):
        # What a filter calls a sample or an outcome is one, and is at fault if it has no label.
        if role <= UPDATE or role not in schema.filters.wanted:
            among = tells & (roles == role)
            roles[among & ~holds_any(_contents(schema, role), columns, among)] = PROGRESS
    return reached, faults


def _contents(schema: RecordSchema, role: int) -> list[Reading]:
    """The readings without which a record of this role says nothing of its own."""
    readings = [schema.readings[at] for at in schema.labels] if role > UPDATE else []
    if role != OUTCOME:
        readings += schema.feature_readings
    if role <= UPDATE:
        stages = {each.field for each in schema.milestones.values()}
        readings += [each for each in schema.starts if each.field not in stages]
    if role == UPDATE and schema.status_at is not None:
        readings.append(schema.readings[schema.status_at])
    return readings


def item_ends(batch: Batch, ends: Array, needs_time: bool) -> Array:
    """How each row of a table ends: as `ends` says, unless that takes a label that it lacks."""
    known = has_label(batch) & ~(np.isnan(batch.label_time) & needs_time)
    return np.where(known | (ends == CANCEL), ends, SKIP)


def unfold(
    schema: RecordSchema, batch: Batch, reached: Array, ends: Array | int = SKIP, opens: int = QUERY
) -> Unfolded:
    """The events of a batch's records. An ITEM `opens` in one role, and `ends` in another or SKIP.

    A sample with milestones is opened by a HOLD, since only an open item takes updates.
    """
    roles, items = batch.roles, batch.roles == ITEM
    first = np.where(items, opens, np.where(roles <= HOLD, roles, SKIP))
    last = np.where(items, ends, np.where((roles <= HOLD) | (roles == PROGRESS), SKIP, roles))
    # A canceled row of a table has only its first time in a field that all events share.
    ended_at = np.where(items & (last == CANCEL) & schema.shares_time, np.nan, batch.label_time)
    closes = (last == SAMPLE) | (last == OUTCOME) | (last == CANCEL)
    reached = np.where(closes[:, None] & (reached >= ended_at[:, None]), np.nan, reached)
    latest = np.fmax.reduce(reached, axis=1, initial=np.nan)
    if (samples := (roles == SAMPLE) & ~np.isnan(latest + batch.time)).any():
        first[samples & has_features(schema, batch)] = HOLD

    # Each record has a slot for its opening, one for each milestone, and one for its last event.
    slot_roles = np.column_stack([first, np.where(np.isnan(reached), SKIP, UPDATE), last])
    if schema.milestones:
        opened_at = np.fmax(batch.time, -np.inf)
        order = np.column_stack([opened_at, reached, np.full(len(batch), np.inf)])
        order = np.argsort(order, axis=1, kind="stable")
        sources, places = np.nonzero(np.take_along_axis(slot_roles, order, axis=1) != SKIP)
        slots = order[sources, places]
    else:
        sources, slots = np.nonzero(slot_roles != SKIP)
    events, is_last = batch.take(sources), slots > len(schema.milestones)
    events.roles[:] = slot_roles[sources, slots]
    milestones = np.where(is_last, NO_MILESTONE, slots - 1)

    events.label_time = np.where(is_last, ended_at[sources], np.nan)
    clear_labels(events, np.flatnonzero(~is_last | (events.roles == CANCEL)))
    # These happened no earlier than the last thing that their record knows of.
    undated = is_last & (events.roles != SAMPLE) & np.isnan(events.label_time)
    events.time = np.where(undated, np.fmax(events.time, latest[sources]), events.time)
    if events.statuses is not None:
        has_moved_on = ~np.isnan(latest[sources]) & (slots == 0)
        events.statuses[has_moved_on] = schema.opening_status
        events.statuses[events.roles > UPDATE] = None
        updates = np.flatnonzero(milestones != NO_MILESTONE)
        events.statuses[updates] = np.array(list(schema.milestones), object)[milestones[updates]]
        events.time[updates] = reached[sources[updates], milestones[updates]]
        events.values[updates], events.starts[updates] = np.nan, np.nan
    return Unfolded(events, sources, milestones)
