"""Gives each record its role, by the `[when]` filters."""

from collections.abc import Collection, Mapping
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, CANCEL, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE
from stream_knn.config import Config
from stream_knn.records.coercion import Column, Text
from stream_knn.records.paths import Record, lookup

# Roles that never reach the engine.
ITEM: Final = FORGET + 1  # a row of a table that is a query and, later, its own outcome or cancel
PROGRESS: Final = FORGET + 2  # a record of which only the milestones count
SKIP: Final = FORGET + 4

# The filters of these roles apply wherever a record comes from.
_EVERYWHERE: Final = frozenset({UPDATE, ASK, CANCEL, FORGET})
_TEXT: Final = Text()


class Filters:
    def __init__(self, config: Config) -> None:
        when = config.when
        # Where several match, the first wins: what is canceled or delivered is no longer asked.
        # An update goes before a query, since a repeated query would change nothing.
        given = {
            FORGET: when.forget,
            OUTCOME: when.outcome,
            CANCEL: when.cancel,
            SAMPLE: when.sample,
            ASK: when.ask,
            UPDATE: when.update,
            QUERY: when.query,
        }
        self.wanted = {
            role: {
                field: [
                    _TEXT.one(each) for each in (wanted if isinstance(wanted, list) else [wanted])
                ]
                for field, wanted in tests.items()
            }
            for role, tests in given.items()
            if tests is not None
        }
        """For each role that has a filter, the values that each of its fields may have."""
        self.fields = list(dict.fromkeys(f for tests in self.wanted.values() for f in tests))
        later = [self.wanted.get(role, ()) for role in (UPDATE, SAMPLE, OUTCOME, CANCEL)]
        self.changing = {field for tests in later for field in tests}
        """The fields that tell how far an item has come."""
        self.changing.update(filter(None, [config.fields.status]))
        self._unmatched = PROGRESS if config.milestones else SKIP

    def assign(self, columns: Mapping[str, Column], count: int, served: Collection[int]) -> Array:
        """The role of each record of a source that serves the given roles.

        A served role with no filter takes whatever matches no filter. Otherwise that is skipped,
        but for its milestones.
        """
        rest = next((role for role in sorted(served) if role not in self.wanted), self._unmatched)
        return self.winners(columns, count, _EVERYWHERE.union(served), rest)

    def winners(
        self, columns: Mapping[str, Column], count: int, among: Collection[int], rest: int
    ) -> Array:
        """For each record, the first of these roles whose filter it matches, or else `rest`."""
        roles = np.full(count, rest, np.uint8)
        texts = {field: _TEXT.many(columns[field])[0] for field in self.fields if field in columns}
        for role, tests in reversed(self.wanted.items()):
            if role in among and tests.keys() <= texts.keys():
                roles[_match(tests, texts, count)] = role
        return roles

    def winner(self, record: Record) -> int:
        """The first of all the roles whose filter one record matches, or else SKIP."""
        texts = {}
        for field in self.fields:
            try:
                texts[field] = _TEXT.one(lookup(record, field))
            except ValueError:
                continue
        for role, tests in self.wanted.items():
            for field, wanted in tests.items():
                if field not in texts or texts[field] not in wanted:
                    break
            else:
                return role
        return SKIP

    def were_queries(self, columns: Mapping[str, Column], count: int) -> Array:
        """Where a row matches `when.query` in the fields that do not change as its item goes on."""
        tests = self.wanted.get(QUERY, {})
        lasting = {field: tests[field] for field in (tests.keys() - self.changing) & columns.keys()}
        return _match(lasting, {field: _TEXT.many(columns[field])[0] for field in lasting}, count)

    def opening_value(self, field: str) -> str | None:
        """What a field that changes held when its item opened, as far as `when.query` tells."""
        return next(iter(self.wanted.get(QUERY, {}).get(field, ())), None)


def _match(tests: Mapping[str, Collection[str]], texts: Mapping[str, Array], count: int) -> Array:
    matches = np.ones(count, bool)
    for field, wanted in tests.items():
        matches &= np.fromiter(map(set(wanted).__contains__, texts[field]), bool, count)
    return matches
