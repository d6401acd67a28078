"""Parquet files, in which the fields of a struct are read as columns with dotted names."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
from pyarrow import parquet

from stream_knn.arrays import Array
from stream_knn.records.files.source import CHUNK_BYTES, Chunk, file_errors
from stream_knn.records.paths import locate
from stream_knn.records.tables import table_columns

_MOST_ROWS: Final = 1 << 16


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with file_errors(path), parquet.ParquetFile(path) as file:
            self.names: list[str] = _flat(file.schema_arrow.empty_table()).column_names
            size, rows = path.stat().st_size, file.metadata.num_rows
        self._step = min(_MOST_ROWS, CHUNK_BYTES * rows // size + 1)

    def present(self, fields: Collection[str]) -> set[str]:
        return set(locate(fields, self.names))

    def chunks(self, fields: Collection[str], numbers: Collection[str] = ()) -> Iterator[Chunk]:
        with (
            file_errors(self._path),
            parquet.ParquetFile(self._path, buffer_size=CHUNK_BYTES, pre_buffer=False) as file,
        ):
            for rows in file.iter_batches(self._step):
                columns, _ = table_columns(_flat(pa.table(rows)), fields)
                yield Chunk(columns, len(rows), {}, partial(_records, rows))


def _flat(table: Any) -> Any:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _records(rows: Any, positions: Array) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = rows.take(positions).to_pylist()
    return records
