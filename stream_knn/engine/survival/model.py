"""One survival model: a window of spells, its index, and what is fitted to it.

Events are handled in rounds, as a learner's are. `admit_spells` changes the window and requests
searches; the index makes them together; `forecast_items` records fates and answers, in order. A
round ends at each *review*, a fixed count of changes, where all the periodic work is done.
"""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.context import REFRESH_EVERY
from stream_knn.engine.item_events import FIRST_STAGE, JoinedEvents
from stream_knn.engine.learner.window_update import MIN_ANONYMOUS
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.stats import DriftEvent
from stream_knn.engine.survival import admission
from stream_knn.engine.survival.admission import admit_spells, index_spells
from stream_knn.engine.survival.answers import TimedStats
from stream_knn.engine.survival.context import SurvivalContext
from stream_knn.engine.survival.forecast import forecast_items
from stream_knn.engine.survival.sampling import MOSTLY, mature_count, share_to_keep
from stream_knn.engine.survival.spells import (
    PROMISE,
    STAGE,
    Spell,
    SpellColumns,
    SpellWindow,
    SurvivalStatus,
    spell_points,
)
from stream_knn.engine.survival.stages.disruptions import active, find_disruptions
from stream_knn.engine.survival.stages.refit import no_stages, refit_stages
from stream_knn.engine.survival.stages.table import Disruption, Stage, Stages, TrendColumn
from stream_knn.engine.survival.tracks import Tracks
from stream_knn.features.distance import build_distance, find_units
from stream_knn.features.scaling import Fence, Scales, estimate_scales
from stream_knn.index.auto import choose_index, new_index
from stream_knn.index.base import Index
from stream_knn.index.exact.index import ExactIndex
from stream_knn.index.search_batch import SearchRequest
from stream_knn.jit.basics import NONE
from stream_knn.jit.hashmap import new_map
from stream_knn.structs import assign

# The changes between two reviews, and between two refits: a share of the window, within bounds.
_REVIEW_GAP: Final = 1 / 32, 8, 256
# On a slow stream these will do instead: so many changes, and this share of the longest period.
_SLOW_STREAM_GAP: Final = 32, 0.25
_REFIT_GAP: Final = 1 / 2, 8, 3072
_EXPIRY_STEPS: Final = 4  # expired spells are erased this often in each `max_age`
_SCALE_ROWS: Final = 1024
_FEW_SPELLS: Final = 256  # with fewer, forgetting one is followed by a refit
_STAGE_DISTANCE: Final = 30.0  # between two stages, in typical distances


def _gap(rule: tuple[float, int, int], spells: int) -> int:
    share, least, most = rule
    return min(max(int(share * spells), least), most)


