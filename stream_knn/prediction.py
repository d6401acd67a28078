"""What the engine answers: `Predictions` as columns, and one `Prediction` as users see it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from stream_knn.alert import Alerts, Eta, Timing, spell_times, spell_timings
from stream_knn.arrays import Array, grown
from stream_knn.batch import Rejection
from stream_knn.gc_pause import gc_paused
from stream_knn.structs import Struct, Structs

# Columns of `Predictions.flags`. One for each feature follows, set to MISSING or UNSEEN.
TOO_FEW: Final = 0
FAR: Final = 1
FEATURE_FLAGS: Final = 2
MISSING: Final = 1
UNSEEN: Final = 2

# Planes of `TargetColumns.shares`.
PROBABILITIES: Final = 0
VOTES: Final = 1  # only in adaptive mode

# What brought a prediction about: positions in `TRIGGERS`.
TRIGGERS: Final = ("query", "update", "ask", "timer")
BY_QUERY, BY_UPDATE, BY_ASK, BY_TIMER = range(len(TRIGGERS))

# About this many predictions have the lists and dicts that set off a garbage collection.
_COLLECTED_AFTER: Final = 100
_COLUMNS: Final = (
    *("rows", "ids", "moments"),
    *("neighbor_ids", "distances", "support", "flags", "counts"),
)


class Estimate(msgspec.Struct, gc=False):
    """The answer for one target. `vote` is what the neighbors alone say, in adaptive mode."""

    value: str | float | None
    probabilities: dict[str, float] | UnsetType = UNSET
    interval: list[float] | UnsetType | None = UNSET
    vote: dict[str, float] | float | UnsetType | None = UNSET
    due_time: str | UnsetType | None = UNSET
    eta: Eta | UnsetType | None = UNSET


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


class Prediction(msgspec.Struct, gc=False, kw_only=True):
    """The answer for one item, at one moment of its life."""

    id: str
    time: str | None
    trigger: Literal["query", "update", "ask", "timer"]
    status: str | UnsetType | None = UNSET
    revision: int
    model: str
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


class Answer(Struct):
    """One prediction for one target. NaN stands for none."""

    value: float
    """The number, or the slot of the class. The other fields are for a number only."""
    lower: float
    upper: float
    vote: float


class Moment(Struct):
    """The point in an item's life that a prediction speaks for."""

    time: float
    """NaN if the stream has none."""
    trigger: int
    revision: int


class PredictionCounts(Struct):
    found: int
    """The neighbors that were found."""
    size: int
    learned: int
    horizon: int
    class_list: int
    """Which of `TargetColumns.classes` its answers use."""


class ClassNames:
    """The class in each slot of one model's target, at one moment; None in a free slot."""

    __slots__ = ("slots", "table")

    def __init__(self, slots: tuple[str | None, ...]) -> None:
        self.slots = slots
        self.table = np.array([*slots, None], object)
        """The same, and None at -1."""


@dataclass(slots=True)
class TargetColumns:
    """The answers for one target. NaN stands for none.

    Classes come and go, and each key has its own, so each answer names the list that it uses.
    """

    classes: list[ClassNames] | None
    """None for a number target."""
    class_lists: Array
    """int64 [n]: each answer's position in `classes`."""
    answers: Structs[Answer]
    shares: Array
    """float64 [n, 1 or 2, slots]; NaN for a class that was not yet learned."""
    neighbor_labels: Array
    """[n, listed]: float64 numbers, or int64 slots with -1 for none."""
    timings: Structs[Timing] | None
    """None unless the target is a deadline."""

    @property
    def value(self) -> Array:
        """[n]: the number, or the slot of the answer."""
        return np.asarray(self.answers["value"])

    @property
    def interval(self) -> Array:
        """[n, 2], for a number target."""
        return np.column_stack([self.answers["lower"], self.answers["upper"]])

    def take(self, rows: Array | slice) -> TargetColumns:
        columns: list[Any] = [self.class_lists, self.answers, self.shares, self.neighbor_labels]
        taken: list[Any] = [c if c is None else c[rows] for c in (*columns, self.timings)]
        return TargetColumns(self.classes, *taken)

    @staticmethod
    def concatenate(parts: Sequence[TargetColumns], class_lists: Array) -> TargetColumns:
        classes = [names for each in parts for names in each.classes or ()]
        slots = max(each.shares.shape[2] for each in parts)
        answers: Any = np.concatenate([each.answers for each in parts])
        timings = [each.timings for each in parts if each.timings is not None]
        joined: Any = np.concatenate(timings) if timings else None
        return TargetColumns(
            None if parts[0].classes is None else classes,
            class_lists,
            answers,
            np.concatenate([grown(each.shares, (*each.shares.shape[:2], slots)) for each in parts]),
            np.concatenate([each.neighbor_labels for each in parts]),
            joined,
        )

    def among(self, classes: Sequence[str]) -> tuple[Array, Array]:
        """For a class target: each answer's position in `classes`, and their probabilities.

        The position is -1 for another class or none. A class that the model lacks has 0.
        """
        positions = {name: at for at, name in enumerate(classes)}
        shares, lists = self.shares[:, PROBABILITIES], self.classes or []
        places = np.full((len(lists), shares.shape[1] + 1), -1)
        for row, names in zip(places, lists, strict=True):
            row[: len(names.slots)] = [positions.get(name or "", -1) for name in names.slots]
        places = places[self.class_lists]
        probabilities = np.zeros((len(shares), len(classes) + 1))
        np.put_along_axis(probabilities, places[:, :-1], np.fmax(shares, 0), axis=1)
        slots = np.nan_to_num(self.value, nan=-1).astype(np.intp)
        return places[np.arange(len(slots)), slots], probabilities[:, :-1]

    def listed_labels(self) -> list[list[Any]]:
        labels, classes = self.neighbor_labels, self.classes
        if classes is None:
            if np.count_nonzero(absent := np.isnan(labels)):
                labels = np.where(absent, np.array(None), labels)
        elif len(classes) == 1:
            labels = classes[0].table[labels]
        else:
            rows = zip(self.class_lists.tolist(), labels, strict=True)
            return [classes[which].table[slots].tolist() for which, slots in rows]
        listed: list[list[Any]] = labels.tolist()
        return listed

    def estimates(self, adaptive: bool) -> list[Estimate]:
        estimates, classes = [], self.classes
        if classes is None:
            for value, lower, upper, vote in self.answers.tolist():
                estimates.append(
                    Estimate(
                        value if value == value else None,
                        UNSET,
                        [lower, upper] if lower == lower else None,
                        (vote if vote == vote else None) if adaptive else UNSET,
                    )
                )
            return estimates
        lists, shares = self.class_lists.tolist(), self.shares.tolist()
        for row, value in enumerate(self.answers["value"].tolist()):
            slots = classes[lists[row]].slots
            estimates.append(
                Estimate(
                    slots[int(value)] if value == value else None,
                    _by_class(slots, shares[row][PROBABILITIES]),
                    UNSET,
                    _by_class(slots, shares[row][VOTES]) if adaptive else UNSET,
                )
            )
        if self.timings is not None:
            for estimate, timing in zip(estimates, spell_timings(self.timings), strict=True):
                estimate.due_time, estimate.eta = timing
        return estimates


