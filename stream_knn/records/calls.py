"""Turns what a program hands to `Model` into events. The call, and then `[when]`, give the roles.

A call that predicts takes a record as a query, unless it matches `when.update` or `when.ask`. One
that learns takes it as a sample or an outcome, unless it is some other event of an item's life.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, DRY_QUERY, HOLD, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.errors import RecordError
from stream_knn.event_time import event_times
from stream_knn.records.batch_ops import is_blank, name_unnamed
from stream_knn.records.coercion import Column, Faults
from stream_knn.records.conversion import convert, holds_any, skip_unlabeled
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.filters import ITEM, SKIP
from stream_knn.records.milestones import item_ends, read_milestones, unfold
from stream_knn.records.paths import Record, lookup, no_column
from stream_knn.records.rejections import RejectionLog
from stream_knn.records.schema import ID_AT, RecordSchema
from stream_knn.records.tables import column_labels, table_columns

# What each call takes a record as, if it matches that role's filter. To learn, it only opens the
# item of a query, and passes over an ask.
PREDICTED_AS: Final = {UPDATE: UPDATE, ASK: ASK}
LEARNED_AS: Final = {UPDATE: UPDATE, CANCEL: CANCEL, QUERY: HOLD, ASK: SKIP}


class CallEvents(NamedTuple):
    batch: Batch
    sources: Array
    """int64: the record behind each event."""


def table_events(
    schema: RecordSchema, table: Any, role: int, default_id: Callable[[int], str]
) -> CallEvents:
    """A table's events, to predict as a QUERY or to learn as a SAMPLE.

    Raises RecordError if any row cannot be used. A row with nothing to learn gives no event.
    """
    columns, count = table_columns(table, _fields(schema))
    roles, ends = _roles(schema, columns, count, role)
    now, schema = time.time(), schema.with_day_order([columns])
    reached, unread = read_milestones(schema, columns, roles, now)
    absent = [field for field in schema.feature_fields if field not in columns]
    if absent and (not columns or np.isin(roles, (QUERY, HOLD, DRY_QUERY, SAMPLE, ITEM)).any()):
        raise RecordError(no_column(absent, column_labels(table)))
    learns = np.isin(roles, (SAMPLE, OUTCOME)).any() or (role == SAMPLE and not count)
    if learns and columns.keys().isdisjoint(schema.label_fields):
        raise RecordError(schema.no_label)
    batch, faults = _convert(schema, columns, roles, now)
    skip_unlabeled(schema, batch, faults)
    if faults := faults | unread:
        rejections = RejectionLog()
        rejections.add_all(faults)
        raise RecordError("; ".join(map(str, rejections.problems)))
    events = _events(schema, batch, reached, ends, default_id)
    return _in_event_order(events) if role == SAMPLE and schema.config.milestones else events


def record_events(
    schema: RecordSchema, record: Record, role: int, default_id: Callable[[int], str]
) -> CallEvents:
    """The same for one record, of any role. It is slower than `RowWriter`, but takes milestones."""
    values = {field: lookup(record, field) for field in _fields(schema)}
    columns = {field: [value] for field, value in values.items() if value is not None}
    roles, ends = _roles(schema, columns, 1, role)
    reached, unread = read_milestones(schema, columns, roles, now := time.time())
    batch, faults = _convert(schema, columns, roles, now)
    if faults := faults | unread:
        raise RecordError(faults[0])
    return _events(schema, batch, reached, ends, default_id)


def _fields(schema: RecordSchema) -> list[str]:
    return schema.fields + schema.filters.fields * schema.follows_items


def _roles(
    schema: RecordSchema, columns: Mapping[str, Column], count: int, role: int
) -> tuple[Array, Array]:
    """Each record's role and, should it be an ITEM, the role in which it may end."""
    config, filters, everyone = schema.config, schema.filters, np.ones(count, bool)
    roles, ends = np.full(count, role, np.uint8), np.full(count, OUTCOME, np.uint8)
    if role == SAMPLE and config.joins:
        readable = [each._replace(lenient=True) for each in schema.feature_readings]
        if config.milestones and not readable:  # Its features are all read off a row's times.
            readable = schema.starts
        roles[~holds_any(readable, columns, everyone)] = OUTCOME
    elif role == QUERY and config.joins:
        # Only the stages are read differently. Without any, `_convert` tells the two apart.
        roles[~holds_any([schema.readings[ID_AT]], columns, everyone & config.has_stages)] = (
            DRY_QUERY
        )
    if role not in (QUERY, SAMPLE) or not schema.follows_items:
        return roles, ends
    whole, matched = roles == SAMPLE, filters.winners(columns, count, filters.wanted, SKIP)
    if role == SAMPLE:  # With a label of its own, a record is more than the query that it matches.
        matched[holds_any(schema.own_labels, columns, matched == QUERY)] = SAMPLE
    for found, taken in (PREDICTED_AS if role == QUERY else LEARNED_AS).items():
        roles[matched == found] = taken
    if role == SAMPLE and config.milestones:
        roles[whole & ((roles == SAMPLE) | (roles == CANCEL))] = ITEM
        if (picks := filters.wanted.get(OUTCOME)) and picks.keys() <= columns.keys():
            ends[matched != OUTCOME] = SKIP
        ends[matched == CANCEL] = CANCEL
    return roles, ends


def _convert(
    schema: RecordSchema, columns: Mapping[str, Column], roles: Array, now: float
) -> tuple[Batch, Faults]:
    batch, faults = convert(schema, columns, np.where(roles == HOLD, QUERY, roles), now)
    batch.roles[:] = roles
    if (queries := roles == DRY_QUERY).any():
        batch.roles[queries] = np.where(is_blank(batch.ids[queries]), DRY_QUERY, QUERY)
    if batch.statuses is not None:
        batch.statuses[roles == ITEM] = schema.opening_status
    return batch, faults


def _events(
    schema: RecordSchema, batch: Batch, reached: Array, ends: Array, name: Callable[[int], str]
) -> CallEvents:
    rows = np.flatnonzero(batch.roles != SKIP)
    if len(rows) < len(batch):
        batch = batch.take(rows)
    name_unnamed(batch, name)
    if not schema.config.milestones:
        return CallEvents(batch, rows)
    ends = item_ends(batch, ends[rows], needs_time=schema.config.fields.label_time is not None)
    events, sources, _ = unfold(schema, batch, reached[rows], ends, opens=HOLD)
    return CallEvents(events, rows[sources])


def _in_event_order(events: CallEvents) -> CallEvents:
    """As a replay would take them, so that items that were open together are learned so."""
    batch, sources = events
    timed = not is_blank(event_times(batch)).any()
    order = np.argsort(EventOrder(timed).keys(batch, sources), kind="stable")
    return CallEvents(batch.take(order), sources[order])
