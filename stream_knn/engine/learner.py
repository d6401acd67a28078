"""One model: a window, its index, its geometry and its estimator.

Events are handled in rounds. The ledger applies them and plans probes; the index searches the
probes together; the estimator answers and learns from them in order. A round ends at each *cut*,
a fixed sample count, which is the only place where scales, weights and graphs change.
"""

from typing import Any

import numpy as np

from stream_knn.batch import SAMPLE, Array
from stream_knn.engine import books, ledger
from stream_knn.engine.adaptive.estimator import Adaptive
from stream_knn.engine.answers import Answers
from stream_knn.engine.estimator import Estimator
from stream_knn.engine.events import CLOCK, ID, MOMENT, ROLE, TIME, Events
from stream_knn.engine.plan import CUT_EVERY, Plan
from stream_knn.engine.support import NEAREST, REFERENCE, REFERENCE_EVERY, report
from stream_knn.engine.textbook import Textbook
from stream_knn.features.geometry import find_units
from stream_knn.features.scales import Scales, estimate_scales
from stream_knn.index.approximate import ApproximateIndex
from stream_knn.index.choice import choose_index
from stream_knn.index.exact import ExactIndex
from stream_knn.index.probes import NONE, Index
from stream_knn.index.table import LOAD, new_table, store_all
from stream_knn.index.window import ALIVE, DIED, HI, KEY, LEARNED_AT, LIVE, SCORED_AT, Window

# Scales are estimated afresh at every cut up to this count, then this often; a large window
# changes more slowly, and waits four times as long.
RESCALE_EVERY = 1024
SCALE_ROWS = 2048
# A window moves whenever it runs out of room. It begins with room for few values, since each key
# has one, and later keeps a quarter spare, as long as that is little memory.
_FIRST_VALUES = 512
_SPARE_VALUES = 200_000


