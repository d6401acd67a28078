"""The rule that turns a time, however it is spelled, into seconds since the epoch."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import chain
from math import nan
from typing import Any, Final
from zoneinfo import ZoneInfo

import numpy as np

from stream_knn.arrays import Array
from stream_knn.errors import ConfigError, UserError
from stream_knn.records.coercion import (
    UNREADABLE,
    Coercer,
    Column,
    Transformed,
    as_floats,
    as_list,
    show,
)

DAY: Final = 86400.0
_EPOCH: Final = datetime(1970, 1, 1)
_YEAR_1980: Final = 315532800.0
# Every zone can express the times between these.
_YEAR_2, _YEAR_9999 = -62104060800.0, 253370764800.0
# An epoch from this size on is in the next smaller unit.
# As seconds this is the year 5138, and as milliseconds 1973, so the units cannot be confused.
_NEXT_UNIT: Final = 1e11
_PER_SECOND: Final = {"epoch_s": 1.0, "epoch_ms": 1e3, "epoch_us": 1e6, "epoch_ns": 1e9}
# With "epoch_d", numbers below this count days. Larger ones keep their meaning, as in Debezium.
_MAX_DAYS: Final = 3e6
# The years 1980 to 2100, in the days that spreadsheets count.
_SERIAL_DATES: Final = (29220, 73051)
_LONGEST_TIME: Final = 64  # characters; no real spelling comes near it
# Two-digit years from this one are in the 1900s, as in POSIX.
_PIVOT: Final = 69

_MONTHS: Final = (
    "january february march april may june july august september october november december"
)
_MONTH: Final = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, None)
}
_SPELLED: Final = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?P<mark>[-/. ]) ?(?P<b>\d\d?|[a-z]{3,9})[-/., ] ?(?P<c>\d{1,4})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?|z)?"
)
_EITHER_ORDER: Final = re.compile(r"\s*(\d\d?)[-/ ](\d\d?)[-/ ]\d\d")


class Time(Coercer):
    """`formats` are `fields.time_formats`. `day_first` is the order that a file's dates show."""

    def __init__(self, formats: Sequence[str] = (), day_first: bool | None = None) -> None:
        self._patterns = [each for each in formats if "%" in each]
        for name in formats:
            if name not in (*self._patterns, *_PER_SECOND, "epoch_d"):
                raise ConfigError(
                    f'fields.time_formats has {name!r}: write a pattern such as "%d/%m/%Y", '
                    f"or one of epoch_d, {', '.join(_PER_SECOND)}"
                )
        self._per_second = next(
            (_PER_SECOND[name] for name in formats if name in _PER_SECOND), None
        )
        self._days = "epoch_d" in formats
        stated = [each[1] == "d" for each in self._patterns if each[:2] in ("%d", "%m")]
        self.day_first = stated[0] if stated else day_first

    def one(self, value: Any) -> float:
        if value is None:
            return nan
        try:
            if isinstance(value, str):
                value = self._parse(value.strip())
            elif isinstance(value, np.datetime64):
                value = value.astype("M8[us]").item() or nan
            if isinstance(value, datetime):
                return (value - _EPOCH).total_seconds() if not value.tzinfo else value.timestamp()
            if isinstance(value, date):
                return (value - _EPOCH.date()).total_seconds()
            return self._from_epoch(value)
        except TypeError, OverflowError:
            raise ValueError(f"{show(value)} is not a time") from None

    def _parse(self, text: str) -> datetime | float:
        if len(text) > _LONGEST_TIME:
            raise TypeError
        for pattern in self._patterns:
            with suppress(ValueError, re.error):
                return datetime.strptime(text, pattern)
        # Without this guard, 13 digits of milliseconds could pass for a compact ISO date.
        if text[4:5] == "-" or text[8:9] == "T":
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        if match := _SPELLED.fullmatch(text.lower()):
            return self._from_parts(match, text)
        try:
            return float(text or nan)
        except ValueError:
            raise TypeError from None

    def _from_parts(self, match: re.Match[str], text: str) -> datetime:
        year, month, day = self._order(match, text)
        hour = int(match["hour"] or 0)
        if match["half"]:
            hour = hour % 12 + (12 if match["half"] == "pm" else 0)
        if len(year) == 2:
            year = ("19" if int(year) >= _PIVOT else "20") + year
        clock = f"{hour:02}{match['rest'] or ''}{match['offset'] or ''}"
        try:
            return datetime.fromisoformat(
                f"{year}-{_MONTH.get(month, month):0>2}-{day:0>2}T{clock}"
            )
        except ValueError:
            raise TypeError from None

    def _order(self, match: re.Match[str], text: str) -> tuple[str, str, str]:
        """The year, month and day among a date's three parts."""
        first, second, third = match.group("a", "b", "c")
        if first.isalpha():
            return third, first, second
        if len(first) > 2:
            return first, second, third
        if second.isalpha():
            return third, second, first
        day_first = True if match["mark"] == "." and self.day_first is None else self.day_first
        if day_first is None:
            if int(first) != int(second) and max(int(first), int(second)) <= 12:
                raise ValueError(_ambiguous(text))
            day_first = int(first) > 12
        return (third, second, first) if day_first else (third, first, second)

    def _from_epoch(self, value: Any) -> float:
        number = float(value)
        if self._days and abs(number) < _MAX_DAYS:
            return number * DAY
        per_second = self._per_second or next(
            (each for each in _PER_SECOND.values() if number < _NEXT_UNIT * each), 1.0
        )
        seconds = number / per_second
        if isinstance(value, bool | bytes) or seconds < _YEAR_2 or seconds > _YEAR_9999:
            raise TypeError
        if seconds < _YEAR_1980 and not self._per_second:
            serial = _SERIAL_DATES[0] < number < _SERIAL_DATES[1]
            remedy = "export a spreadsheet's serial dates as dates" if serial else "write ISO 8601"
            raise ValueError(
                f"{number:.15g} is before 1980 as an epoch; {remedy}, or name the unit with "
                'fields.time_formats = ["epoch_s"]'
            )
        return seconds

    def _quick(self, column: Column) -> Array:
        if isinstance(column, np.ndarray) and column.dtype.kind == "M":
            return np.where(np.isnat(column), nan, column.astype("M8[us]").astype(np.int64) / 1e6)
        column = as_list(column)
        if column and not self._patterns:
            with suppress(*UNREADABLE):
                return (
                    self._quick_iso(column) if isinstance(column[0], str) else self._epochs(column)
                )
        return self._by_value(column, set(column))

    def _quick_iso(self, column: Sequence[Any]) -> Array:
        parse, starts = datetime.fromisoformat, str.startswith
        moments = [None if t is None else parse(t if starts(t, "-", 4) else "") for t in column]
        epoch = _EPOCH.replace(tzinfo=UTC) if moments[0] and moments[0].tzinfo else _EPOCH
        return self._array([(each - epoch).total_seconds() if each else nan for each in moments])

    def _epochs(self, column: Sequence[Any]) -> Array:
        """Numbers that are all in one unit, which their two extremes then show."""
        if self._days or not set(map(type, column)) <= {int, float, type(None)}:
            raise TypeError
        numbers = as_floats(column)
        ends = [np.fmin.reduce(numbers), np.fmax.reduce(numbers)]
        seconds = [self._from_epoch(end) for end in ends]
        for per_second in _PER_SECOND.values():
            if [end / per_second for end in ends] == seconds:
                return numbers / per_second
        raise TypeError


