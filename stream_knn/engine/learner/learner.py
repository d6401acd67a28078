"""One model: a window, its index, its distance and its estimator.

Events are handled in rounds. `apply_events` changes the window and requests searches; the index
makes the searches together; the estimator answers and learns from them in order. A round ends at
each *refresh point*, a fixed sample count, where scales, weights and graphs are brought up to date.
"""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import MAX_CLASSES, Classes
from stream_knn.engine.context import REFRESH_EVERY, EngineContext
from stream_knn.engine.estimators.adaptive.estimator import AdaptiveEstimator
from stream_knn.engine.estimators.base import Estimator
from stream_knn.engine.estimators.knn import KNNEstimator
from stream_knn.engine.events import Events
from stream_knn.engine.learner import window_update
from stream_knn.engine.learner.relearning import window_events
from stream_knn.engine.learner.support import (
    REFERENCE_EVERY,
    describe_neighbors,
    new_support,
    reference_of,
)
from stream_knn.engine.learner.window_state import (
    FeatureStatus,
    LearnerStatus,
    WindowState,
    count_window,
)
from stream_knn.engine.learner.window_update import MIN_ANONYMOUS, apply_events, request_newest
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.stats import Counters, add_counters
from stream_knn.features.distance import find_units
from stream_knn.features.geometries import DISCRETE
from stream_knn.features.scaling import Fence, Scales, estimate_scales
from stream_knn.index.auto import choose_index, new_index
from stream_knn.index.base import Index
from stream_knn.index.exact.index import ExactIndex
from stream_knn.jit.basics import NONE
from stream_knn.jit.hashmap import MAX_LOAD, new_map, put_all
from stream_knn.prediction import ClassNames
from stream_knn.structs import Structs, assign
from stream_knn.window import Window

# Scales are estimated afresh at every refresh up to this count, then this often; a large window
# changes more slowly, and waits four times as long.
_RESCALE_EVERY = 1024
_LARGE_WINDOW = 16 * _RESCALE_EVERY
_SCALE_ROWS = 2048
# A window moves whenever it runs out of room. It begins with room for few values, since each key
# has one, and later keeps a quarter spare, as long as that is little memory.
_FIRST_VALUES = 512
_SPARE_VALUES = 200_000


