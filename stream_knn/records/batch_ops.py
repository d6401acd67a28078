"""Small operations on a batch and its columns."""

from collections.abc import Callable, Sequence

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import Batch


def columns_of(batch: Batch) -> list[Array]:
    """Every array of a batch, in the order that `batch_of` takes."""
    fixed = [batch.roles, batch.ids, batch.time, batch.label_time, batch.values, batch.starts]
    return [*fixed, *batch.labels, *([] if batch.keys is None else [batch.keys])]


def batch_of(columns: Sequence[Array]) -> Batch:
    roles, ids, time, label_time, values, starts, *rest = columns
    targets = starts.shape[1]
    keys = rest[targets] if len(rest) > targets else None
    return Batch(roles, ids, keys, time, label_time, values, rest[:targets], starts, None)


def is_blank(column: Array) -> Array:
    """Where a column that has been read is absent. Text that is present is never empty."""
    if column.ndim > 1:  # A vector is missing as a whole.
        column = column[:, 0]
    blank: Array = ~column.astype(bool) if column.dtype == object else np.isnan(column)
    return blank


def has_label(batch: Batch) -> Array:
    labeled: Array = ~np.logical_and.reduce([is_blank(column) for column in batch.labels])
    return labeled


def name_unnamed(batch: Batch, default_id: Callable[[int], str], first: int = 0) -> None:
    """Give each record that has no id one made from its row, counting from `first`."""
    if not all(batch.ids.tolist()):
        rows = np.flatnonzero(is_blank(batch.ids))
        names = map(default_id, (first + rows).tolist())
        batch.ids[rows] = np.fromiter(names, object, len(rows))
