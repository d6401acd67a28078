"""Scores one deadline target's predictions by their event and their stage, and as alerts.

Items of the warm-up, and those of which it is not known whether they were late, are left out.
"""

from collections import Counter, defaultdict
from itertools import repeat
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.items.follower import Follower, ItemFate, ItemStep
from stream_knn.backtest.items.groups import GroupScores
from stream_knn.backtest.items.stage_rates import StageRates
from stream_knn.backtest.items.thresholds import ThresholdScores
from stream_knn.backtest.items.traces import Trace, Traces
from stream_knn.backtest.matcher import id_codes
from stream_knn.backtest.timeline import ReplayBatch
from stream_knn.config import Config
from stream_knn.event_time import event_times
from stream_knn.prediction import BY_QUERY, BY_TIMER, Predictions
from stream_knn.structs import Structs

# The commonest statuses are scored apart, and the rest together.
MAX_STAGES_APART: Final = 16
# Predictions are saved up, because scoring any number of them looks at every open item.
SCORED_AT_ONCE: Final = 32_768


class ItemScorer:
    def __init__(
        self, config: Config, name: str, statuses: Counter[str | None], warm_up: int
    ) -> None:
        self._name, self._target, self._warm_up = name, list(config.targets).index(name), warm_up
        common = [status for status, _ in statuses.most_common(MAX_STAGES_APART)]
        self._stages = {status: at for at, status in enumerate(common)}
        names = [*(status or "(none)" for status in common), "(other)"]
        self._stage_names = names if config.has_stages else []
        cutoff = None if config.watch is not None else config.targets[name].cutoff
        self._threshold = cutoff or config.alert_at
        is_watched = name == (config.watched or config.deadlines[0])
        self._thresholds = ThresholdScores(self._threshold) if is_watched else None
        self._follower, self._rates, self._traces = Follower(), StageRates(), Traces()
        self._by_event = defaultdict[str, GroupScores](GroupScores)
        self._by_stage = defaultdict[int, GroupScores](GroupScores)
        self._saved: list[tuple[Any, Array]] = []
        self._items = self._predictions = self._scored = 0

    def add(self, events: ReplayBatch, predictions: Predictions, opens: Array) -> None:
        """`opens` marks the predictions whose query opens an item."""
        if not len(predictions):
            return
        steps = self._steps(events, predictions)
        steps["fate"]["late"] = np.nan
        steps["fate"][opens] = self._fates(events, predictions.rows[opens])
        self._saved.append((steps, predictions.ids))
        if self._predictions >= self._scored + SCORED_AT_ONCE:
            self.flush()

    def _steps(self, events: ReplayBatch, predictions: Predictions) -> Structs[ItemStep]:
        answers, moments = predictions.targets[self._name], predictions.moments
        first, self._predictions = self._predictions, self._predictions + len(predictions)
        steps = ItemStep.new(
            len(predictions),
            place=id_codes(predictions.ids) + 1j * np.arange(first, self._predictions),
            key=events.keys[predictions.rows],
            time=moments["time"],
            sent=np.fmax(moments["time"], event_times(events.batch)[predictions.rows]),
            trigger=moments["trigger"],
            revision=moments["revision"],
            risk=np.where(np.isnan(answers.value), np.nan, answers.among(["1"])[1][:, 0]),
            timing=answers.timings,
        )
        if predictions.statuses is not None:
            stages = map(self._stages.get, predictions.statuses.tolist(), repeat(len(self._stages)))
            steps["stage"] = np.fromiter(stages, np.int64, len(steps))
        return steps

    def _fates(self, events: ReplayBatch, rows: Array) -> Structs[ItemFate]:
        assert events.fates is not None
        first, self._items = self._items, self._items + len(rows)
        return ItemFate.new(
            len(rows),
            number=1 + np.arange(first, self._items),
            began=events.batch.time[rows],
            closing_key=events.fates.closing_keys[rows],
            closed_at=events.fates.closed_at[rows],
            end=events.fates.ends[rows, self._target],
            due=events.fates.dues[rows, self._target],
            late=events.truth[rows, self._target],
        )

    def flush(self) -> None:
        """Score the predictions that were saved up."""
        if not self._saved:
            return
        steps: Any = np.concatenate([each for each, _ in self._saved])
        ids, until = np.concatenate([each for _, each in self._saved]), steps["key"][-1]
        self._saved, self._scored = [], self._predictions
        opened = self._follower.open(steps[~np.isnan(steps["fate"]["late"])])
        rows = self._follower.follow(steps)
        steps, ids = steps[rows], ids[rows]
        risks, etas = self._rates.advance(steps, until)
        counts = steps["fate"]["number"] > self._warm_up
        self._score(steps[counts], risks[counts], etas[counts])
        if self._thresholds is not None:
            late = opened["late"][opened["number"] > self._warm_up]
            self._thresholds.add(steps[counts], int(late.sum()))
            self._traces.add(steps[counts], ids[counts])

    def _score(self, steps: Structs[ItemStep], stage_risks: Array, stage_etas: Array) -> None:
        due = np.minimum(steps["timing"]["due"], steps["fate"]["due"])
        in_time = ~(steps["sent"] > due)
        is_first, is_timer = steps["trigger"] == BY_QUERY, steps["trigger"] == BY_TIMER
        events = {"first": is_first, "later": ~(is_first | is_timer), "timers": is_timer}
        stages = np.unique(steps["stage"]).tolist() if self._stage_names else []
        members: list[tuple[Any, Any, Array]] = [
            *((self._by_event, name, each) for name, each in events.items()),
            *((self._by_stage, each, ~is_timer & (steps["stage"] == each)) for each in stages),
        ]
        for groups, name, is_member in members:
            if len(rows := np.flatnonzero(is_member & in_time)):
                groups[name].add(steps[rows], stage_risks[rows], stage_etas[rows])

    def details(self) -> dict[str, Any]:
        """The fields of `TargetSummary` that only a deadline has."""
        stages = sorted(self._by_stage.items(), key=lambda each: (each[1].mean_age, each[0]))
        return {
            "events": {name: self._by_event[name].summary() for name in sorted(self._by_event)},
            "stages": {self._stage_names[at]: each.summary() for at, each in stages},
            "thresholds": self._thresholds and self._thresholds.summary(),
        }

    def traces(self) -> list[Trace]:
        return self._traces.pick(self._threshold, self._stage_names)
