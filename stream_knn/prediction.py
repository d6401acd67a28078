"""What the engine answers: `Predictions` as columns, and one `Prediction` as users see it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Final

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from stream_knn.batch import Array, Rejection
from stream_knn.collector import collector_paused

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

# About this many predictions have the lists and dicts that set off a garbage collection.
_COLLECTED_AFTER: Final = 100
_COLUMNS: Final = ("rows", "ids", "neighbor_ids", "distances", "support", "flags", "counts")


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
    """[n, listed]: float64 numbers, or int64 positions in `classes` with -1 for none."""
    _names: Array = field(init=False)

    def __post_init__(self) -> None:
        self._names = np.array([*(self.classes or ()), None], object)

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

    def take(self, rows: slice) -> "TargetColumns":
        return TargetColumns(self.classes, self.figures[rows], self.neighbor_labels[rows])

    def labels(self, column: Array) -> list[Any]:
        """A float column of values or labels as (nested) lists of str, float and None."""
        if self.classes is not None:  # fmin turns NaN into the position after the last class
            column = self._names[np.fmin(column, len(self.classes)).astype(np.intp)]
        elif np.count_nonzero(absent := np.isnan(column)):
            column = np.where(absent, np.array(None), column)
        plain: list[Any] = column.tolist()
        return plain

    def listed_labels(self) -> list[list[Any]]:
        if self.classes is None:
            return self.labels(self.neighbor_labels)
        listed: list[list[Any]] = self._names[self.neighbor_labels].tolist()
        return listed

    def estimates(self, adaptive: bool) -> list[Estimate]:
        estimates, classes = [], self.classes
        if classes is None:
            for value, lower, upper, vote in self.figures.tolist():
                estimates.append(
                    Estimate(
                        value if value == value else None,
                        UNSET,
                        [lower, upper] if lower == lower else None,
                        (vote if vote == vote else None) if adaptive else UNSET,
                    )
                )
            return estimates
        for row in self.figures.tolist():
            value = row[VALUE]
            estimates.append(
                Estimate(
                    classes[int(value)] if value == value else None,
                    _by_class(classes, row, 1),
                    UNSET,
                    _by_class(classes, row, 1 + len(classes)) if adaptive else UNSET,
                )
            )
        return estimates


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

    def take(self, rows: slice) -> "Predictions":
        """Some of the answers, as views. `refused` stays whole."""
        return replace(
            self,
            targets={name: columns.take(rows) for name, columns in self.targets.items()},
            **{name: getattr(self, name)[rows] for name in _COLUMNS},
        )

    def to_list(self) -> list[Prediction]:
        if len(self.rows) < _COLLECTED_AFTER:
            return self._build()
        with collector_paused():
            return self._build()

    def _build(self) -> list[Prediction]:
        predictions, adaptive, short = [], self.adaptive, []
        neighbor_ids, distances = self.neighbor_ids.tolist(), self.distances.tolist()
        supports, counts = self.support.tolist(), self.counts.tolist()
        for row, id in enumerate(self.ids.tolist()):
            found, size, learned, horizon = counts[row]
            ids, support = neighbor_ids[row], supports[row]
            neighbors = Neighbors(ids, distances[row], {})
            if found < len(ids):
                short.append((neighbors, found))
            window = WindowStatus(size, learned, horizon if adaptive else UNSET)
            support = support if support == support else None
            predictions.append(Prediction(id, {}, neighbors, False, [], support, window))
        for name, columns in self.targets.items():
            estimates, labels = columns.estimates(adaptive), columns.listed_labels()
            for row, each in enumerate(predictions):
                each.targets[name], each.neighbors.labels[name] = estimates[row], labels[row]
        for neighbors, found in short:
            del neighbors.ids[found:], neighbors.distances[found:]
            for entries in neighbors.labels.values():
                del entries[found:]
        if self.flags.tobytes().strip(b"\0"):
            for row, reason in self._flagged():
                predictions[row].low_support = True
                predictions[row].reasons.append(reason)
        return predictions

    def reasons(self) -> list[list[str]]:
        """For each prediction, why its support is low."""
        reasons: list[list[str]] = [[] for _ in range(len(self))]
        for row, reason in self._flagged():
            reasons[row].append(reason)
        return reasons

    def _flagged(self) -> Iterator[tuple[int, str]]:
        flags = self.flags.ravel()
        for place in (flags > 0).nonzero()[0].tolist():
            row, column = divmod(place, FEATURE_FLAGS + len(self.features))
            if column < FEATURE_FLAGS:
                yield row, "far" if column == FAR else "too_few_neighbors"
            else:
                kind = "missing" if flags.item(place) == MISSING else "unseen_category"
                yield row, f"{kind}:{self.features[column - FEATURE_FLAGS]}"


def _by_class(classes: list[str], row: list[float], at: int) -> dict[str, float]:
    """The shares that start at `row[at]`, less those of classes that were not yet learned."""
    shares = {}
    for name in classes:
        share = row[at]
        if share == share:
            shares[name] = share
        at += 1
    return shares
