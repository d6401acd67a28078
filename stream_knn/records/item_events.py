"""Leaves in each row of a batch only what its role means to say.

Events of every role may come in the same fields: one `time` can be a query's time, an update's, and
the label of a deadline. The same steps serve whole columns and, with plain values, a single row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stream_knn.batch import ASK, CANCEL, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.records.batch_ops import clear_labels
from stream_knn.records.filters import ITEM
from stream_knn.records.schema import RecordSchema


def has_features(schema: RecordSchema, batch: Batch, at: int | slice = slice(None)) -> Any:
    """Whether each row describes its item. An hour that is read off its `time` does not."""
    values = batch.values[at]
    return ~np.isnan(values[..., schema.own_columns] if schema.own_columns else values).all(-1)


def fit_to_roles(
    schema: RecordSchema, batch: Batch, at: int | slice, roles: Any, rows: Callable[[Any], Any]
) -> None:
    """`rows` turns a condition on the rows `at` into an index of those that meet it."""
    label_time, asks = batch.label_time[at], roles == ASK
    later = rows(((roles == UPDATE) | asks) & (label_time == label_time))
    batch.time[later] = batch.label_time[later]
    batch.label_time[rows(roles <= ASK)] = np.nan
    clear_labels(batch, rows((roles != SAMPLE) & (roles != OUTCOME) & (roles != ITEM)))
    if batch.statuses is not None:
        batch.statuses[rows((roles != QUERY) & (roles != UPDATE) & (roles != ITEM))] = None
    if schema.shares_time:  # A row's own time cannot also be when it ended.
        for column, label in zip(batch.labels, schema.labels, strict=True):
            if schema.readings[label].field == schema.time_field:
                column[rows(roles == ITEM)] = np.nan
    has_event_features = 0 < len(schema.own_columns) < len(schema.config.features)
    if schema.moving_starts or has_event_features:
        by_id = asks & ~has_features(schema, batch, at)
        batch.values[rows(by_id)] = np.nan
        follows = (roles == UPDATE) | (roles == CANCEL) | ((roles == OUTCOME) & schema.shares_time)
        for target in schema.moving_starts:
            batch.starts[rows(follows | by_id), target] = np.nan
