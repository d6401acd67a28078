"""The rules that turn a field's values into numbers, text and vectors.

A rule is defined by its method `one`, which reads one value. Its method `_quick` is a shortcut that
gives the same results for a whole column at once, and raises if it cannot.
"""

import re
import reprlib
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import starmap
from math import nan
from typing import Any, Final
from uuid import UUID

import msgspec
import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import MAX_MAGNITUDE, category_code

Column = Sequence[Any] | Array
Faults = dict[int, str]
"""The cause for each row that cannot be used."""

# Ids, keys and classes are stored with each sample, so their length bounds the window's memory.
MAX_TEXT: Final = 256
# Categories are only hashed, so they may be as long as a URL.
MAX_CATEGORY: Final = 4096
# Classes, keys and categories repeat. This many are remembered for a field, more than most have.
CACHED_TEXTS: Final = 1024

UNREADABLE: Final = (ValueError, TypeError, OverflowError)
PLACEHOLDERS: Final = frozenset({"na", "n/a", "#n/a", "null", "\\n", "?", "-"})
_TRUTH: Final = {"true": 1.0, "false": 0.0}
_WHOLE: Final = re.compile(r"(-?\d+)\.0+")

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 2, 48, 48


def show(value: object) -> str:
    """A value as an error quotes it: short, with control characters escaped."""
    return _brief.repr(value.item() if isinstance(value, np.generic) else value)


def as_list(column: Column) -> Sequence[Any]:
    if not isinstance(column, np.ndarray):
        return column
    plain: list[Any] = (column.astype("M8[us]") if column.dtype.kind == "M" else column).tolist()
    return plain


def as_floats(column: Sequence[Any]) -> Array:
    """Each value as `float` reads it, and None as NaN."""
    read = np.empty(len(column))
    try:  # This is twice as quick as NumPy, but takes only numbers.
        struct.Struct(f"{len(column)}d").pack_into(read.data, 0, *column)
    except struct.error:
        return np.fromiter(column, np.float64, len(column))
    return read


class Coercer:
    """How one kind of field is read."""

    blank: Any = nan

    @property
    def plain(self) -> Coercer:
        """The rule that only reads the field, without computing anything from its value."""
        return self

    def one(self, value: Any) -> Any:
        """The value as the engine takes it, or `blank`. Raises ValueError with the cause."""
        raise NotImplementedError

    def _quick(self, column: Column) -> Array:
        raise NotImplementedError

    def _by_value(self, column: Sequence[Any], distinct: set[Any]) -> Array:
        read = {value: self.one(value) for value in distinct}
        return self._array(list(map(read.__getitem__, column)))

    def _array(self, entries: list[Any]) -> Array:
        return np.fromiter(entries, object if self.blank is None else np.float64, len(entries))

    def many(self, column: Column) -> tuple[Array, Faults]:
        """Read a column. What cannot be read is left blank, and its cause is given."""
        try:
            return self._quick(column), {}
        except UNREADABLE:
            entries, faults = [], {}
        for row, value in enumerate(as_list(column)):
            try:
                entries.append(self.one(value))
            except ValueError as error:
                entries.append(self.blank)
                faults[row] = str(error)
        return self._array(entries), faults


class Number(Coercer):
    def __init__(self, bound: float = MAX_MAGNITUDE, advice: str = "") -> None:
        self._bound, self._advice = bound, advice

    def one(self, value: Any) -> float:
        try:
            number = float(value)
        except UNREADABLE:
            number = self._unusual(value)
        if abs(number) > self._bound:
            raise ValueError(f"{show(value)} is not between -{self._bound:g} and {self._bound:g}")
        return number

    def _unusual(self, value: Any) -> float:
        if value is None:
            return nan
        if isinstance(value, str):
            word = value.strip().lower()
            if not word or word in _TRUTH:
                return _TRUTH.get(word, nan)
            if re.fullmatch(r"[+-]?\d{1,3},\d{3}", word):
                raise ValueError(
                    f"{show(value)} is ambiguous, as its comma could mark decimals or thousands; "
                    "write numbers with a decimal point and no grouping"
                )
        raise ValueError(f"{show(value)} is not a number{self._advice}")

    def _quick(self, column: Column) -> Array:
        if isinstance(column, np.ndarray) and column.dtype.kind in "fiub" and column.ndim == 1:
            read = column.astype(np.float64, copy=False)
        else:
            read = as_floats(as_list(column))
        if np.count_nonzero(np.abs(read) > self._bound):
            raise ValueError
        return read


