"""What the engine says when an item's standing changes: `Alerts` as columns, and one `Alert`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final, Literal, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from stream_knn.arrays import Array
from stream_knn.structs import Struct, Structs

# How an item's standing changed: positions in `CHANGES`.
CHANGES: Final = ("recovered", "at_risk", "overdue", "closed")
RECOVERED, AT_RISK, OVERDUE, CLOSED = range(len(CHANGES))

# The first and the last second that ISO 8601 can spell, in the years 1 and 9999.
_FIRST_SECOND, _LAST_SECOND = -62135596800.0, 253402300799.0
# NumPy's calls cost about as much as spelling this many times one by one.
_FEW_TIMES: Final = 24


class Eta(msgspec.Struct, gc=False):
    """The times by which an open item will have ended, with a chance of 10%, 50% and 90%."""

    p10: str
    p50: str
    p90: str


class Alert(msgspec.Struct, gc=False, kw_only=True):
    """A change in an item's standing."""

    id: str
    time: str | None
    change: Literal["recovered", "at_risk", "overdue", "closed"]
    risk: float | None
    status: str | UnsetType | None = UNSET
    revision: int
    due_time: str | None
    eta: Eta | None

    def to_dict(self) -> dict[str, Any]:
        """The alert as plain data, exactly as it is published."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


class Timing(Struct):
    """When an item is due, and when it will end. Times are in seconds, and NaN if unknown."""

    due: float = np.nan
    p10: float = np.nan
    p50: float = np.nan
    p90: float = np.nan


class AlertEntry(Struct):
    row: int
    """The row of the batch that brought it about; see `Predictions.rows`."""
    trigger: int
    """As in `Moment`. An item that closed has BY_UPDATE, unless it expired: then BY_TIMER."""
    time: float
    change: int
    risk: float
    revision: int
    timing: Timing


@dataclass(slots=True)
class Alerts:
    """A batch's alerts, in order."""

    ids: Array
    statuses: Array | None
    """object [n], of str or None. None unless `Config.has_stages`."""
    entries: Structs[AlertEntry]

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, object), None, AlertEntry.new(0))

    @staticmethod
    def concatenate(parts: Sequence[Alerts]) -> Alerts:
        parts = [each for each in parts if len(each)] or parts[:1]
        statuses = [each.statuses for each in parts if each.statuses is not None]
        entries: Any = np.concatenate([each.entries for each in parts], dtype=AlertEntry.dtype)
        ids = np.concatenate([each.ids for each in parts])
        return Alerts(ids, np.concatenate(statuses) if statuses else None, entries)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array | slice) -> Alerts:
        statuses = None if self.statuses is None else self.statuses[rows]
        return Alerts(self.ids[rows], statuses, self.entries[rows])

    def to_list(self) -> list[Alert]:
        entries, ids = self.entries, self.ids.tolist()
        statuses = None if self.statuses is None else self.statuses.tolist()
        times, timings = spell_times(entries["time"]), spell_timings(entries["timing"])
        figures = entries[["change", "risk", "revision"]].tolist()
        return [
            Alert(
                id=ids[row],
                time=times[row],
                change=CHANGES[change],
                risk=risk if risk == risk else None,
                status=UNSET if statuses is None else statuses[row],
                revision=revision,
                due_time=timings[row][0],
                eta=timings[row][1],
            )
            for row, (change, risk, revision) in enumerate(figures)
        ]


def spell_time(seconds: float) -> str | None:
    """ISO 8601 in UTC, with microseconds only if there are any; None for NaN."""
    if not _FIRST_SECOND <= seconds <= _LAST_SECOND:
        if seconds != seconds:
            return None
        seconds = _LAST_SECOND if seconds > 0 else _FIRST_SECOND
    text: str = msgspec.to_builtins(datetime.fromtimestamp(seconds, UTC))
    return text


def spell_times(seconds: Array) -> list[str | None]:
    """What `spell_time` gives for each of float64 [n]."""
    if len(seconds) <= _FEW_TIMES:
        return list(map(spell_time, seconds.tolist()))
    known = seconds == seconds
    # The fraction is rounded apart, as `datetime` does, since a float cannot hold the product.
    fraction, whole = np.modf(np.where(known, seconds, 0).clip(_FIRST_SECOND, _LAST_SECOND))
    micros = whole.astype(np.int64) * 1_000_000 + np.rint(fraction * 1e6).astype(np.int64)
    moments = np.where(known, micros.view("M8[us]"), np.datetime64("NaT", "us")).tolist()
    # msgspec spells a whole list in one call. These have no zone, so each still needs its Z.
    spelled = msgspec.json.encode([*moments, None]).replace(b'",', b'Z",')
    texts: list[str | None] = msgspec.json.decode(spelled)
    return texts[:-1]


def spell_timings(timings: Structs[Timing]) -> list[tuple[str | None, Eta | None]]:
    """Each item's due time and ETA."""
    texts = iter(spell_times(np.ascontiguousarray(timings).view(np.float64)))
    return [
        (due, Eta(p10, p50, p90) if p10 and p50 and p90 else None)
        for due, p10, p50, p90 in zip(texts, texts, texts, texts, strict=True)
    ]
