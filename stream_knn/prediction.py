"""What the engine answers: `Predictions` as columns, and one `Prediction` as users see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Final

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from stream_knn.batch import Array, Rejection

# Columns of `Predictions.flags`. One for each feature follows, set to MISSING or UNSEEN.
TOO_FEW: Final = 0
FAR: Final = 1
FEATURE_FLAGS: Final = 2
MISSING: Final = 1
UNSEEN: Final = 2

# Columns of `Predictions.counts`.
FOUND: Final = 0
SIZE: Final = 1
LEARNED: Final = 2
HORIZON: Final = 3

# Columns of a number target's figures. A class target's are its answer's position in `classes`,
# the probability of each class, then the neighbors' own vote for each.
VALUE: Final = 0
LOWER: Final = 1
UPPER: Final = 2
VOTE: Final = 3


class Estimate(msgspec.Struct, gc=False):
    """The answer for one target. `vote` is what the neighbors alone say, in adaptive mode."""

    value: str | float | None
    probabilities: dict[str, float] | UnsetType = UNSET
    interval: list[float] | UnsetType | None = UNSET
    vote: dict[str, float] | float | UnsetType | None = UNSET


class Neighbors(msgspec.Struct, gc=False):
    """The nearest samples, nearest first. A label that a sample lacks is None."""

    ids: list[str]
    distances: list[float]
    labels: dict[str, list[str | float | None]]


class WindowStatus(msgspec.Struct, gc=False):
    """Samples held, ever learned, and (in adaptive mode) effectively in use."""

    size: int
    learned: int
    horizon: int | UnsetType = UNSET


class Prediction(msgspec.Struct, gc=False):
    """The answer to one query."""

    id: str
    targets: dict[str, Estimate]
    neighbors: Neighbors
    low_support: bool
    reasons: list[str]
    support: float | None
    window: WindowStatus

    def to_dict(self) -> dict[str, Any]:
        """The prediction as plain data, exactly as it is published."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


@dataclass(slots=True)
class TargetColumns:
    """The answers for one target. NaN stands for none."""

    classes: list[str] | None
    """The classes in order of first appearance; None for a number target."""
    figures: Array
    """float64 [n, ...], read through the properties below."""
    neighbor_labels: Array
    """float64 [n, listed]: numbers, or positions in `classes`."""

    @property
    def value(self) -> Array:
        """[n]: the number, or the position of the answer in `classes`."""
        return self.figures[:, VALUE]

    @property
    def interval(self) -> Array:
        """[n, 2], for a number target."""
        return self.figures[:, LOWER : UPPER + 1]

    @property
    def probabilities(self) -> Array:
        """[n, classes]; NaN for a class that the model had not yet learned."""
        return self.figures[:, 1 : 1 + len(self.classes or ())]

    @property
    def vote(self) -> Array:
        """The neighbors' own figure: [n, classes] or [n]."""
        if self.classes is None:
            return self.figures[:, VOTE]
        return self.figures[:, 1 + len(self.classes) : 1 + 2 * len(self.classes)]

    def labels(self, column: Array) -> list[Any]:
        """A column of values or labels as (nested) lists of str, float and None."""
        if self.classes is not None:  # fmin turns NaN into the position after the last class
            places = np.fmin(column, len(self.classes)).astype(np.intp)
            column = np.array([*self.classes, None], object).take(places)
        elif np.count_nonzero(absent := np.isnan(column)):
            column = np.where(absent, np.array(None), column)
        plain: list[Any] = column.tolist()
        return plain

    def estimates(self, adaptive: bool) -> list[Estimate]:
        values, unset = self.labels(self.value), repeat(UNSET)
        if self.classes is not None:
            votes = self._by_class(self.vote) if adaptive else unset
            return list(map(Estimate, values, self._by_class(self.probabilities), unset, votes))
        intervals = [pair if pair[0] == pair[0] else None for pair in self.interval.tolist()]
        numbers = self.labels(self.vote) if adaptive else unset
        return list(map(Estimate, values, unset, intervals, numbers))

    def _by_class(self, shares: Array) -> list[dict[str, float]]:
        maps = _maps(self.classes or (), shares.T.tolist(), len(shares))
        if np.count_nonzero(np.isnan(shares)):
            return [{name: p for name, p in each.items() if p == p} for each in maps]
        return maps


@dataclass(slots=True)
class Predictions:
    """The answers to a batch's QUERY and ASK rows, in order."""

    rows: Array
    """int64 [n]: the row of the batch that each answers."""
    ids: Array
    targets: dict[str, TargetColumns]
    neighbor_ids: Array
    """object [n, listed]; only the first `counts[:, FOUND]` of a row are neighbors."""
    distances: Array
    support: Array
    flags: Array
    """uint8 [n, FEATURE_FLAGS + features]."""
    counts: Array
    """int64 [n, 4]."""
    features: list[str]
    adaptive: bool
    refused: list[Rejection]
    """Rows past the limit on classes or keys. They had no effect, and have no answer."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def low_support(self) -> Array:
        return np.asarray(self.flags.any(axis=1))

    def to_list(self) -> list[Prediction]:
        count, names, columns = len(self), list(self.targets), self.targets.values()
        found, sizes, learned, horizons = self.counts.T.tolist()
        labels = _maps(names, [each.labels(each.neighbor_labels) for each in columns], count)
        neighbors = list(
            map(Neighbors, self.neighbor_ids.tolist(), self.distances.tolist(), labels)
        )
        if count and min(found) < self.distances.shape[1]:
            for each, length in zip(neighbors, found, strict=True):
                lists: list[list[Any]] = [each.ids, each.distances, *each.labels.values()]
                for entries in lists:
                    del entries[length:]
        reasons = self.reasons()
        return list(
            map(
                Prediction,
                self.ids.tolist(),
                _maps(names, [each.estimates(self.adaptive) for each in columns], count),
                neighbors,
                map(bool, reasons),
                reasons,
                [share if share == share else None for share in self.support.tolist()],
                map(WindowStatus, sizes, learned, horizons if self.adaptive else repeat(UNSET)),
            )
        )

    def reasons(self) -> list[list[str]]:
        """For each prediction, why its support is low."""
        reasons: list[list[str]] = [[] for _ in range(len(self))]
        rows, columns = self.flags.nonzero()
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            if column < FEATURE_FLAGS:
                reasons[row].append("far" if column == FAR else "too_few_neighbors")
            else:
                kind = "missing" if self.flags[row, column] == MISSING else "unseen_category"
                reasons[row].append(f"{kind}:{self.features[column - FEATURE_FLAGS]}")
        return reasons


def _maps(names: Sequence[str], columns: list[list[Any]], count: int) -> list[dict[str, Any]]:
    """Turn columns into one dict a row. Filling by column is twice as fast as `dict(zip(...))`."""
    maps: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in zip(names, columns, strict=True):
        for each, entry in zip(maps, column, strict=True):
            each[name] = entry
    return maps
