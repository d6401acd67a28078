"""Small operations on a batch and its columns."""

from collections.abc import Callable, Sequence

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch


def columns_of(batch: Batch) -> list[Array]:
    """Every array of a batch, in the order that `batch_of` takes."""
    fixed = [batch.roles, batch.ids, batch.time, batch.label_time, batch.values, batch.starts]
    # Either of these may be None, so a column of no width stands in its place.
    nothing = np.empty((len(batch), 0))
    optional = [nothing if each is None else each for each in (batch.keys, batch.statuses)]
    return [*fixed, *optional, *batch.labels]


def batch_of(columns: Sequence[Array]) -> Batch:
    roles, ids, time, label_time, values, starts, *rest = columns
    keys, statuses = (each if each.ndim == 1 else None for each in rest[:2])
    return Batch(roles, ids, keys, time, label_time, values, rest[2:], starts, statuses)


def is_blank(column: Array) -> Array:
    """Where a column that has been read is absent. Text that is present is never empty."""
    if column.ndim > 1:  # A vector is missing as a whole.
        column = column[:, 0]
    blank: Array = ~column.astype(bool) if column.dtype == object else np.isnan(column)
    return blank


def has_label(batch: Batch) -> Array:
    labeled: Array = ~np.logical_and.reduce([is_blank(column) for column in batch.labels])
    return labeled


def clear_labels(batch: Batch, rows: Array | int | slice) -> None:
    for column in batch.labels:
        column[rows] = None if column.dtype == object else np.nan


def name_unnamed(batch: Batch, default_id: Callable[[int], str], first: int = 0) -> None:
    """Give each record that has no id one made from its row, counting from `first`."""
    if not all(batch.ids.tolist()):
        rows = np.flatnonzero(is_blank(batch.ids))
        names = map(default_id, (first + rows).tolist())
        batch.ids[rows] = np.fromiter(names, object, len(rows))
