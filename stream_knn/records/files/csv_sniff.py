"""Finds the table in a delimited file: its separator, and its header under any title rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import Final, NamedTuple

from stream_knn.records.paths import fold

# Rows that show the separator, and how far down among them the header may be.
_SNIFFED_ROWS: Final = 200
_HEADER_ROWS: Final = 30
# A quoted cell may span lines.
_SNIFFED_LINES: Final = 10 * _SNIFFED_ROWS
_NUMBER: Final = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


class Header(NamedTuple):
    separator: str
    names: list[str]
    lines: int
    """The lines above the first data row."""


class _SplitLine(NamedTuple):
    cells: list[str]
    end: int
    """The number of its last line, from 1."""


def find_header(lines: Iterable[str], expected: Collection[str]) -> Header | None:
    """`expected` are names to recognize the header by. Gives None for a file with nothing in it."""
    lines = list(islice(lines, _SNIFFED_LINES))
    splits = {separator: _split(lines, separator) for separator in ",;\t|"}
    separator = max(splits, key=lambda each: _regularity(splits[each]))
    rows = splits[separator]
    if not _regularity(rows)[0] and _regularity(spaced := _split(lines, " "))[0] == len(rows):
        separator, rows = " ", spaced
    if not rows:
        return None
    width = _usual_width(rows)
    at = _header_position(rows, width, {fold(name) for name in expected})
    names, end = rows[at]
    if all(map(_NUMBER.fullmatch, names)) and not set(names) > set(expected):
        names, end = [""] * len(names), end - 1  # The file starts with its data.
    # A separator at the end of the header alone, or of all rows but the header, adds no column.
    if not any(names[width:]) and not any(any(row.cells[len(names) : width]) for row in rows):
        names = (names + [""] * width)[:width]
    return Header(separator, [name or f"column{n}" for n, name in enumerate(names, 1)], end)


def _split(lines: list[str], separator: str) -> list[_SplitLine]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):  # A cell too long for this module ends the sample.
        for cells in islice(reader, _SNIFFED_ROWS):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_SplitLine(cells, reader.line_num))
    return rows


def _usual_width(rows: list[_SplitLine]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _regularity(rows: list[_SplitLine]) -> tuple[int, int]:
    """How many rows a separator splits alike, and into how many cells."""
    width = _usual_width(rows)
    return (sum(len(row.cells) == width for row in rows), width) if width > 1 else (0, 0)


def _header_position(rows: list[_SplitLine], width: int, expected: set[str]) -> int:
    """The row with the most expected names; failing that, the first that names every column."""
    # The first column is left out, because an exported index has no name.
    used = [at for at in range(1, width) if any(any(row.cells[at : at + 1]) for row in rows)]

    def merit(position: int) -> tuple[int, bool]:
        cells = rows[position].cells
        full = len(cells) > max(used, default=0) and all(cells[at] for at in used)
        return len(expected.intersection(map(fold, cells))), full

    return max(range(min(len(rows), _HEADER_ROWS)), key=merit)
