"""A baseline that knows only the stage: the items that entered it, once they have closed."""

from collections import defaultdict
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stream_knn.arrays import Array
from stream_knn.backtest.baselines import Baselines
from stream_knn.backtest.items.follower import ItemStep
from stream_knn.structs import Struct, Structs

# The running median is that of so many of the latest ends.
MEDIAN_ENDS: Final = 128


class _Entry(Struct):
    closing_key: complex
    stage: int
    late: float
    wait: float
    """From the entry to the end; NaN if the item was canceled."""


class StageRates:
    def __init__(self) -> None:
        self._open: Any = _Entry.new(0)
        self._rates = defaultdict[int, Baselines](lambda: Baselines(1))
        self._waits = defaultdict[int, Array](lambda: np.full(MEDIAN_ENDS, np.nan))

    def advance(self, steps: Structs[ItemStep], until: complex) -> tuple[Array, Array]:
        """Each step's risk and ETA, or NaN. No step that is yet to come has a key below `until`."""
        # An overdue item is not scored, so it would only raise the rate. And since the outcome
        # that corrects another is not yet known when an item closes, the first one counts here.
        new = steps[(steps["enters"] != 0) & ~(steps["time"] > steps["timing"]["due"])]
        fate = new["fate"]
        added = _Entry.new(
            len(new),
            closing_key=fate["closing_key"],
            stage=new["stage"],
            late=fate["closed_at"] > fate["due"],
            wait=np.where(np.isnan(fate["end"]), np.nan, fate["closed_at"] - new["time"]),
        )
        entries = np.concatenate([self._open, added])
        is_closed = entries["closing_key"] <= until
        self._open, closed = entries[~is_closed], entries[is_closed]
        closed = closed[np.argsort(closed["closing_key"], kind="stable")]
        risks, waits = np.empty((2, len(steps)))
        for stage in np.union1d(steps["stage"], closed["stage"]).tolist():
            here, known = steps["stage"] == stage, closed[closed["stage"] == stage]
            seen = np.searchsorted(known["closing_key"], steps["key"][here], "right")
            risks[here] = self._rates[stage].advance(known["late"][:, None], seen)[0][:, 0]
            has_ended = ~np.isnan(known["wait"])
            ends_seen = np.r_[0, np.cumsum(has_ended)][seen]
            waits[here] = self._medians(stage, known["wait"][has_ended], ends_seen)
        return risks, np.maximum(steps["entered"] + waits, steps["time"])

    def _medians(self, stage: int, waits: Array, seen: Array) -> Array:
        history = np.r_[self._waits[stage], waits]
        self._waits[stage] = history[-MEDIAN_ENDS:].copy()
        distinct, which = np.unique(seen, return_inverse=True)
        windows = np.sort(sliding_window_view(history, MEDIAN_ENDS)[distinct])  # NaN goes last.
        counts, each = np.count_nonzero(~np.isnan(windows), axis=1), np.arange(len(windows))
        medians = (windows[each, (counts - 1) // 2] + windows[each, counts // 2]) / 2
        return np.asarray(medians[which])
