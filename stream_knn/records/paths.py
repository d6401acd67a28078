"""Finds a field, which may be a dotted path, in a record or among a table's columns."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from stream_knn.errors import UserError

Record = Mapping[str, Any]

# How far into a record `leaves` looks for fields to propose.
_MAX_NESTING: Final = 8
_NAMES_SHOWN: Final = 12


def lookup(record: Any, path: str, default: Any = None) -> Any:
    """The value at `path`. A key that has dots in it wins over nesting."""
    while isinstance(record, (dict, Mapping)):
        if path in record:
            return record[path]
        head, dot, path = path.partition(".")
        if not dot:
            break
        record = record.get(head)
    return default


def locate(fields: Iterable[str], names: Sequence[str]) -> dict[str, tuple[int, str]]:
    """For each field that is found: its column's position, and the path to follow in its cells.

    Case and stray spaces count only to tell two columns apart.
    """
    places = {}
    for field in fields:
        head, _, rest = field.partition(".")
        for name, path in ((field, ""), (head, rest)):
            found = [at for at, each in enumerate(names) if each == name]
            found = found or [at for at, each in enumerate(names) if fold(each) == fold(name)]
            if len(found) > 1:
                raise UserError(f"{len(found)} columns are named {name!r}; rename all but one")
            if found:
                places[field] = found[0], path
                break
    return places


def leaves(record: Record, prefix: str = "", depth: int = _MAX_NESTING) -> Iterator[str]:
    """The dotted path of each field in a record."""
    for key, value in record.items():
        if isinstance(value, dict) and depth:
            yield from leaves(value, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}"


def fold(name: str) -> str:
    return " ".join(name.casefold().split())


def no_column(fields: list[str], names: list[str]) -> str:
    asked = []
    for field in fields[:_NAMES_SHOWN]:
        nearest = difflib.get_close_matches(field, names, n=1, cutoff=0.7)
        asked.append(f"{field!r} (did you mean {nearest[0]!r}?)" if nearest else repr(field))
    shown = ", ".join(repr(name[:40]) for name in names[:_NAMES_SHOWN])
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return f"no column for {', '.join(asked)}; the columns are {shown}{more}"
