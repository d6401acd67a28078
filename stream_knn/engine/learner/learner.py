"""One model: a window, its index, its geometry and its estimator.

Events are handled in rounds. The ledger applies them and plans probes; the index searches the
probes together; the estimator answers and learns from them in order. A round ends at each *cut*,
a fixed sample count, which is the only place where scales, weights and graphs change.
"""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.classes import MAX_CLASSES, MEMBERS, Classes
from stream_knn.engine.context import CUT_EVERY, EngineContext
from stream_knn.engine.estimators.adaptive.estimator import Adaptive
from stream_knn.engine.estimators.base import Estimator
from stream_knn.engine.estimators.knn import KNNEstimator
from stream_knn.engine.events import ROW, Events
from stream_knn.engine.learner import window_state, window_update
from stream_knn.engine.learner.relearning import window_events
from stream_knn.engine.learner.support import NEAREST, REFERENCE, REFERENCE_EVERY, report
from stream_knn.engine.output import OutputBuffers
from stream_knn.features.distance import find_units
from stream_knn.features.scaling import Scales, estimate_scales
from stream_knn.index.ann.index import ApproximateIndex
from stream_knn.index.auto import choose_index
from stream_knn.index.exact.index import ExactIndex
from stream_knn.index.search_batch import NONE, Index
from stream_knn.jit.hashmap import LOAD, new_table, store_all
from stream_knn.window import CLOCK_AT, HI, KNOWN_AT, LIVE, Window

# Scales are estimated afresh at every cut up to this count, then this often; a large window
# changes more slowly, and waits four times as long.
RESCALE_EVERY = 1024
SCALE_ROWS = 2048
# A window moves whenever it runs out of room. It begins with room for few values, since each key
# has one, and later keeps a quarter spare, as long as that is little memory.
_FIRST_VALUES = 512
_SPARE_VALUES = 200_000


