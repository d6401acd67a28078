"""Reads one faultless record without the cost of arrays, for `Layout.convert_one`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import hypot
from struct import Struct
from typing import Any, Final

from stream_knn.arrays import Array
from stream_knn.batch import MAX_MAGNITUDE
from stream_knn.records.coercion import UNREADABLE, Coercer, Id, Number, Text
from stream_knn.records.paths import lookup

Direct = list[tuple[int | slice, int]]
"""Columns of values, each with the position of the reading that goes there as it is."""

_NAMES_KEPT: Final = 1024  # for each field; more than most have


def quick_one(rule: Coercer) -> Callable[[Any], Any]:
    """`rule.one`. Classes, keys and categories repeat, so each is worked out once."""
    repeats = isinstance(rule, Text) and not isinstance(rule, Id)
    return lru_cache(_NAMES_KEPT, typed=True)(rule.one) if repeats else rule.one


class PlainNumbers:
    """The number features, which go from a record into a row of values in a few C calls."""

    def __init__(self, fields: Mapping[int, str], width: int, rule: Number) -> None:
        """`fields` has the field of each such column. The row's other columns are zeroed."""
        self._fields, self._one = [fields[column] for column in sorted(fields)], rule.one
        row = Struct("".join("d" if column in fields else "8x" for column in range(width)))
        self._pack: Callable[..., None] = row.pack_into
        self._stride = row.size

    def write(self, record: Mapping[str, Any], values: Array, row: int) -> None:
        numbers: tuple[Any, ...] = (*map(record.get, self._fields),)
        try:
            is_plain = hypot(*numbers) <= MAX_MAGNITUDE  # Then each is a number within bounds.
        except UNREADABLE:
            is_plain = False
        self._pack(values, row * self._stride, *(numbers if is_plain else map(self._one, numbers)))


@dataclass(slots=True)
class SinglePlan:
    """What to read for one role. Lists of integers hold positions among a layout's readings."""

    blanks: list[Any]
    numbers: PlainNumbers | None
    steps: list[tuple[int, str, Callable[[Any], Any], bool, bool]]
    """The rest: the position, field and rule, whether it is dotted, and whether it is past."""
    direct: Direct
    """The columns that `numbers` leaves."""
    needed: list[int]
    labels: list[int]

    def read(
        self, record: Mapping[str, Any], latest: float, values: Array, row: int
    ) -> list[Any] | None:
        """Write the plain numbers and return the other readings; None if anything is amiss."""
        read = self.blanks.copy()
        try:
            if self.numbers is not None:
                self.numbers.write(record, values, row)
            for at, field, one, dotted, past in self.steps:
                value = lookup(record, field) if dotted else record.get(field)
                if value is not None:
                    read[at] = value = one(value)
                    if past and value > latest:
                        return None
        except UNREADABLE:
            return None
        for at in self.needed:
            if read[at] is None or read[at] != read[at]:
                return None
        for at in self.labels:
            if read[at] is not None and read[at] == read[at]:
                return read
        return None if self.labels else read