class Learner:
    def __init__(self, context: EngineContext, key: str | None = None) -> None:
        self._context, self._key = context, key
        self._begin()

    def _begin(self) -> None:
        context, config, encoding = self._context, self._context.config, self._context.encoding
        self._status = LearnerStatus.new(
            # The textbook estimator learns only its support and its intervals.
            evaluate_every=1 if config.model.adaptive else REFERENCE_EVERY,
            max_size=config.window.size,
            max_age=config.window.max_age or np.inf,
        )
        self.counters: Structs[Counters] = self._status["counters"]
        self.window = Window(encoding, len(config.targets), self._status)
        features = FeatureStatus.new(
            len(encoding.names),
            start=encoding.starts,
            is_long=encoding.is_long,
            is_category=encoding.comparisons == DISCRETE,
        )
        self._classes = classes = Classes(context.targets)
        self._state = WindowState(self._status, new_map(0), features, classes.table)
        self._support = new_support(config)
        self.estimator: Estimator = (
            AdaptiveEstimator(context, classes, self._key)
            if config.model.adaptive
            else KNNEstimator(context, classes)
        )
        self.index: Index = ExactIndex(self.window)
        self._rescale()
        self._set_distance()
        self._choose_index()

    def process(
        self, events: Events, ids: Array, at: int, stop: int, output: OutputBuffers
    ) -> None:
        """Handle the events from `at` to `stop`."""
        searches, id_sources = self._context.searches, self._context.id_sources
        begun = output.neighbors.flags, output.neighbors.counts
        while at < stop:
            window, samples = self.window, self.window.samples
            reason, at, count, added, amends = apply_events(
                samples[:], self._state[:], events[:], (at, stop), searches[:], begun, id_sources
            )
            if added:
                end = window.hi - samples.base
                if amends:
                    window.ids[end - added : end] = self._amended_ids(ids, id_sources[:added])
                elif added == 1:  # as in single calls, and with many keys: slices cost more
                    window.ids[end - 1] = ids[id_sources.item(0)]
                else:
                    window.ids[end - added : end] = ids[id_sources[:added]]
            if count:
                self.index.search(searches, count)
                if reason == window_update.AUDIT:
                    self.index.audit(searches, count - 1)
                    self._status["audit_every"] = self.index.audit_gap
                self._answer(count, output)
            if reason == window_update.DONE:
                return
            if reason == window_update.REFRESH:
                self._refresh()
            elif reason == window_update.NEEDS_ROOM:
                self._make_room()
            elif reason == window_update.NEW_CLASS:
                at += self._admit_classes(events, at, output)
            elif reason == window_update.RESCALE:
                self._rescale()
                self._set_distance()
            elif reason == window_update.START_OVER:
                self._relearn(self.state(only_samples=True))
            if self._status["has_vacated"].item():
                self._drop_classes()

    def _amended_ids(self, ids: Array, sources: Array) -> Array:
        found: Array = ids.take(sources, mode="clip")
        found[sources < 0] = self.window.ids[~sources[sources < 0]]
        return found

    def _answer(self, count: int, output: OutputBuffers) -> None:
        """Answer, or learn from, the first `count` searches, which have been made."""
        samples, ids, listing = self.window.samples, self.window.ids, self._context.listing
        answers = describe_neighbors(
            samples[:],
            self._context.searches[:],
            count,
            (self._support, self._scales.fences),
            output.enter(self._classes.names),
            output.neighbors[:],
            listing,
        )
        if answers and len(ids):
            (answered, rows), listed = listing, output.predictions.neighbor_ids
            first = answered.item(0)
            if answered.item(answers - 1) - first < answers:
                # In any mode but "raise", NumPy writes straight to `out`.
                ids.take(rows[:answers], None, listed[first : first + answers], "clip")
            else:  # other keys' predictions lie among these
                listed[answered[:answers]] = ids[rows[:answers]]
        if drifts := self.estimator.predict_and_update(samples, count, output):
            self.counters["drift_events"] += drifts

    def _make_room(self) -> None:
        live, width = self.window.live, self._context.encoding.width
        least = min(2 * REFRESH_EVERY, live + 8 + _FIRST_VALUES // width)
        self.window.reserve(max(least, min(live // 4, _SPARE_VALUES // width)))
        if self._needed_entries > MAX_LOAD * len(self._state.table):
            table = new_map(self._needed_entries)
            put_all(table, self._state.table)
            self._state = self._state._replace(table=table)

    @property
    def _needed_entries(self) -> int:
        """The size of the map once one more sample is in it."""
        return int(self._status["entries"].item()) + 1 + len(self._state.features)

    def _admit_classes(self, events: Events, at: int, output: OutputBuffers) -> bool:
        """Give an event's new classes their slots. Returns whether it is refused instead."""
        classes, labels, row = self._classes, events.labels[at], events.headers["row"].item(at)
        texts, new = self._context.vocabulary.codes.texts, classes.lacking(labels)
        # A label that was refused before may come again from the join, and have no name by now.
        if barred := [each for each in new if classes.is_full(each) or labels[each] not in texts]:
            name = list(self._context.config.targets)[barred[0]]
            if labels[barred[0]] in texts:
                output.refuse(row, f"{name}: a new class, past the limit of {MAX_CLASSES}")
                if row != NONE:
                    return True
            labels[barred] = np.nan
            return False
        for target in new:
            self._resize_classes(target, spare=1)
            classes.add(target, texts[labels[target]])
        self.estimator.note_classes()
        return False

    def _drop_classes(self) -> None:
        self._status["has_vacated"] = False
        if vacated := self._classes.take_vacated():
            for target, slot in vacated:
                self.estimator.drop_class(target, slot)
            for target in dict(vacated):
                self._resize_classes(target, spare=0)
            self.estimator.note_classes()

    def _resize_classes(self, target: int, spare: int) -> None:
        if (former := self._classes.resize(target, spare)) is None:
            return
        self._state = self._state._replace(classes=self._classes.table)
        self.estimator.move_classes(target, former)
        # Dead samples may name any slot, but are never read again.
        slots = np.full(MAX_CLASSES + 1, np.nan)
        slots[former[former != NONE]] = np.flatnonzero(former != NONE)
        labels = self.window.samples.labels[self.window.span, target]
        labels[:] = slots[np.fmin(labels, MAX_CLASSES).astype(np.intp)]

    def _refresh(self) -> None:
        window, hi = self.window, self.window.hi
        self._status["next_refresh"] = next_refresh = min(2 * hi, hi + REFRESH_EVERY)
        if hi - window.lo - window.live > self._context.config.window.size // 2 + REFRESH_EVERY:
            window.compact()
            self._count_window()
            self._begin_index(self.index.name)
        period = _RESCALE_EVERY * (4 if window.live > _LARGE_WINDOW else 1)
        if rescales := hi < period or hi % period == 0:
            self._rescale()
        if self.estimator.refresh(hi, next_refresh) or rescales:
            self._set_distance()
        if rescales:
            self._choose_index()
        self.index.refresh()
        self._audit_by_samples()

    def _audit_by_samples(self) -> None:
        """Samples count toward audits too, so that the search is right before the first query."""
        status, searches = self._status, self._context.searches
        status["audit_every"] = gap = self.index.audit_gap
        if gap:
            status["unaudited"] += REFRESH_EVERY // REFERENCE_EVERY
        if 0 < gap <= status["unaudited"].item() and self.window.live:
            status["unaudited"] = 0
            request_newest(self.window.samples, self._state, searches)
            self.index.search(searches, 1)
            self.index.audit(searches, 0)

    def _rescale(self) -> None:
        samples, rows = self.window.samples, self.window.spaced_rows(_SCALE_ROWS)
        self._use_scales(
            estimate_scales(self._context.encoding, samples.scalars, samples.vectors, rows)
        )

    def _use_scales(self, scales: Scales) -> None:
        self._scales, self._units = scales, find_units(self._context.encoding, scales)
        self._state.features["is_usual"] = scales.usual
        self._state.features["is_rare"] = scales.present < MIN_ANONYMOUS

    def _set_distance(self) -> None:
        self._metric = self.estimator.build_distance(self._units, self._scales)
        self.index.set_distance(self._metric, self._scales)

    def _choose_index(self) -> None:
        config, remoteness = self._context.config, reference_of(self._support)
        name = choose_index(config, self._metric, self.window.live, self.index, remoteness)
        if name != self.index.name:
            self._begin_index(name)

    def _begin_index(self, name: str) -> None:
        config = self._context.config
        self.index = new_index(name, self.window, config.window.size, config.model.recall)
        self.index.set_distance(self._metric, self._scales)

    def _count_window(self) -> None:
        """Rebuild the map and the counts from the window."""
        self._state = self._state._replace(table=new_map(self._needed_entries))
        self._status["entries"] = self._status["live"] = self._classes.table["members"] = 0
        count_window(self.window.samples, self._state)

    def erase(self, id_hashes: Array) -> None:
        """Keep what is left of these forgotten samples out of every later `state`."""
        self.window.erase(id_hashes)
        self.index.note_forgotten(id_hashes)

    @property
    def class_names(self) -> list[ClassNames | None]:
        return self._classes.names

    @property
    def expiry(self) -> float:
        """The reading of the labels' clock after which every sample is too old."""
        max_age = self._context.config.window.max_age
        if not max_age or not self.window.live:
            return -np.inf if max_age else np.inf
        newest: Any = self.window.samples.headers[self.window.span.stop - 1]
        return float(max(newest["known_at"], newest["label_clock"])) + max_age

    def state(self, only_samples: bool = False) -> dict[str, Any]:
        samples = {
            "window": self.window.state(),
            "status": self._status.copy(),
            "classes": self._classes.state(),
        }
        if only_samples:
            return samples
        return samples | {
            "scales": {name: part.copy() for name, part in self._scales._asdict().items()},
            "support": {
                "reference": reference_of(self._support).copy(),
                "entered": self._support["entered"].item(),
            },
            "estimator": self.estimator.state(),
            "index": {"name": self.index.name} | self.index.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "estimator" not in state:
            self._relearn(state)
            return
        assign(self._status, state["status"])
        self.window.restore(state["window"])
        self._classes.restore(state["classes"])
        self._state = self._state._replace(classes=self._classes.table)
        self._count_window()
        self._support["entered"] = state["support"]["entered"]
        reference_of(self._support)[:] = state["support"]["reference"]
        self.estimator.restore(state["estimator"])
        self.estimator.note_classes()
        self._drop_classes()
        fences = Fence.restore(state["scales"]["fences"])
        self._use_scales(Scales(**state["scales"] | {"fences": fences}))
        self._set_distance()
        self._begin_index(state["index"]["name"])
        self.index.restore(state["index"])

    def _relearn(self, state: dict[str, Any]) -> None:
        """Start over, and learn a window's samples again, each at the time when it first was."""
        context, reported = self._context, list(self._context.drift_events)
        events, ids = window_events(state["window"], state["classes"]["names"], context.vocabulary)
        self._begin()
        self.process(events, ids, 0, len(ids), OutputBuffers(context, 0))
        context.drift_events.clear()
        context.drift_events.extend(reported)
        self.counters[:] = Counters.new()
        # A key with no sample left is as one that never came.
        owner = context.retired if self._key is not None and not len(ids) else self.counters
        add_counters(owner, Counters.restore(state["status"]["counters"]))
