"""Reads a file's number columns, whichever marks it uses for decimals and thousands."""

from typing import Any, Final

import pyarrow as pa
import pyarrow.compute as pc

_SPACES: Final = " \u00a0\u202f'\u2019"
_OTHER: Final = {".": ",", ",": "."}
# A number with either mark as its decimal one. Only a number such as 1,234 fits both.
_PATTERNS: Final = {
    decimal: rf"^[+-]?([1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+|\d*)"
    rf"([{decimal}]\d+)?([eE][+-]?\d+)?$"
    for decimal, group in _OTHER.items()
}


class NumberFormats:
    """Learns each column's decimal mark from the values that read only one way.

    A column with no such value follows the others, if they agree. Where nothing shows the mark,
    1.234 is a decimal, and 1,234 stays text, to be refused as ambiguous.
    """

    def __init__(self) -> None:
        self._marks: dict[str, str] = {}

    def read(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Arrow text columns as float64, or as plainer text where not all of one is numbers."""
        read = {field: _cast(column) for field, column in columns.items()}
        if "," not in self._marks.values() and all(each is not None for each in read.values()):
            return read
        for field, column in columns.items():
            if field not in self._marks and (mark := _shown_mark(column)):
                self._marks[field] = mark
        shown = set(self._marks.values())
        common = shown.pop() if len(shown) == 1 else None
        for field, column in columns.items():
            mark = self._marks.get(field, common)
            if read[field] is None or mark == ",":
                plain = _plain(column, mark)
                read[field] = plain if (numbers := _cast(plain)) is None else numbers
        return read


def _cast(column: Any) -> Any:
    try:
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _shown_mark(column: Any) -> str | None:
    point, comma = (
        pc.match_substring_regex(column, _PATTERNS[mark]).sum().as_py() for mark in ".,"
    )
    return None if point == comma else "." if point > comma else ","


def _plain(column: Any, mark: str | None) -> Any:
    grouping = _SPACES + (_OTHER[mark] if mark else "")
    rewritten = pc.replace_substring_regex(column, f"[{grouping}]", "")
    if mark == ",":
        rewritten = pc.replace_substring(rewritten, ",", ".")
    return pc.if_else(pc.match_substring_regex(column, _PATTERNS[mark or "."]), rewritten, column)