class SurvivalModel:
    def __init__(self, context: SurvivalContext, key: str | None = None) -> None:
        self._context, self._key = context, key
        self._begin()

    def _begin(self) -> None:
        context, config = self._context, self._context.config
        max_age = config.window.max_age or np.inf
        self._status = SurvivalStatus.new(size=context.size, max_age=max_age)
        self.window = SpellWindow(context.encoding, len(config.targets), self._status)
        self.stats = TimedStats.new(len(config.targets))
        self.stages, self._gains = no_stages(context.encoding), np.ones(len(context.encoding.names))
        self._table = new_map(0)
        self.index: Index = ExactIndex(self.window)
        self._rescale()
        self._set_distance()

    def process(
        self, part: JoinedEvents, at: int, stop: int, tracks: Tracks, output: OutputBuffers
    ) -> None:
        """Handle the events from `at` to `stop`."""
        context, shared, events = self._context, self._context.forecasting, part.events[:]
        while at < stop:
            window, start, first = self.window, at, self.window.hi
            samples, columns = (
                window.samples[:],
                SpellColumns(self._status, window.spells, context.sources)[:],
            )
            reason, at, count = admit_spells(
                samples,
                columns,
                self._table,
                (events, part.items),
                (at, stop),
                context.searches[:],
                shared.plans,
                context.config.model.adaptive,
            )
            if window.hi > first:
                entering = (shared.plans["own"][: at - start] != NONE).nonzero()[0]
                window.ids[first - window.samples.base : window.span.stop] = part.ids[
                    start + entering
                ]
            if count:
                self.index.search(context.searches, count)
            model = samples, columns, self.stages[:], self._metric[:], self.stats
            given, out = (events, part.items, part.starts), (output.neighbors[:], output.timed[:])
            listed = forecast_items(model, context.common, given, (start, at), tracks[:], out)
            if listed and len(window.ids):
                answers, rows = shared.listed_answers[:listed], shared.listed_rows[:listed]
                output.predictions.neighbor_ids[answers] = window.ids[rows]
            if reason == admission.WINDOW_FULL:
                self._make_room()
            elif reason == admission.REVIEW:
                self._review(part.events.headers["label_clock"].item(at - 1))
            elif reason == admission.EMPTIED:
                self._begin()

    def _make_room(self) -> None:
        self.window.reserve(min(8 + self.window.hi - self.window.lo, 2 * REFRESH_EVERY))
        self._index_ids()

    def _index_ids(self) -> None:
        self._table = new_map(len(self.window.ids))
        index_spells(self.window.samples, self._status, self._table)

    def _review(self, clock: float) -> None:
        status, window = self._status, self.window
        changes, now = status["changes"].item(), status["now"].item()
        status["next_review"] = changes + _gap(_REVIEW_GAP, window.live)
        if clock > status["next_expiry"].item():
            self._expire(clock)
        if changes >= status["next_refit"].item():
            status["next_refit"] = changes + _gap(_REFIT_GAP, window.live)
            self._refit(now)
        spells = window.spells[window.span]
        is_open = (spells["closed"] == np.inf) & (spells["is_gone"] == 0)
        # Overdue items are left out of these counts, since some may never end.
        is_awaited = is_open & ~(spells["due"] < now)
        config = self._context.config
        status["mature"] = window.lo + (
            mature_count(is_open, MOSTLY)
            if config.model.adaptive or not config.deadlines
            else mature_count(is_awaited, 1.0)
        )
        status["kept_share"] = share_to_keep(
            self._context.size, int(is_open.sum()), spells["stands_for"][is_awaited].sum()
        )
        if config.model.adaptive:
            self._look_for_disruptions(now)
            status["early_review"] = changes + _SLOW_STREAM_GAP[0]
            status["early_review_at"] = clock + (
                _SLOW_STREAM_GAP[1] * self.stages.rows["period"].max() or np.inf
            )
        if window.hi >= status["next_index_refresh"].item():
            status["next_index_refresh"] = window.hi + REFRESH_EVERY
            self._refresh_index()

    def _expire(self, clock: float) -> None:
        """Erase the spells that are too old, which answers have already been passing over."""
        status, window = self._status, self.window
        max_age, rows = status["max_age"].item(), window.live_rows()
        status["next_expiry"] = clock + max_age / _EXPIRY_STEPS
        if len(rows := rows[window.spells["closed"][rows] < clock - max_age]):
            status["version"] += 1
            status["live"] -= len(rows)
            window.samples.headers["died_at"][rows] = status["version"].item()
            self.erase(window.samples.headers["id_hash"][rows])
            self._index_ids()

    def _refit(self, now: float) -> None:
        context, window = self._context, self.window
        self._rescale()
        present = self._scales.present
        is_rare = np.any((present > 0) & (present < MIN_ANONYMOUS))
        self._status["has_rare_values"] = window.live < _FEW_SPELLS or is_rare
        if context.config.model.adaptive:
            self.stages, gains = refit_stages(
                context.encoding, window, self._scales, self.stages, now
            )
            self._gains = self._gains if context.encoding.cosine else gains
        self._set_distance()
        # Exact search is by far the faster, also beside a graph of so few adaptive spells.
        model = context.config.model
        if context.encoding.is_long.any() and not (model.adaptive and model.index == "hnsw"):
            name = choose_index(context.config, self._metric, window.live, self.index, np.empty(0))
            if name != self.index.name:
                self._begin_index(name)

    def _rescale(self) -> None:
        samples, rows = self.window.samples, self.window.spaced_rows(_SCALE_ROWS)
        self._scales = estimate_scales(
            self._context.encoding, samples.scalars, samples.vectors, rows
        )

    def _set_distance(self) -> None:
        """The promise and the stage are weighed in units of the features' typical differences."""
        encoding, gains = self._context.encoding, self._gains.copy()
        units, features = find_units(encoding, self._scales), len(self._context.config.features)
        typical = (units.typical * encoding.weights)[:features]
        for at, name in enumerate(encoding.names[features:], features):
            if name == PROMISE:
                gains[at] *= typical.mean() / units.typical[at]
            elif name == STAGE:
                gains[at] = _STAGE_DISTANCE * (typical * gains[:features]).sum()
        self._metric = build_distance(encoding, units, gains, np.zeros((0, encoding.numbers)))
        self.index.set_distance(self._metric, self._scales)

    def _begin_index(self, name: str) -> None:
        self.index = new_index(
            name, self.window, self._context.size, self._context.config.model.recall
        )
        self.index.set_distance(self._metric, self._scales)

    def _refresh_index(self) -> None:
        """An approximate index is audited on the newest spell's own point."""
        window, searches = self.window, self._context.searches
        self.index.refresh()
        if self.index.audit_gap and len(rows := window.live_rows()):
            searches.scalars[0], searches.vectors[0] = (
                window.samples.scalars[rows[-1]],
                window.samples.vectors[rows[-1]],
            )
            searches.requests[:1] = SearchRequest.new(
                start=window.lo,
                stop=window.hi,
                oldest=window.lo,
                version=self._status["version"],
                has_dead=True,
                exclude_seq=window.samples.base + rows[-1],
            )
            self.index.search(searches, 1)
            self.index.audit(searches, 0)

    def _look_for_disruptions(self, now: float) -> None:
        window, encoding, engine = self.window, self._context.encoding, self._context.engine
        if not self.stages.rows["period"].any():
            return
        found = find_disruptions(
            self.stages, window.spells[window.span], window.samples.scalars[window.span], now
        )
        known, self.stages = (
            active(self.stages.disruptions),
            self.stages._replace(disruptions=found),
        )
        for (stage, column, code), pace in active(found).items():
            if (stage, column, code) not in known:
                features = (
                    [] if column == NONE else [encoding.names[encoding.scalar_features[column]]]
                )
                learned = self._status["ends"].item()
                event = DriftEvent(
                    self._key, learned, now, window.live, features, self.name_of(stage), None, pace
                )
                engine.report_disruption(event, None if column == NONE else code)

    def name_of(self, stage: float) -> str:
        """A stage's status, or the empty text if it has none."""
        code = self._status["first_status"].item() if stage == FIRST_STAGE else stage
        return self._context.engine.vocabulary.codes.texts.get(code, "")

    def status_codes(self) -> list[float]:
        """Those whose names `name_of` may need."""
        stages = np.unique(self.window.spells["stage"][self.window.live_rows()])
        return [
            *stages.tolist(),
            *self.stages.rows["code"].tolist(),
            self._status["first_status"].item(),
        ]

    @property
    def expiry(self) -> float:
        """The reading of the labels' clock after which its newest spell is too old."""
        newest: Any = self.window.samples.headers[self.window.span.stop - 1]
        return float(newest["label_clock"] + self._status["max_age"].item())

    def erase(self, id_hashes: Array) -> None:
        """Keep what is left of these forgotten items out of every later `state`."""
        self.window.erase(id_hashes)
        self.index.note_forgotten(id_hashes)

    def state(self) -> dict[str, Any]:
        return {
            "status": self._status.copy(),
            "window": self.window.state(),
            "stats": self.stats.copy(),
            "fitted": {
                "scales": {name: part.copy() for name, part in self._scales._asdict().items()},
                "gains": self._gains.copy(),
                "stages": {name: part.copy() for name, part in self.stages._asdict().items()},
                "index": {"name": self.index.name} | self.index.state(),
            },
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "fitted" not in state:
            self._adopt(state)
            return
        assign(self._status, state["status"])
        assign(self.stats, state["stats"])
        self.window.restore(state["window"])
        self._index_ids()
        fitted = state["fitted"]
        scales, stages = fitted["scales"], fitted["stages"]
        self._scales = Scales(**scales | {"fences": Fence.restore(scales["fences"])})
        self._gains = np.array(fitted["gains"])
        self.stages = Stages(
            Stage.restore(stages["rows"]),
            TrendColumn.restore(stages["columns"]),
            np.array(stages["slopes"]),
            np.array(stages["effects"]),
            Disruption.restore(stages["disruptions"]),
        )
        self._set_distance()
        self._begin_index(fitted["index"]["name"])
        self.index.restore(fitted["index"])

    def _adopt(self, state: dict[str, Any]) -> None:
        """Take the newest of some spells whose points have only the features, and fit all."""
        context, status, config = self._context, self._status, self._context.config
        window = {name: each[-context.size :] for name, each in state["window"].items()}
        window["spells"] = spells = Spell.restore(window["spells"])
        headers, promises = window["headers"], np.full(len(spells), np.nan)
        if config.deadlines:
            promises = (
                window["labels"][:, list(config.targets).index(config.deadlines[0])]
                - headers["time"]
            )
        window["scalars"] = spell_points(
            context.sources, window["scalars"], promises, spells["stage"]
        )
        for name in ("hi", "version", "ends", "now", "first_status"):
            status[name] = state["status"][name]
        status["lo"], status["live"] = (
            status["hi"] - len(spells),
            np.count_nonzero(spells["is_gone"] == 0),
        )
        status["next_refit"] = 0
        assign(self.stats, state["stats"])
        self.window.restore(window)
        self._index_ids()
        self._review(headers["label_clock"].max(initial=-np.inf))