class Learner:
    def __init__(self, plan: EngineContext, key: str | None = None) -> None:
        self.plan, self._key = plan, key
        self._begin()

    def _begin(self) -> None:
        plan, config, layout = self.plan, self.plan.config, self.plan.layout
        self.window = Window(layout, len(config.targets))
        self.tally = np.zeros(window_state.TALLY_SIZE, np.int64)
        self.window.bounds = self.tally[: LIVE + 1]
        self.tally[window_state.NEXT_CUT] = 1
        self.tally[window_state.MAX_SIZE] = config.window.size
        # The textbook estimator learns only its support and its intervals.
        self.tally[window_state.TEACH_EVERY] = 1 if config.model.adaptive else REFERENCE_EVERY
        features = np.zeros((len(layout.names), window_state.IS_RARE + 1), np.int64)
        features[:, window_state.COLUMN] = np.where(
            layout.is_long, -1 - layout.starts, layout.starts
        )
        features[:, window_state.IS_CATEGORY] = layout.is_category
        self._classes = classes = Classes(plan.targets)
        max_age = float(config.window.max_age or np.inf)
        self._books = window_state.Books(self.tally, new_table(0), features, classes.table, max_age)
        self._reference, self._taught = np.zeros(REFERENCE, np.float32), 0
        self._needed = (
            min(NEAREST, config.window.size) if config.model.adaptive else config.model.listed
        )
        self.estimator: Estimator = (
            Adaptive(plan, classes, self._key)
            if config.model.adaptive
            else KNNEstimator(plan, classes)
        )
        self.index: Index = ExactIndex(self.window)
        self._rescale()
        self._measure()
        self._choose_index()

    def process(
        self, events: Events, ids: Array, at: int, stop: int, answers: OutputBuffers
    ) -> None:
        """Handle the events from `at` to `stop`."""
        probes, sources, sheet = self.plan.probes, self.plan.sources, answers.sheet
        while at < stop:
            window, rows = self.window, self.window.rows
            reason, at, count, added, amends = window_update.apply(
                rows, self._books, events, at, stop, probes, sheet.flags, sheet.counts, sources
            )
            if added:
                end = self.tally.item(HI) - rows.base
                if amends:
                    window.ids[end - added : end] = self._amended_ids(ids, added)
                elif added == 1:  # as in single calls, and with many keys: slices cost more
                    window.ids[end - 1] = ids[sources.item(0)]
                else:
                    window.ids[end - added : end] = ids[sources[:added]]
            if count:
                self.index.search(probes, count)
                if reason == window_update.AUDIT:
                    self.index.audit(probes, count - 1)
                    self.tally[window_state.AUDIT_EVERY] = self.index.audit_gap
                self.answer(count, answers)
            if reason == window_update.DONE:
                return
            if reason == window_update.CUT:
                self._cut()
            elif reason == window_update.NEEDS_ROOM:
                self._make_room()
            elif reason == window_update.NEW_CLASS:
                at += self._admit_classes(events, at, answers)
            elif reason == window_update.RESCALE:
                self._rescale()
                self._measure()
            elif reason == window_update.START_OVER:
                self._relearn(self.state(only_samples=True))
            if self.tally.item(window_state.VACATED):
                self._drop_classes()

    def _amended_ids(self, ids: Array, added: int) -> Array:
        sources = self.plan.sources[:added]
        found: Array = ids.take(sources, mode="clip")
        found[sources < 0] = self.window.ids[-1 - sources[sources < 0]]
        return found

    def answer(self, count: int, answers: OutputBuffers) -> None:
        """Answer, or learn from, the first `count` probes, which have been searched."""
        plan, rows, ids = self.plan, self.window.rows, self.window.ids
        self._taught, answered, first = report(
            rows,
            plan.probes,
            count,
            answers.sheet,
            plan.listing,
            plan.slots,
            self._reference,
            self._taught,
            self.scales.fences,
            self._needed,
            plan.config.model.false_alarm_rate,
            plan.layout.cosine,
            answers.enter(self._classes.names),
        )
        if answered and len(ids):
            listing, listed = plan.listing[:answered], answers.predictions.neighbor_ids
            if first == NONE:
                listed[plan.slots[:answered]] = ids[listing]
            else:  # in any mode but "raise", NumPy writes straight to `out`
                ids.take(listing, None, listed[first : first + answered], "clip")
        if drifts := self.estimator.estimate(rows, count, answers):
            self.tally[window_state.DRIFT_EVENTS] += drifts

    def _make_room(self) -> None:
        live, width = self.window.live, self.plan.layout.width
        least = min(2 * CUT_EVERY, live + 8 + _FIRST_VALUES // width)
        self.window.reserve(max(least, min(live // 4, _SPARE_VALUES // width)))
        entries = int(self.tally[window_state.ENTRIES]) + 1 + len(self._books.features)
        if entries > LOAD * len(self._books.table):
            table = new_table(entries)
            store_all(table, self._books.table)
            self._books = self._books._replace(table=table)

    def _admit_classes(self, events: Events, at: int, answers: OutputBuffers) -> bool:
        """Give an event's new classes their slots. Returns whether it is refused instead."""
        classes, labels, row = self._classes, events.labels[at], events.marks.item(at, ROW)
        texts, new = self.plan.names.codes.texts, classes.lacking(labels)
        # A label that was refused before may come again from the join, and have no name by now.
        if barred := [each for each in new if classes.is_full(each) or labels[each] not in texts]:
            name = list(self.plan.config.targets)[barred[0]]
            if labels[barred[0]] in texts:
                answers.refuse(row, f"{name}: a new class, past the limit of {MAX_CLASSES}")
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
        self.tally[window_state.VACATED] = False
        if vacated := self._classes.take_vacated():
            for target, slot in vacated:
                self.estimator.drop_class(target, slot)
            for target in dict(vacated):
                self._resize_classes(target, spare=0)
            self.estimator.note_classes()

    def _resize_classes(self, target: int, spare: int) -> None:
        if (former := self._classes.resize(target, spare)) is None:
            return
        self._books = self._books._replace(classes=self._classes.table)
        self.estimator.move_classes(target, former)
        # Dead samples may name any slot, but are never read again.
        slots = np.full(MAX_CLASSES + 1, np.nan)
        slots[former[former != NONE]] = np.flatnonzero(former != NONE)
        labels = self.window.rows.labels[self.window.span, target]
        labels[:] = slots[np.fmin(labels, MAX_CLASSES).astype(np.intp)]

    def _cut(self) -> None:
        window = self.window
        hi = window.hi
        self.tally[window_state.NEXT_CUT] = min(2 * hi, hi + CUT_EVERY)
        if hi - window.lo - window.live > self.plan.config.window.size // 2 + CUT_EVERY:
            window.compact()
            self._enter_window()
            self._begin_index(self.index.name)
        period = RESCALE_EVERY * (4 if window.live > 16 * RESCALE_EVERY else 1)
        if rescales := hi < period or hi % period == 0:
            self._rescale()
        if self.estimator.settle(hi, int(self.tally[window_state.NEXT_CUT])) or rescales:
            self._measure()
        if rescales:
            self._choose_index()
        self.index.settle()
        self._audit_by_samples()

    def _audit_by_samples(self) -> None:
        """Samples count toward audits too, so that the search is right before the first query."""
        self.tally[window_state.AUDIT_EVERY] = gap = self.index.audit_gap
        self.tally[window_state.UNAUDITED] += (gap > 0) * CUT_EVERY // REFERENCE_EVERY
        if 0 < gap <= self.tally[window_state.UNAUDITED] and self.window.live:
            self.tally[window_state.UNAUDITED] = 0
            window_update.plan_newest(self.window.rows, self.tally, self.plan.probes)
            self.index.search(self.plan.probes, 1)
            self.index.audit(self.plan.probes, 0)

    def _rescale(self) -> None:
        rows, chosen = self.window.rows, self.window.spaced_rows(SCALE_ROWS)
        self._use_scales(estimate_scales(self.plan.layout, rows.scalars, rows.vectors, chosen))

    def _use_scales(self, scales: Scales) -> None:
        self.scales = scales
        self._units = find_units(self.plan.layout, scales)
        self._books.features[:, window_state.IS_USUAL] = scales.usual
        self._books.features[:, window_state.IS_RARE] = scales.present < window_update.FEW

    def _measure(self) -> None:
        self.geometry = self.estimator.measure(self._units, self.scales)
        self.index.measure_by(self.geometry, self.scales)

    def _choose_index(self) -> None:
        config, remoteness = self.plan.config, self._reference[: self._taught]
        name = choose_index(config, self.geometry, self.window.live, self.index, remoteness)
        if name != self.index.name:
            self._begin_index(name)

    def _begin_index(self, name: str) -> None:
        config = self.plan.config
        if name != "exact":
            self.index = ApproximateIndex(
                name, self.window, config.window.size, config.model.recall
            )
        else:
            self.index = ExactIndex(self.window)
        self.index.measure_by(self.geometry, self.scales)

    def _enter_window(self) -> None:
        """Rebuild the table from the window."""
        spare = 1 + len(self._books.features)
        self._books = self._books._replace(
            table=new_table(int(self.tally[window_state.ENTRIES]) + spare)
        )
        self.tally[window_state.ENTRIES] = self.tally[LIVE] = 0
        np.minimum(self._classes.table[MEMBERS], 0, out=self._classes.table[MEMBERS])
        window_state.enter_window(self.window.rows, self._books, self.window.lo)

    def erase(self, keys: Array) -> None:
        """Keep what is left of these forgotten samples out of every later `state`."""
        self.window.erase(keys)
        self.index.note_forgotten(keys)

    @property
    def expiry(self) -> float:
        """The reading of the labels' clock after which every sample is too old."""
        times = self.window.rows.times[self.window.span.stop - 1]
        newest = float(max(times[KNOWN_AT], times[CLOCK_AT])) if self.window.live else -np.inf
        return np.inf if self._books.max_age == np.inf else newest + self._books.max_age

    def state(self, only_samples: bool = False) -> dict[str, Any]:
        samples = {
            "window": self.window.state(),
            "tally": self.tally.copy(),
            "classes": self._classes.state(),
        }
        if only_samples:
            return samples
        return samples | {
            "scales": [part.copy() for part in self.scales],
            "reference": self._reference[: self._taught].copy(),
            "taught": self._taught,
            "estimator": self.estimator.state(),
            "index": self.index.name,
            "graphs": self.index.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "estimator" not in state:
            self._relearn(state)
            return
        self.window.restore(state["window"])
        self.tally[:] = state["tally"]
        self._classes.restore(state["classes"])
        self._books = self._books._replace(classes=self._classes.table)
        self._enter_window()
        self._taught = state["taught"]
        self._reference[: self._taught] = state["reference"]
        self.estimator.restore(state["estimator"])
        self.estimator.note_classes()
        self._drop_classes()
        self._use_scales(Scales._make(map(np.array, state["scales"])))
        self._measure()
        self._begin_index(state["index"])
        self.index.restore(state["graphs"])

    def _relearn(self, state: dict[str, Any]) -> None:
        """Start over, and learn a window's samples again, each at the time when it first was."""
        plan, reported = self.plan, list(self.plan.drift_events)
        events, ids = window_events(state["window"], state["classes"]["names"], plan.names)
        self._begin()
        self.process(events, ids, 0, len(ids), OutputBuffers(plan, 0))
        plan.drift_events.clear()
        plan.drift_events.extend(reported)
        # A key with no sample left is as one that never came.
        is_gone = self._key is not None and not len(ids)
        self.tally[window_state.COUNTS] = 0 if is_gone else state["tally"][window_state.COUNTS]
        plan.retired += is_gone * state["tally"][window_state.COUNTS]
