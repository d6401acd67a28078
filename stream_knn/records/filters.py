"""Gives each record its role, by the `[when]` filters."""

from collections.abc import Collection, Mapping
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.config import Config
from stream_knn.records.coercion import Column, Text

# Two roles that never reach the engine.
ITEM: Final = FORGET + 1  # a row of a file that is a query and, later, its own outcome
SKIP: Final = FORGET + 2

_TEXT: Final = Text()


class Filters:
    def __init__(self, config: Config) -> None:
        when = config.when
        # Where several match, the first wins: what is canceled or delivered is no longer asked.
        given = {FORGET: when.forget, OUTCOME: when.outcome, SAMPLE: when.sample, QUERY: when.query}
        self._tests = {
            role: {
                field: {
                    _TEXT.one(each) for each in (wanted if isinstance(wanted, list) else [wanted])
                }
                for field, wanted in tests.items()
            }
            for role, tests in given.items()
            if tests is not None
        }
        self.fields = list(dict.fromkeys(f for tests in self._tests.values() for f in tests))

    def assign(self, columns: Mapping[str, Column], count: int, served: Collection[int]) -> Array:
        """The role of each record of a source that serves the given roles.

        A served role with no filter takes whatever matches no filter; otherwise that is skipped.
        """
        rest = next((role for role in sorted(served) if role not in self._tests), SKIP)
        roles = np.full(count, rest, np.uint8)
        texts = {field: _TEXT.many(columns[field])[0] for field in self.fields if field in columns}
        for role, tests in reversed(self._tests.items()):
            if (role in served or role == FORGET) and tests.keys() <= texts.keys():
                matches = np.ones(count, bool)
                for field, wanted in tests.items():
                    matches &= np.fromiter(map(wanted.__contains__, texts[field]), bool, count)
                roles[matches] = role
        return roles