@dataclass(slots=True)
class Predictions:
    """The answers to a batch's queries, updates and asks, and to the timers that it set off.

    An update gets none while it waits for its query, or if its item has closed. Nor does an ask
    that has neither features nor the id of an open item.
    """

    rows: Array
    """int64 [n]: the row of the batch that brought each about, ascending. For a timer that is
    another item's outcome, and for an update that had waited it is the item's query."""
    ids: Array
    moments: Structs[Moment]
    statuses: Array | None
    """object [n], of str or None. None unless `Config.has_stages`."""
    targets: dict[str, TargetColumns]
    neighbor_ids: Array
    """object [n, listed]; only the first `found` of a row are neighbors."""
    distances: Array
    support: Array
    flags: Array
    """uint8 [n, FEATURE_FLAGS + features]."""
    counts: Structs[PredictionCounts]
    features: list[str]
    adaptive: bool
    refused: list[Rejection]
    """Labels past the limit on classes or keys, which were not learned."""
    alerts: Alerts
    model: str
    """A short digest of the config."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def low_support(self) -> Array:
        return np.asarray(self.flags.any(axis=1))

    def take(self, rows: Array | slice) -> Predictions:
        """Some of the answers. `refused` and `alerts` stay whole."""
        return replace(
            self,
            targets={name: columns.take(rows) for name, columns in self.targets.items()},
            statuses=None if self.statuses is None else self.statuses[rows],
            **{name: getattr(self, name)[rows] for name in _COLUMNS},
        )

    @staticmethod
    def concatenate(parts: Sequence[Predictions]) -> Predictions:
        first, statuses = parts[0], [each.statuses for each in parts if each.statuses is not None]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(each, name) for each in parts]) for name in _COLUMNS
        }
        lists = [max(len(t.classes or ()) for t in each.targets.values()) for each in parts]
        class_lists = columns["counts"]["class_list"]
        class_lists += np.repeat(np.cumsum([0, *lists[:-1]]), [len(each) for each in parts])
        return replace(
            first,
            targets={
                name: TargetColumns.concatenate([each.targets[name] for each in parts], class_lists)
                for name in first.targets
            },
            statuses=np.concatenate(statuses) if statuses else None,
            refused=sorted({rejection for each in parts for rejection in each.refused}),
            alerts=Alerts.concatenate([each.alerts for each in parts]),
            **columns,
        )

    def to_list(self) -> list[Prediction]:
        if len(self.rows) < _COLLECTED_AFTER:
            return self._build()
        with gc_paused():
            return self._build()

    def _build(self) -> list[Prediction]:
        predictions, adaptive, short = [], self.adaptive, []
        moments = self.moments.tolist()
        statuses = None if self.statuses is None else self.statuses.tolist()
        times: list[str | None] = []
        neighbor_ids, distances = self.neighbor_ids.tolist(), self.distances.tolist()
        supports, counts = self.support.tolist(), self.counts.tolist()
        for row, id in enumerate(self.ids.tolist()):
            found, size, learned, horizon, _ = counts[row]
            ids, support = neighbor_ids[row], supports[row]
            neighbors = Neighbors(ids, distances[row], {})
            if found < len(ids):
                short.append((neighbors, found))
            window = WindowStatus(size, learned, horizon if adaptive else UNSET)
            seconds, trigger, revision = moments[row]
            if seconds == seconds and not times:  # A stream with no times pays for none.
                times = spell_times(self.moments["time"])
            prediction = Prediction(
                id=id,
                time=times[row] if times else None,
                trigger=TRIGGERS[trigger],
                status=UNSET if statuses is None else statuses[row],
                revision=revision,
                model=self.model,
                targets={},
                neighbors=neighbors,
                low_support=False,
                reasons=[],
                support=support if support == support else None,
                window=window,
            )
            predictions.append(prediction)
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


def _by_class(slots: tuple[str | None, ...], shares: list[float]) -> dict[str, float]:
    by_class = {}
    for slot, name in enumerate(slots):
        if name is not None and (share := shares[slot]) == share:
            by_class[name] = share
    return by_class
