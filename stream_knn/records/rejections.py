"""Sums up the rows of a file or table that could not be used."""

import re
from typing import Final

import msgspec

from stream_knn.errors import UserError

# With more bad rows than this, the config or the file is wrong, and a result would mislead.
MAX_REJECTED_SHARE: Final = 0.05
_MOST_KINDS: Final = 20
_PARTICULARS: Final = re.compile(r"""'.*'|".*"|\[.*\]|\{.*\}|\d[\d.,e+-]*""")


class Problem(msgspec.Struct):
    """One kind of fault: its first row and cause, and how many rows have it."""

    row: int
    cause: str
    count: int = 1

    def __str__(self) -> str:
        repeats = f" (and {self.count - 1:,} more like it)" if self.count > 1 else ""
        return f"row {self.row}: {self.cause}{repeats}"


class RejectionLog:
    def __init__(self) -> None:
        self.count = 0
        self._kinds: dict[str, Problem] = {}

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._kinds.values(), key=lambda problem: -problem.count)

    def add(self, row: int, cause: str) -> None:
        self.count += 1
        field, rest = cause.split(": ", 1) if ": " in cause else ("", cause)
        kind = field + _PARTICULARS.sub("", rest)
        if kind in self._kinds:
            self._kinds[kind].count += 1
        elif len(self._kinds) < _MOST_KINDS:
            self._kinds[kind] = Problem(row, cause)

    def add_all(self, faults: dict[int, str], first_row: int = 0) -> None:
        for position, cause in sorted(faults.items()):
            self.add(first_row + position, cause)

    def check(self, place: object, rows: int) -> None:
        if self.count > MAX_REJECTED_SHARE * rows:
            lines = [f"  {problem}" for problem in self.problems]
            if any(" is not a " in problem.cause for problem in self.problems):
                lines.append(
                    'Where such a word means "unknown", add invalid = "missing" to its feature or '
                    "target."
                )
            raise UserError(
                f"{place}: {self.count:,} of {rows:,} rows cannot be used, which is over "
                f"{MAX_REJECTED_SHARE:.0%} (data rows count from 0):\n" + "\n".join(lines)
            )
