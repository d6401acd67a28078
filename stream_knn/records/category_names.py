"""Remembers the text behind category codes, so that a drift event can name a category.

Each feature keeps two generations of names. When the newer is full it takes the older's place, so
a value stays for as long as it comes again within a generation, and returns whenever it does.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import nan
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import category_code
from stream_knn.records.coercion import CACHED_TEXTS, Category, Column, Faults, Text, as_list

GENERATION_NAMES: Final = 2048
# Of a column with more values than a generation holds, this many of the commonest are kept.
_COMMONEST: Final = GENERATION_NAMES // 4


class NamedCategory(Category):
    """Reads a category as its code, and notes its name."""

    def __init__(self, lenient: bool) -> None:
        super().__init__(lenient)
        self.newer: dict[float, str] = {}
        self.older: dict[float, str] = {}
        self.cached = lru_cache(CACHED_TEXTS, typed=True)(self.one)

    def one(self, value: Any) -> float:
        if (text := Text.one(self, value)) is None:
            return nan
        if len(self.newer) == GENERATION_NAMES:
            self.older, self.newer = self.newer, {}
            self.cached.cache_clear()  # Or the values that it answers for would never be noted.
        self.newer[code := category_code(text)] = text
        return code

    def many(self, column: Column) -> tuple[Array, Faults]:
        generation = self.newer
        codes, faults = super().many(column)
        if generation is not self.newer and generation is not self.older:
            known, values = np.flatnonzero(codes == codes), as_list(column)
            _, first, counts = np.unique(codes[known], return_index=True, return_counts=True)
            for row in known[first[np.argsort(counts)[-_COMMONEST:]]].tolist():
                self.one(values[row])
        return codes, faults


class CategoryNames(Mapping[float, str]):
    """The text of the codes that were read lately. One thread may look while another reads."""

    def __init__(self) -> None:
        self._rules: dict[str, NamedCategory] = {}

    def rule(self, feature: str, lenient: bool) -> NamedCategory:
        """The rule by which to read a feature, so that its values are found here."""
        return self._rules.setdefault(feature, NamedCategory(lenient))

    def _generations(self) -> list[dict[float, str]]:
        return [names for rule in self._rules.values() for names in (rule.newer, rule.older)]

    def __getitem__(self, code: float) -> str:
        for names in self._generations():
            if code in names:
                return names[code]
        raise KeyError(code)

    def __iter__(self) -> Iterator[float]:
        return iter(set[float]().union(*self._generations()))

    def __len__(self) -> int:
        return len(set[float]().union(*self._generations()))