class Learner:
    def __init__(self, plan: Plan, key: str | None = None) -> None:
        self.plan = plan
        config, layout = plan.config, plan.layout
        self.window = Window(layout, len(config.targets))
        self.tally = np.zeros(books.TALLY_SIZE, np.int64)
        self.window.bounds = self.tally[: LIVE + 1]
        self.tally[books.NEXT_CUT] = 1
        self.tally[books.MAX_SIZE] = config.window.size
        # The textbook estimator learns only its support and its intervals.
        self.tally[books.TEACH_EVERY] = 1 if config.model.adaptive else REFERENCE_EVERY
        features = np.zeros((len(layout.names), 3), np.int64)
        features[:, books.COLUMN] = np.where(layout.is_long, -1 - layout.starts, layout.starts)
        features[:, books.IS_CATEGORY] = layout.is_category
        debuts = np.empty((len(config.targets), 0), np.int64)
        max_age = float(config.window.max_age or np.inf)
        self._books = books.Books(self.tally, new_table(0), features, debuts, max_age)
        self._class_counts: list[int | None] = []
        self._reference, self._taught = np.zeros(REFERENCE, np.float32), 0
        self._needed = (
            min(NEAREST, config.window.size) if config.model.adaptive else config.model.listed
        )
        self.estimator: Estimator = Adaptive(plan, key) if config.model.adaptive else Textbook(plan)
        self.index: Index = ExactIndex(self.window)
        self._rescale()
        self._measure()
        self._choose_index()

    def process(self, events: Events, ids: Array, at: int, stop: int, answers: Answers) -> None:
        """Handle the events from `at` to `stop`."""
        plan, window, sheet = self.plan, self.window, answers.sheet
        probes, sources = plan.probes, plan.sources
        if self._class_counts is not plan.class_counts:
            self.widen()
        while at < stop:
            rows = window.rows
            reason, at, count, added, amends = ledger.apply(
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
                if reason == ledger.AUDIT:
                    self.index.audit(probes, count - 1)
                    self.tally[books.AUDIT_EVERY] = self.index.audit_gap
                self.answer(count, answers)
            if reason == ledger.CUT:
                self._cut()
            elif reason == ledger.NEEDS_ROOM:
                self._make_room()

    def _amended_ids(self, ids: Array, added: int) -> Array:
        sources = self.plan.sources[:added]
        found: Array = ids.take(sources, mode="clip")
        found[sources < 0] = self.window.ids[-1 - sources[sources < 0]]
        return found

    def answer(self, count: int, answers: Answers) -> None:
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
        )
        if answered and len(ids):
            listing, listed = plan.listing[:answered], answers.predictions.neighbor_ids
            if first == NONE:
                listed[plan.slots[:answered]] = ids[listing]
            else:  # in any mode but "raise", NumPy writes straight to `out`
                ids.take(listing, None, listed[first : first + answered], "clip")
        self.estimator.estimate(rows, count, self._books.debuts, answers)

    def _make_room(self) -> None:
        live, width = self.window.live, self.plan.layout.width
        least = min(2 * CUT_EVERY, live + 8 + _FIRST_VALUES // width)
        self.window.reserve(max(least, min(live // 4, _SPARE_VALUES // width)))
        entries = int(self.tally[books.ENTRIES]) + 1 + len(self._books.features)
        if entries > LOAD * len(self._books.table):
            table = new_table(entries)
            store_all(table, self._books.table)
            self._books = self._books._replace(table=table)

    def widen(self) -> None:
        """Make room for the classes that the plan now knows."""
        self._class_counts = counts = self.plan.class_counts
        old = self._books.debuts
        debuts = np.full((len(counts), max(count or 1 for count in counts)), ALIVE)
        debuts[:, : old.shape[1]] = old
        for row, target in zip(debuts, self.plan.config.targets.values(), strict=True):
            if target.kind != "class":  # both classes of a deadline are known from the start
                row[:] = 0 if target.is_class else NONE
        self._books = self._books._replace(debuts=debuts)
        self.estimator.widen()

    def _cut(self) -> None:
        window = self.window
        hi = window.hi
        self.tally[books.NEXT_CUT] = min(2 * hi, hi + CUT_EVERY)
        if hi - window.lo - window.live > self.plan.config.window.size // 2 + CUT_EVERY:
            window.compact()
            self._enter_window()
            self._begin_index(self.index.name)
        period = RESCALE_EVERY * (4 if window.live > 16 * RESCALE_EVERY else 1)
        if rescales := hi < period or hi % period == 0:
            self._rescale()
        if self.estimator.settle(hi, int(self.tally[books.NEXT_CUT])) or rescales:
            self._measure()
        if rescales:
            self._choose_index()
        self.index.settle()
        self._audit_by_samples()

    def _audit_by_samples(self) -> None:
        """Samples count toward audits too, so that the search is right before the first query."""
        self.tally[books.AUDIT_EVERY] = gap = self.index.audit_gap
        self.tally[books.UNAUDITED] += (gap > 0) * CUT_EVERY // REFERENCE_EVERY
        if 0 < gap <= self.tally[books.UNAUDITED] and self.window.live:
            self.tally[books.UNAUDITED] = 0
            ledger.plan_newest(self.window.rows, self.tally, self.plan.probes)
            self.index.search(self.plan.probes, 1)
            self.index.audit(self.plan.probes, 0)

    def _rescale(self) -> None:
        rows, chosen = self.window.rows, self.window.spaced_rows(SCALE_ROWS)
        self._use_scales(estimate_scales(self.plan.layout, rows.scalars, rows.vectors, chosen))

    def _use_scales(self, scales: Scales) -> None:
        self.scales = scales
        self._units = find_units(self.plan.layout, scales)
        self._books.features[:, books.IS_USUAL] = scales.usual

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
        self._books = self._books._replace(table=new_table(int(self.tally[books.ENTRIES]) + spare))
        self.tally[books.ENTRIES] = self.tally[LIVE] = 0
        books.enter_window(self.window.rows, self._books, self.window.lo)

    def erase(self, keys: Array) -> None:
        """Keep what is left of these forgotten samples out of every later `state`."""
        self.window.erase(keys)
        self.index.note_forgotten(keys)

    def state(self) -> dict[str, Any]:
        return {
            "window": self.window.state(),
            "tally": self.tally.copy(),
            "debuts": self._books.debuts.copy(),
            "scales": [part.copy() for part in self.scales],
            "reference": self._reference[: self._taught].copy(),
            "taught": self._taught,
            "estimator": self.estimator.state(),
            "index": self.index.name,
            "graphs": self.index.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "estimator" not in state:
            self._relearn(state["window"], state["tally"])
            return
        self.window.restore(state["window"])
        self.tally[:] = state["tally"]
        self._books = self._books._replace(debuts=np.array(state["debuts"]))
        self._enter_window()
        self._taught = state["taught"]
        self._reference[: self._taught] = state["reference"]
        self.estimator.restore(state["estimator"])
        self._use_scales(Scales._make(map(np.array, state["scales"])))
        self._measure()
        self._begin_index(state["index"])
        self.index.restore(state["graphs"])

    def _relearn(self, window: dict[str, Any], tally: Array) -> None:
        """Learn a saved window's samples again, each at the time when it first was."""
        live = window["stamps"][:, DIED] == ALIVE
        size = int(np.count_nonzero(live))
        marks, times = np.zeros((size, 4), np.int64), np.empty((size, 3))
        marks[:, ROLE], marks[:, ID] = SAMPLE, window["stamps"][live, KEY]
        times[:, TIME] = window["times"][live, SCORED_AT]
        times[:, MOMENT] = times[:, CLOCK] = window["times"][live, LEARNED_AT]
        columns = (window[name][live] for name in ("scalars", "vectors", "labels"))
        ids = np.array(window["ids"], object)[live]
        self.process(Events(marks, times, *columns), ids, 0, size, Answers(self.plan, 0))
        counts = slice(books.LEARNED_COUNT, books.UNTUNED + 1)
        self.tally[counts] = tally[counts]
