"""A backtest's drift events, each with its place among the queries."""

from collections import ChainMap
from typing import Final

import numpy as np

from stream_knn.backtest.summary import DriftSummary
from stream_knn.backtest.timeline import Timeline
from stream_knn.engine import Engine
from stream_knn.prediction import Predictions

# So many disruptions are listed, and so many other drift events.
MAX_DRIFT_LISTED: Final = 200
# A disruption is dated by the watermark, which may lag behind the queries by up to this many.
_RECENT_QUERIES: Final = 16_384


class DriftLog:
    def __init__(self, timeline: Timeline) -> None:
        # The reader has run to the end of the file, and remembers only the names that it saw last.
        first_names = (each.values for each in timeline.categories.values())
        self._names = ChainMap(*first_names, dict(timeline.reader.category_names))
        self._has_paces = bool(timeline.reader.config.timed_targets)
        self._times, self._others = np.empty(0), 0
        self.disruptions = 0
        self.listed: list[DriftSummary] = []

    def add(self, engine: Engine, queries: Predictions, earlier: int) -> None:
        """Take the events of the batch that held these queries, after so many earlier ones."""
        if self._has_paces:
            self._times = np.r_[self._times[-_RECENT_QUERIES:], queries.moments["time"]]
        for event in engine.take_drift_events(self._names):
            if event.stage is None:
                count = self._others = self._others + 1
                after = np.count_nonzero(queries.counts["learned"] >= event.learned)
            else:
                count = self.disruptions = self.disruptions + 1
                after = np.count_nonzero(self._times >= (event.time or 0.0))
            if count <= MAX_DRIFT_LISTED:
                summary = DriftSummary(
                    query=earlier + len(queries) - int(after),
                    time=event.time if event.time is not None and np.isfinite(event.time) else None,
                    key=event.key,
                    horizon=int(event.horizon),
                    features=list(event.features),
                    stage=event.stage,
                    category=event.category,
                    pace=event.pace,
                )
                self.listed.append(summary)
