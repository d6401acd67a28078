"""The numbers that stand for classes, statuses and keys, and the text behind them.

A name is kept only for as long as something refers to it, so that junk takes up no room for good.
"""

from collections.abc import Collection, Iterable
from typing import Final

import numpy as np

from stream_knn.batch import SAMPLE, UPDATE, Batch, category_code

# Finding the names in use reads the whole join, so it waits until this many more have come.
_SLACK: Final = 4096


class _ClassCodes(dict[str | None, float]):
    """Gives each class or status its `category_code` on first sight."""

    def __init__(self) -> None:
        super().__init__({None: np.nan})
        self.texts: dict[float, str] = {}

    def __missing__(self, name: str) -> float:
        self[name] = code = category_code(name)
        self.texts[code] = name
        return code


class Vocabulary:
    def __init__(self, joins: bool) -> None:
        self._joins = joins
        self.codes = _ClassCodes()
        """Each model keeps the names of its own classes. These are statuses, and early labels."""
        self.keys: dict[str, int] = {}
        """The number of each key that has a model or a waiting query."""
        self.key_texts: dict[int, str] = {}
        self._free_numbers: list[int] = []
        self._crowded_at = _SLACK

    def number_keys(self, batch: Batch) -> None:
        """Number the new keys of samples, and of queries that will wait."""
        assert batch.keys is not None
        lasting = (batch.roles == SAMPLE) | ((batch.roles < UPDATE) & self._joins)
        for key in dict.fromkeys(batch.keys[lasting].tolist()):
            if key not in self.keys:
                number = self._free_numbers.pop() if self._free_numbers else len(self.keys)
                self.keys[key], self.key_texts[number] = number, key

    @property
    def is_crowded(self) -> bool:
        return len(self.codes) + len(self.keys) > self._crowded_at

    def keep(self, codes: Iterable[float], numbers: Collection[int]) -> None:
        """Drop every name but those with these codes, and those of these keys."""
        texts = self.codes.texts
        classes = [texts[code] for code in codes if code in texts]
        self.restore(classes, {number: self.key_texts[number] for number in numbers})

    def restore(self, classes: Iterable[str], keys: dict[int, str]) -> None:
        self.codes = _ClassCodes()
        for name in classes:
            self.codes.__missing__(name)
        self.keys, self.key_texts = {key: number for number, key in keys.items()}, dict(keys)
        self._free_numbers = [each for each in range(max(keys, default=0)) if each not in keys]
        self._crowded_at = 2 * (len(self.codes) + len(self.keys)) + _SLACK