class Transformed(Coercer):
    """A function of a number or time that is present. It may raise ValueError with a cause."""

    def __init__(self, rule: Coercer, function: Callable[[float], float]) -> None:
        self._rule, self._function = rule, function

    @property
    def plain(self) -> Coercer:
        return self._rule

    def one(self, value: Any) -> float:
        number = self._rule.one(value)
        return self._function(number) if number == number else nan

    def _quick(self, column: Column) -> Array:
        numbers = self._rule._quick(column).tolist()
        return self._array([self._function(each) if each == each else nan for each in numbers])


class Vector(Coercer):
    """A list of numbers, or in a text file its JSON. One with a gap is missing as a whole."""

    def __init__(self, size: int) -> None:
        self.blank, self._pack = np.full(size, nan), struct.Struct(f"{size}d").pack

    def one(self, value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = msgspec.json.decode(value, type=list[float | None])
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            if value is None or value != value or value == "":
                return self.blank
            raise ValueError(f"{show(value)} is not a list of {len(self.blank)} numbers")
        if not len(value):
            return self.blank
        if len(value) != len(self.blank):
            raise ValueError(f"expected {len(self.blank)} numbers, got {len(value)}")
        vector, faults = Number().many(value)
        for position, cause in faults.items():
            raise ValueError(f"at position {position}, {cause}")
        return self.blank if np.isnan(vector.sum()) else vector

    def _quick(self, column: Column) -> Array:
        read = None
        if isinstance(column, np.ndarray) and column.shape[1:] == self.blank.shape:
            read = column.astype(np.float64)
        elif set(map(type, column)) == {list}:
            with suppress(struct.error):
                packed = bytearray().join(starmap(self._pack, column))
                read = np.frombuffer(packed).reshape(len(column), -1)
        if read is not None and (np.abs(read) <= MAX_MAGNITUDE).all():
            return read
        return self._array(list(map(self.one, column)))

    def _array(self, entries: list[Any]) -> Array:
        return np.array(entries, np.float64).reshape(len(entries), len(self.blank))


class Text(Coercer):
    """A class or key: `1`, `1.0` and `"1"` are the same, and so are `true` and `"TRUE"`."""

    blank: Any = None
    longest = MAX_TEXT

    def __init__(self, lenient: bool = False) -> None:
        self.lenient = lenient
        """Whether the usual placeholders stand for a missing value."""

    def one(self, value: Any) -> Any:
        text = self._tidy(value) if isinstance(value, str) else _spell(value)
        if len(text) > self.longest:
            raise ValueError(f"{show(text)} is longer than {self.longest} characters")
        if not text.isascii():
            text.encode()  # Half a surrogate pair would fail later, in every reply that names it.
        return text or None

    def _tidy(self, text: str) -> str:
        text = text.strip()
        if text.lower() in _TRUTH:
            return text.lower()
        if "." in text and (whole := _WHOLE.fullmatch(text)):
            return whole[1]
        absent = text in ("NaN", "nan") or (self.lenient and text.lower() in PLACEHOLDERS)
        return "" if absent else text

    def _quick(self, column: Column) -> Array:
        column = as_list(column)
        distinct = set(column)
        if not distinct.isdisjoint((0, 1)):  # A set takes True for 1, which is another class.
            types = set(map(type, column)) - {str, type(None)}
            if len(types) > 1:
                raise ValueError
        return self._by_value(column, distinct)


class CategoryText(Text):
    longest = MAX_CATEGORY


class Category(CategoryText):
    """A category as its code."""

    blank = nan

    @property
    def plain(self) -> Coercer:
        return CategoryText(self.lenient)

    def one(self, value: Any) -> float:
        text = Text.one(self, value)
        return nan if text is None else category_code(text)


class Id(Text):
    """Text is kept exactly, because the sender will look for it in the reply."""

    def _tidy(self, text: str) -> str:
        return text

    def _quick(self, column: Column) -> Array:
        ids = list(as_list(column))
        if set(map(type, ids)) == {int}:
            ids = list(map(str, ids))
        "".join(ids).encode()  # Raises unless each is sound text.
        if not all(ids) or max(map(len, ids)) > self.longest:
            raise ValueError
        return self._array(ids)


def _spell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | float | np.integer | np.floating | Decimal):
        if value != value:
            return ""
        if abs(float(value)) == np.inf:
            raise ValueError("infinity is not a name")
        return str(int(value)) if value == int(value) else str(float(value))
    if isinstance(value, UUID | date):
        return str(value)
    raise ValueError(f"{show(value)} is not text, a number or a boolean")
