"""Takes a config's fields out of a dict of arrays, or a pandas, Polars or Arrow table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stream_knn.errors import UserError
from stream_knn.records.coercion import Column
from stream_knn.records.paths import locate, lookup


def column_labels(table: Any) -> list[str]:
    return [str(label) for label in _labeled(table)[1]]


def _labeled(table: Any) -> tuple[Any, list[Any]]:
    """The table, with a named pandas index among its columns, and the labels of those."""
    if isinstance(table, Mapping):
        return table, list(table)
    if hasattr(type(table), "collect_schema") and hasattr(type(table), "collect"):  # a LazyFrame
        table = table.collect()
    if not hasattr(table, "columns"):
        raise UserError(
            "expected a dict of arrays, or a pandas, Polars or Arrow table, "
            f"got {type(table).__name__}"
        )
    levels = getattr(getattr(table, "index", None), "names", ())
    if index := [name for name in levels if name and name not in table.columns]:
        table = table.reset_index(index)
    return table, list(getattr(table, "column_names", table.columns))


def table_columns(table: Any, fields: Iterable[str]) -> tuple[dict[str, Column], int]:
    """The columns that the table has for these fields, and its number of rows."""
    table, labels = _labeled(table)
    columns: dict[str, Column] = {}
    for field, (at, path) in locate(fields, list(map(str, labels))).items():
        column = to_column(table[labels[at]], field)
        columns[field] = [lookup(each, path) for each in column] if path else column
    lengths = {field: len(column) for field, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(f"the columns differ in length: {lengths}")
    return columns, next(iter(lengths.values()), 0)


def to_column(series: Any, field: str) -> Column:
    if isinstance(series, np.ma.MaskedArray):
        series = series.tolist()
    if isinstance(series, range | list | tuple) or (isinstance(series, np.ndarray) and series.ndim):
        return series
    if hasattr(series, "iloc") and series.dtype == object:  # Arrow would refuse mixed types.
        mixed: Column = series.to_numpy(object, copy=True, na_value=None)
        return mixed
    import pyarrow as pa

    if hasattr(series, "iloc"):
        series = pa.array(series)
    elif hasattr(series, "to_arrow"):
        series = series.to_arrow()
    if isinstance(series, pa.ChunkedArray):
        series = series.combine_chunks()
    if not isinstance(series, pa.Array):
        raise UserError(f"{field}: expected a column of values, got {type(series).__name__}")
    if pa.types.is_dictionary(series.type):
        series = series.cast(series.type.value_type)
    # With a gap among them, NumPy would turn whole numbers into floats and round long ids.
    exact = pa.types.is_integer(series.type) and series.null_count
    column: Column = (
        series.to_pylist()
        if exact or pa.types.is_struct(series.type)
        else series.to_numpy(zero_copy_only=False)
    )
    return column
