"""Looks at a sample of a file, and tells what each column holds."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np

from stream_knn.arrays import Array
from stream_knn.errors import UserError
from stream_knn.records.batch_ops import is_blank
from stream_knn.records.coercion import (
    PLACEHOLDERS,
    Category,
    CategoryText,
    Number,
    Vector,
    as_list,
)
from stream_knn.records.files.reader import open_source
from stream_knn.records.files.source import Source
from stream_knn.records.paths import locate, no_column
from stream_knn.records.times import DAY, Time, find_day_order

# The sample is spread evenly over the rows that are looked at.
_SAMPLE_ROWS: Final = 40_000
_SAMPLE_CELLS: Final = 2_000_000
_ROWS_LOOKED_AT: Final = 2_000_000
# A column of numbers or times may have this many different words for "unknown", or a few typos.
_MOST_PLACEHOLDERS: Final = 4
_TYPO_SHARE: Final = 0.1
# Enough values to see that a column is not of some kind, before reading all of it that way.
_GLIMPSE: Final = 200
_TIME_NAME: Final = re.compile(r"\b(time|timestamp|ts|date|datetime|epoch|at|on)$")
_REMARK: Final = re.compile(r"^[^\W\d]{2,} ")
_FARTHEST_DUE: Final = 3650 * DAY


@dataclass
class Profile:
    name: str
    content: Literal["number", "time", "text", "vector", "other"]
    values: Array
    """Numbers, seconds or category codes, with NaN where missing; for a vector, its first entry."""
    placeholders: list[str] = field(default_factory=list)
    size: int = 0
    """The length of a vector, or the usual number of words of a text."""

    def __post_init__(self) -> None:
        self.known = self.values[~np.isnan(self.values)]
        self.distinct = len(np.unique(self.known))
        self.whole = self.content == "number" and bool((self.known % 1 == 0).all())
        self.words = words_of(self.name)

    @property
    def unique(self) -> bool:
        return self.distinct == len(self.values)


def words_of(name: str) -> str:
    """A column's name as lowercase words, however it joins them."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name))).lower()


def profile_file(
    path: Path, targets: list[str]
) -> tuple[dict[str, Profile], list[str], bool | None]:
    """The columns, the targets as the file spells them, and whether its dates put the day first."""
    source = open_source(path, targets)
    places = {name: at for name, (at, rest) in locate(targets, source.names).items() if not rest}
    if absent := [name for name in targets if name not in places]:
        raise UserError(f"{path}: {no_column(absent, source.names)}")
    names = [name for name, count in Counter(source.names).items() if count == 1 and name]
    columns = _sample(source, names)
    if not columns[names[0]]:
        raise UserError(f"{path}: the file has no data rows")
    dates = [name for name in names if _is_date_column(columns[name])]
    parts = (chunk.columns for chunk in source.chunks(dates))
    day_first = find_day_order(parts, dates) if dates else None
    rule = Time(day_first=day_first)
    profiles = {name: _profile(name, column, rule) for name, column in columns.items()}
    return profiles, [source.names[at] for at in places.values()], day_first


def _sample(source: Source, names: list[str]) -> dict[str, list[Any]]:
    most = max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(names)), _GLIMPSE)
    columns: dict[str, list[Any]] = {name: [] for name in names}
    seen, step = 0, 1
    for chunk in source.chunks(names, numbers=names):
        rows = [at for at in range(-seen % step, chunk.size, step) if at not in chunk.faults]
        for name, column in columns.items():
            cells = as_list(chunk.columns[name])
            column += [cells[at] for at in rows]
        while len(columns[names[0]]) > most:
            columns, step = {name: column[::2] for name, column in columns.items()}, step * 2
        if (seen := seen + chunk.size) >= _ROWS_LOOKED_AT:
            break
    return columns


def _glimpse(column: list[Any]) -> list[Any]:
    """Some of the values that are neither blank nor a usual placeholder."""
    filled = [
        value
        for value in column
        if value is not None
        and not (isinstance(value, float) and value != value)
        and not (isinstance(value, str) and (not value or value.lower() in PLACEHOLDERS))
    ]
    return filled[:: len(filled) // _GLIMPSE + 1]


def _is_date_column(column: list[Any]) -> bool:
    glimpse = [value for value in _glimpse(column) if isinstance(value, str | date)]
    glimpse = [glimpse[at] for at in Number().many(glimpse)[1]]
    return any(
        len(Time(day_first=order).many(glimpse)[1]) < len(glimpse) / 2 for order in (True, False)
    )


def _profile(name: str, column: list[Any], time_rule: Time) -> Profile:
    glimpse = _glimpse(column)
    if size := _vector_size(glimpse):
        vectors, faults = Vector(size).many(column)
        if (words := _placeholders(column, faults)) is not None:
            return Profile(name, "vector", vectors[:, 0], words, size)
    if _is_date_column(column) or _TIME_NAME.search(words_of(name)):
        seconds, faults = time_rule.many(column)
        plausible = np.count_nonzero(seconds < time.time() + _FARTHEST_DUE) > 0
        if plausible and (words := _placeholders(column, faults)) is not None:
            return Profile(name, "time", seconds, words)
    if len(Number().many(glimpse)[1]) < len(glimpse) / 2:
        numbers, faults = Number().many(column)
        if (words := _placeholders(column, faults)) is not None:
            return Profile(name, "number", numbers, words)
    codes, faults = Category(lenient=True).many(column)
    if faults:
        return Profile(name, "other", codes)
    texts = CategoryText().many(column)[0]
    words = sorted(set(texts[np.isnan(codes) & ~is_blank(texts)]))
    length = int(np.median([len(str(value).split()) for value in glimpse] or [0]))
    return Profile(name, "text", codes, words, length)


def _vector_size(glimpse: list[Any]) -> int:
    first = glimpse[0] if glimpse else None
    if isinstance(first, str):
        return first.count(",") + 1 if first.startswith("[") else 0
    return len(first) if isinstance(first, list | np.ndarray) else 0


def _placeholders(column: list[Any], faults: dict[int, str]) -> list[str] | None:
    """The words that stand where a value should, or None if there are too many for that."""
    counts = Counter(str(column[row]) for row in faults)
    words = [word for word, _ in counts.most_common()]
    # A remark such as "see invoice 12" is a placeholder too, while "A12" suggests codes.
    single = [word for word in words if not _REMARK.search(word)]
    usual = [word for word in single if not any(map(str.isdigit, word))][:_MOST_PLACEHOLDERS]
    typos = sum(counts[word] for word in single if word not in usual)
    return words[:_MOST_PLACEHOLDERS] if typos <= _TYPO_SHARE * len(column) else None