def calendar(time: Time, zone: str | None, part: Callable[[datetime], float]) -> Coercer:
    """The rule that reads some part of a time, such as its weekday, in a zone."""
    tz = ZoneInfo(zone) if zone else UTC

    def local(seconds: float) -> float:
        in_range = _YEAR_2 <= seconds <= _YEAR_9999
        return part(datetime.fromtimestamp(seconds, tz)) if in_range else nan

    return Transformed(time, local)


def find_day_order(parts: Iterable[Mapping[str, Column]], fields: Collection[str]) -> bool | None:
    """Whether dates such as 03/04/2024 have the day first, as shown by any that reads one way.

    Reads on through the parts of a table only while it is in doubt, and raises if it stays so.
    """
    doubt = None
    for columns in parts:
        for field in sorted(columns.keys() & fields):
            for value in _numeric_dates(columns[field]):
                if match := _EITHER_ORDER.match(value):
                    first, second = int(match[1]), int(match[2])
                    if (first > 12) != (second > 12):
                        return first > 12
                    if first != second and first <= 12:
                        doubt = doubt or f"{field}: {_ambiguous(value)}"
        if doubt is None:
            return None
    if doubt:
        raise UserError(doubt)
    return None


def _numeric_dates(column: Column) -> Iterable[str]:
    """A column's text, unless its first date shows that it is spelled some other way."""
    if isinstance(column, np.ndarray) and column.dtype.kind not in "OUT":
        return ()
    dates = (value for value in column if isinstance(value, str) and value.lstrip()[:1].isdigit())
    first = next(dates, "")
    return chain([first], dates) if _EITHER_ORDER.match(first) else ()


def _ambiguous(text: str) -> str:
    return (
        f"{show(text)} is ambiguous, as the day or the month could come first; "
        'set fields.time_formats = ["%d/%m/%Y"] or ["%m/%d/%Y"]'
    )
