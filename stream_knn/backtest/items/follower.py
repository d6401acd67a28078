"""Pairs each prediction with its item's fate, and with what had been said of the item before.

A timer has no row of its own, so predictions are paired by id. Only open items are kept. Nothing
here depends on how the predictions are cut into parts.
"""

from typing import Any, cast

import numpy as np

from stream_knn.alert import Timing
from stream_knn.arrays import Array
from stream_knn.prediction import BY_ASK, BY_QUERY
from stream_knn.structs import Struct, Structs


class ItemFate(Struct):
    """What became of an item; see `Fates`."""

    number: int
    """Its place among the file's items, counting from 1."""
    began: float
    closing_key: complex
    closed_at: float
    end: float
    due: float
    late: float
    """1 or 0."""


class ItemStep(Struct):
    """One prediction. `Follower.follow` fills in the fields from `fate` on."""

    place: complex
    """The code of its id, and its place among all the predictions."""
    key: complex
    """The `EventOrder` key of the event that brought it about."""
    time: float
    sent: float
    """When it could be sent. For a timer that is the time of the outcome that fired it."""
    trigger: int
    revision: int
    stage: int
    risk: float
    timing: Timing
    fate: ItemFate
    """It is given for a query that opens an item."""
    enters: bool
    """Whether it is the item's first in this stage since it was in another."""
    entered: float
    alert_risk: float
    """Its risk if it can raise an alert, or else 0."""
    peak: float
    """The highest `alert_risk` of the item's earlier steps."""


class _OpenItem(Struct):
    place: complex
    """That of its query."""
    key: complex
    fate: ItemFate
    revision: int = -1
    asked_at: float = np.nan
    due: float = np.nan
    stage: int = -1
    entered: float = np.nan
    peak: float = 0.0


class Follower:
    def __init__(self) -> None:
        self._items: Any = _OpenItem.new(0)
        """In the order of their `place`."""

    def open(self, queries: Structs[ItemStep]) -> Structs[ItemFate]:
        """Take in new items, and return them. A table's row whose id is still open opens none."""
        fields = {name: queries[name] for name in ("place", "key", "fate")}
        items = np.concatenate([self._items, _OpenItem.new(len(queries), **fields)])
        order = np.argsort(items["place"], kind="stable")
        items, is_new = items[order], order >= len(self._items)
        codes, is_kept = items["place"].real, np.ones(len(items), bool)
        is_kept[1:] = (codes[1:] != codes[:-1]) | (
            items["fate"]["closing_key"][:-1] < items["key"][1:]
        )
        self._items = items[is_kept]
        return cast(Structs[ItemFate], items["fate"][is_kept & is_new])

    def follow(self, steps: Structs[ItemStep]) -> Array:
        """Fill in the steps, and return the positions of those with news of an open item."""
        items, places = self._items, steps["place"]
        if not len(items):
            return np.empty(0, np.intp)
        slots = (np.searchsorted(items["place"], places, "right") - 1).clip(0)
        opened = items["place"][slots]
        is_own = (opened.real == places.real) & (opened.imag <= places.imag)
        is_own &= (steps["trigger"] != BY_QUERY) | (opened == places)
        rows = np.flatnonzero(is_own & (steps["key"] < items["fate"]["closing_key"][slots]))
        rows = rows[np.argsort(slots[rows], kind="stable")]
        rows = rows[self._is_news(steps[rows], slots[rows])]
        steps[rows] = self._recall(steps[rows], slots[rows])
        self._items = items[items["fate"]["closing_key"] > steps["key"][-1]]
        return np.asarray(rows)

    def _is_news(self, steps: Any, slots: Array) -> Array:
        """A repeated event is not, nor is an ask that tries out a due time of its own."""
        asks, due = steps["trigger"] == BY_ASK, steps["timing"]["due"]
        is_revised = steps["revision"] > self._carry("revision", slots, steps["revision"], ~asks)
        is_real = asks & (due == self._carry("due", slots, due, ~asks))
        is_asked_anew = steps["time"] != self._carry("asked_at", slots, steps["time"], is_real)
        return np.asarray(np.where(asks, is_real & is_asked_anew, is_revised))

    def _recall(self, steps: Any, slots: Array) -> Any:
        time, timing, every = steps["time"], steps["timing"], np.ones(len(steps), bool)
        steps["fate"] = self._items["fate"][slots]
        enters = steps["stage"] != self._carry("stage", slots, steps["stage"], every)
        entered = self._carry("entered", slots, time, enters)
        steps["enters"], steps["entered"] = enters, np.where(enters, time, entered)
        is_mute = (steps["trigger"] == BY_ASK) | (timing["due"] <= time) | np.isnan(timing["p50"])
        steps["alert_risk"] = np.where(is_mute, 0, np.fmax(steps["risk"], 0))
        # As ranks, and with each item's above those of the last, the risks have one running peak.
        risks = np.fmax(steps["alert_risk"], self._items["peak"][slots])
        levels, ranks = np.unique(risks, return_inverse=True)
        peaks = levels[np.maximum.accumulate(ranks + slots * len(levels)) - slots * len(levels)]
        steps["peak"] = self._carry("peak", slots, peaks, every)
        return steps

    def _carry(self, field: str, slots: Array, values: Array, sets: Array) -> Array:
        """An item's field as it stood before each step, where the steps in `sets` replace it."""
        column = self._items[field]
        setters = np.maximum.accumulate(np.where(np.r_[False, sets], np.arange(len(sets) + 1), 0))
        before = setters[:-1] - 1
        stood = np.where((before >= 0) & (slots[before] == slots), values[before], column[slots])
        is_last = np.diff(slots[sets], append=-1) != 0
        column[slots[sets][is_last]] = values[sets][is_last]
        return np.asarray(stood)
