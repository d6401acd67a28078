"""Finds a field, which may be a dotted path, in a record or among a table's columns."""

from collections.abc import Iterable, Mapping
from typing import Any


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


def match_column(field: str, names: Iterable[str]) -> str | None:
    """The column that a field names. Case and stray spaces count only to tell two apart."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if _fold(name) == _fold(field)]
    return alike[0] if len(alike) == 1 else None


def _fold(name: str) -> str:
    return " ".join(name.casefold().split())
