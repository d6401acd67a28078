"""CSV files, with any of the usual separators."""

import codecs
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from stream_knn.arrays import Array
from stream_knn.errors import UserError
from stream_knn.records.coercion import Faults, show
from stream_knn.records.files.csv_sniff import find_header
from stream_knn.records.files.number_formats import NumberFormats
from stream_knn.records.files.source import CHUNK_BYTES, Chunk, file_errors, open_bytes
from stream_knn.records.paths import locate
from stream_knn.records.tables import to_column

# The header is looked for in this much, which is enough for a few rows of the widest vectors.
_SNIFFED_BYTES: Final = 1 << 19
_TOTAL: Final = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class CsvFile:
    def __init__(self, path: Path, expected: Collection[str]) -> None:
        self._path = path
        with file_errors(path), open_bytes(path) as stream:
            start = stream.read(_SNIFFED_BYTES)
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
        header = find_header(io.StringIO(text, newline=""), expected)
        if header is None:
            raise UserError(f"{path}: the file is empty")
        self._header, self.names = header, header.names
        self._loose_quotes = '"' in text and f'{header.separator} "' in text
        self._header_only = len(start) < _SNIFFED_BYTES and len(start.splitlines()) <= header.lines

    def present(self, fields: Collection[str]) -> set[str]:
        return set(self._places(fields))

    def _places(self, fields: Collection[str]) -> dict[str, int]:
        return {field: at for field, (at, path) in locate(fields, self.names).items() if not path}

    def chunks(self, fields: Collection[str], numbers: Collection[str] = ()) -> Iterator[Chunk]:
        places, formats = self._places(fields), NumberFormats()
        with file_errors(self._path):
            for rows, faults in self._check_last_row(self._rows()):
                cells = {field: self._trim(rows.column(at)) for field, at in places.items()}
                cells |= formats.read({field: cells[field] for field in numbers if field in cells})
                columns = {field: to_column(column, field) for field, column in cells.items()}
                yield Chunk(columns, len(rows), faults, partial(self._records, rows))

    def _trim(self, column: Any) -> Any:
        column = pc.utf8_trim_whitespace(column)
        if self._loose_quotes:  # After a space, a quote does not count as one.
            column = pc.replace_substring_regex(column, '^"(.*)"$', r"\1")
        return column

    def _records(self, rows: Any, positions: Array) -> list[dict[str, Any]]:
        cells = [self._trim(column).to_pylist() for column in rows.take(positions).columns]
        return [dict(zip(self.names, row, strict=True)) for row in zip(*cells, strict=True)]

    def _rows(self) -> Iterator[tuple[Any, Faults]]:
        """The data rows as text. One with the wrong number of cells is blank, and has a fault."""
        if self._header_only:
            return
        ragged: deque[tuple[int, int]] = deque()  # Position among the lines, and cells; 0 if blank.
        names = [str(at) for at in range(len(self.names))]
        unclosed: list[str] = []

        def set_aside(row: Any) -> str:
            if row.text.count('"') % 2 and len(row.text.splitlines()) > 1:
                unclosed.append(row.text)
            filled = row.text.replace(self._header.separator, "").strip()
            ragged.append((row.number - self._header.lines - 1, row.actual_columns * bool(filled)))
            return "skip"

        with open_bytes(self._path) as stream:
            reader = csv.open_csv(
                stream,
                csv.ReadOptions(
                    use_threads=False,
                    block_size=CHUNK_BYTES,
                    skip_rows=self._header.lines,
                    column_names=names,
                ),
                csv.ParseOptions(
                    delimiter=self._header.separator,
                    newlines_in_values=True,
                    invalid_row_handler=set_aside,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    strings_can_be_null=True,
                    null_values=[""],
                ),
            )
            done = 0
            for rows in reader:
                rows, faults = _restore_ragged(rows, ragged, done)
                done += len(rows)
                yield _drop_blank(rows, faults)
            if ragged:
                nothing = pa.RecordBatch.from_pylist([], reader.schema)
                yield _drop_blank(*_restore_ragged(nothing, ragged, done))
        if unclosed:
            raise self._unclosed(unclosed[0])

    def _unclosed(self, text: str) -> UserError:
        start = show(text.splitlines()[0])
        return UserError(
            f"{self._path}: a quote at {start} is not closed, and hides the rows after it"
        )

    def _check_last_row(self, parts: Iterator[tuple[Any, Faults]]) -> Iterator[tuple[Any, Faults]]:
        """Catch a last row that holds totals, or whose open quote has swallowed other rows."""
        last = None
        for part in parts:
            if len(part[0]):
                if last:
                    yield last
                last = part
        if last is None:
            return
        rows, faults = last
        label, end = (rows.column(at)[-1].as_py() or "" for at in (0, rows.num_columns - 1))
        hidden = [line.count(self._header.separator) + 1 for line in end.splitlines()[1:]]
        if hidden and set(hidden) == {rows.num_columns}:
            raise self._unclosed(end)
        if _TOTAL.fullmatch(label.strip()) and pc.equal(rows.column(0), label).sum().as_py() == 1:
            faults[len(rows) - 1] = "the row holds totals, not a record"
        yield rows, faults


def _restore_ragged(rows: Any, ragged: deque[tuple[int, int]], done: int) -> tuple[Any, Faults]:
    """Put a blank row where each ragged one was, so that later rows keep their numbers."""
    gaps: list[int] = []
    faults = Faults()
    while ragged and ragged[0][0] <= done + len(rows) + len(gaps):
        position, cells = ragged.popleft()
        gaps.append(position - done)
        if cells:
            faults[position - done] = f"expected {rows.num_columns} cells, found {cells}"
    if not gaps:
        return rows, faults
    missing = np.zeros(len(rows) + len(gaps), bool)
    missing[gaps] = True
    return rows.take(pa.array(np.cumsum(~missing) - 1, mask=missing)), faults


def _drop_blank(rows: Any, faults: Faults) -> tuple[Any, Faults]:
    keep = np.zeros(len(rows), bool)
    keep[list(faults)] = True
    for column in rows.columns:
        keep |= pc.invert(pc.utf8_is_space(column)).fill_null(False).to_numpy(zero_copy_only=False)
        if keep.all():
            return rows, faults
    kept_before = np.cumsum(keep) - 1
    return rows.filter(keep), {int(kept_before[at]): cause for at, cause in faults.items()}
