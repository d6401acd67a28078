"""What all of an engine's survival models share: the config's rules, and scratch space."""

from typing import Final

import numpy as np

from stream_knn.engine.context import EngineContext
from stream_knn.engine.derived_labels import PLAIN, target_units
from stream_knn.engine.estimators.class_target import decision_rule
from stream_knn.engine.survival.admission import Plan
from stream_knn.engine.survival.answers import TimedTarget
from stream_knn.engine.survival.forecast import Forecasting
from stream_knn.engine.survival.kaplan_meier import Observation, new_curve
from stream_knn.engine.survival.neighbors import MAX_OUTSTAYED, CurveRules, CurveScratch, Subject
from stream_knn.engine.survival.spells import point_sources, spell_encoding
from stream_knn.index.search_batch import WHOLE_WINDOW, SearchBatch
from stream_knn.jit.basics import NONE

_ADAPTIVE_SPELLS: Final = 8192  # the newest, which the adaptive model draws on
_MAX_SPELLS: Final = 2**16 - 1  # so that a list takes two bytes a neighbor
_ADAPTIVE_LIST: Final = 48  # neighbors in each of two lists
_TEXTBOOK_SPARE: Final = 1.5, 3  # times k, and more, since some will not count
_NEEDED: Final = 10
# A round has at most this many events, and fewer where their lists would hold this many entries.
_MAX_PLANS: Final = 1024
_MAX_ENTRIES: Final = 250_000


class SurvivalContext:
    def __init__(self, engine: EngineContext) -> None:
        config, model, names = engine.config, engine.config.model, list(engine.config.targets)
        self.config, self.engine, self.encoding = config, engine, spell_encoding(config)
        self.sources = point_sources(engine.encoding, self.encoding)
        self.size = min(config.window.size, _ADAPTIVE_SPELLS if model.adaptive else _MAX_SPELLS)
        times, more = _TEXTBOOK_SPARE
        length = _ADAPTIVE_LIST if model.adaptive else int(times * model.listed) + more
        plans = max(8, min(_MAX_PLANS, _MAX_ENTRIES // (length + config.width)))
        self.searches = SearchBatch.allocate(self.encoding, 2 * plans, (WHOLE_WINDOW,), length)

        units = np.where(np.isin(names, config.timed_targets), target_units(config), PLAIN)
        targets = TimedTarget.new(len(names), unit=units)
        for at, target in enumerate(config.targets.values()):
            targets["coverage"][at] = target.coverage
            targets["rule"][at] = decision_rule(at, target, ("0", "1"))[0]
        rules = CurveRules.new(
            k=0 if model.adaptive else model.listed,
            needed=min(_NEEDED, self.size) if model.adaptive else model.listed,
            first_deadline=names.index(config.deadlines[0]) if config.deadlines else NONE,
            is_cosine=model.metric == "cosine",
            by_distance=model.weights == "distance",
            lists_neighbors=config.has_only_curves,
        )
        listing = np.empty(plans, np.int64), np.empty((plans, model.listed), np.int64)
        self.forecasting = Forecasting(rules, targets, units, Plan.empty(plans), *listing)
        most = 2 * length + MAX_OUTSTAYED + 1  # observations
        work = CurveScratch(
            Subject.new(),
            np.empty(len(self.sources)),
            np.empty_like(self.searches.vectors[0]),
            np.empty(2 * length, np.uint16),
            Observation.empty(most),
            np.empty(most, np.int64),
            np.empty_like(self.searches.seqs[:2]),
            np.empty_like(self.searches.distances[:2]),
        )
        self.common = self.forecasting[:], work[:], new_curve(most)[:], self.searches[:]
        """What `forecast_items` takes."""
