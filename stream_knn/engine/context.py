"""What all of an engine's models share: the config, scratch space, and what they report."""

from collections import deque
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.config.settings import MAX_LISTED
from stream_knn.engine.classes import MAX_CLASSES
from stream_knn.engine.learner.window_state import COUNTS
from stream_knn.engine.stats import DriftEvent
from stream_knn.engine.vocabulary import Vocabulary
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.search_batch import WHOLE_WINDOW, SearchBatch

HORIZONS = (8, 32, 128, 512, 2048, 8192)
ADAPTIVE_K = MAX_LISTED
# The samples between two cuts, where scales, weights and graphs are brought up to date.
CUT_EVERY = 256
# A round of searches ends at this many probes, or sooner where their lists would be large.
_MAX_PROBES = 2048
_MAX_ENTRIES = 500_000
_MAX_DRIFT_EVENTS = 1000


class EngineContext:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.layout = FeatureEncoding(config)
        self.targets = list(config.targets.values())
        self.names = Vocabulary(config.joins)
        self.retired = np.zeros(COUNTS.stop - COUNTS.start, np.int64)
        """The counts of the keys whose models have gone."""
        adaptive = config.model.adaptive
        nested = [horizon for horizon in HORIZONS if adaptive and horizon < config.window.size]
        k = ADAPTIVE_K if adaptive else config.model.listed
        capacity = max(16, min(_MAX_PROBES, _MAX_ENTRIES // (k * (len(nested) + 1) + config.width)))
        self.probes = SearchBatch.allocate(self.layout, capacity, (*nested, WHOLE_WINDOW), k)
        self.listing = np.empty((capacity, config.model.listed), np.int64)
        self.slots = np.empty(capacity, np.int64)
        self.drift_events: deque[DriftEvent] = deque(maxlen=_MAX_DRIFT_EVENTS)
        self.shared: dict[int, Any] = {}
        """The adaptive estimator's scratch space, by the number of slots for classes."""
        self.sources = np.empty(CUT_EVERY, np.int64)
        self.scratch: Array = np.empty((3, max(k, MAX_CLASSES)))
