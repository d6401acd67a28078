"""What all of an engine's models share: the config, scratch space, and what they report."""

from collections import deque
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.config.settings import MAX_LISTED
from stream_knn.engine.stats import Counters, DriftEvent
from stream_knn.engine.vocabulary import Vocabulary
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.search_batch import WHOLE_WINDOW, SearchBatch

# The adaptive model searches these numbers of the newest samples, as well as the whole window.
HORIZONS = (8, 32, 128, 512, 2048, 8192)
MAX_HORIZONS: Final = len(HORIZONS) + 1
# The samples between two refresh points, where scales, weights and graphs are brought up to date.
REFRESH_EVERY = 256
# A round ends at this many searches, or sooner where their lists would hold this many entries.
_MAX_SEARCHES = 2048
_MAX_ENTRIES = 500_000
_MAX_DRIFT_EVENTS = 1000


class EngineContext:
    def __init__(self, config: Config) -> None:
        self.config, self.digest = config, config.digest
        self.encoding = FeatureEncoding(config)
        self.targets = list(config.targets.values())
        self.vocabulary = Vocabulary(config.joins)
        self.retired = Counters.new()
        """The counts that no learner holds, such as those of the keys whose models have gone."""
        self.drift_events: deque[tuple[DriftEvent, float | None]] = deque(maxlen=_MAX_DRIFT_EVENTS)
        """Each with the code of the category that it concerns, whose name the engine lacks."""

        adaptive = config.model.adaptive
        nested = [horizon for horizon in HORIZONS if adaptive and horizon < config.window.size]
        k = MAX_LISTED if adaptive else config.model.listed
        capacity = max(
            16, min(_MAX_SEARCHES, _MAX_ENTRIES // (k * (len(nested) + 1) + config.width))
        )
        self.searches = SearchBatch.allocate(self.encoding, capacity, (*nested, WHOLE_WINDOW), k)
        self.listing = (
            np.empty(capacity, np.int64),
            np.empty((capacity, config.model.listed), np.int64),
        )
        """For each prediction of a round: its row, and its neighbors' rows in the window."""
        self.id_sources = np.empty(REFRESH_EVERY, np.int64)
        """Where the id of each sample that a round added is; see `apply_events`."""
        self.forecast_scratch: dict[int, Any] = {}
        """For the adaptive estimator, by the number of slots for classes."""

    def report_disruption(self, event: DriftEvent, category: float | None) -> None:
        self.drift_events.append((event, category))
        self.retired["drift_events"] += 1

    def statuses(self, codes: Array) -> Array | None:
        """The text of each status, or None if the config has no stages."""
        if not self.config.has_stages:
            return None
        return np.fromiter(map(self.vocabulary.codes.texts.get, codes.tolist()), object, len(codes))
