"""Replays a file through the worker's own engine, and scores what it would have said."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np
from msgspec import structs

from stream_knn.alert import CHANGES
from stream_knn.backtest.drift_log import DriftLog
from stream_knn.backtest.items.scorer import ItemScorer
from stream_knn.backtest.items.traces import Trace
from stream_knn.backtest.notices import notices
from stream_knn.backtest.scoreboard import Scoreboard
from stream_knn.backtest.summary import BacktestSummary, JoinSummary
from stream_knn.backtest.timeline import ReplayBatch, Timeline
from stream_knn.batch import ASK, UPDATE
from stream_knn.config import Config
from stream_knn.engine import Engine
from stream_knn.prediction import BY_ASK, BY_QUERY, BY_UPDATE, TRIGGERS, Predictions

# A model that has seen little says little about the one that will run.
WARM_UP_SHARE: Final = 0.1
# The fewest answers from which a report can pick telling examples.
_EXAMPLE_POOL: Final = 200

Progress = Callable[[str, int, int | None], None]
"""A callback that is told the stage, how much of it is done, and its total if that is known."""


@dataclass
class Backtest:
    summary: BacktestSummary
    engine: Engine
    scoreboard: Scoreboard
    latest: Predictions | None
    """Some of the last answers to queries."""
    traces: dict[str, list[Trace]]
    """For each deadline target, a few telling items."""


def replay(
    config: Config,
    path: str | os.PathLike[str],
    *,
    warm_up: float = WARM_UP_SHARE,
    on_predictions: Callable[[Predictions], object] | None = None,
    on_progress: Progress = lambda stage, done, total: None,
) -> Backtest:
    """Backtest a file. The first `warm_up` share of its items is answered but not scored.

    `on_predictions` is given every prediction and alert, in parts.
    """
    timeline = Timeline(config, Path(path), lambda rows: on_progress("Reading", rows, None))
    run = _Run(config, timeline, int(timeline.items * warm_up))
    for events in timeline:
        run.play(events, on_predictions)
        on_progress("Replaying", run.board.answered, timeline.items)
    return run.finish()


class _Run:
    def __init__(self, config: Config, timeline: Timeline, warm_up: int) -> None:
        self._timeline, self._engine = timeline, Engine(config)
        self.board, self._drift = Scoreboard(config, timeline, warm_up), DriftLog(timeline)
        self._scorers = {
            name: ItemScorer(config, name, timeline.statuses, warm_up) for name in config.deadlines
        }
        self._latest: Predictions | None = None
        self._triggers, self._changes = np.zeros(len(TRIGGERS), int), np.zeros(len(CHANGES), int)
        self._updates_and_asks = 0

    def play(self, events: ReplayBatch, emit: Callable[[Predictions], object] | None) -> None:
        roles, parts = events.batch.roles, []
        self._updates_and_asks += int(np.count_nonzero((roles == UPDATE) | (roles == ASK)))
        for part in self._engine.process_in_parts(events.batch):
            self._timeline.reject(events, part.refused)
            triggers = part.moments["trigger"]
            self._triggers += np.bincount(triggers, minlength=len(TRIGGERS))
            self._changes += np.bincount(part.alerts.entries["change"], minlength=len(CHANGES))
            opens = events.opens[part.rows] & (triggers == BY_QUERY)
            for scorer in self._scorers.values():
                scorer.add(events, part, opens)
            parts.append(part if opens.all() else part.take(np.flatnonzero(opens)))
            if emit is not None:
                emit(part)
        queries = parts[0] if len(parts) == 1 else Predictions.concatenate(parts)
        self._drift.add(self._engine, queries, self.board.answered)
        self.board.add(events, queries)
        if self._latest is None or len(queries) >= min(len(self._latest), _EXAMPLE_POOL):
            self._latest = queries

    def finish(self) -> Backtest:
        for scorer in self._scorers.values():
            scorer.flush()
        traces = {name: scorer.traces() for name, scorer in self._scorers.items()}
        return Backtest(self._summarize(), self._engine, self.board, self._latest, traces)

    def _summarize(self) -> BacktestSummary:
        engine, timeline, board = self._engine, self._timeline, self.board
        config, reader, stats = engine.config, timeline.reader, engine.stats()
        targets = board.targets()
        for name, scorer in self._scorers.items():
            targets[name] = structs.replace(targets[name], **scorer.details())
        join = JoinSummary(
            waiting=stats.waiting,
            overdue=stats.overdue,
            expired=stats.expired,
            unmatched=stats.unmatched + stats.early,
            canceled=stats.canceled,
            skipped_updates=stats.skipped_updates + stats.early_updates,
            timers=stats.timers,
        )
        alerts = dict(zip(CHANGES, self._changes.tolist(), strict=True))
        return BacktestSummary(
            name=config.name,
            rows=reader.rows,
            rejected=reader.rejections.count,
            skipped=reader.skipped,
            queries=board.answered,
            warm_up=board.warm_up,
            predictions=dict(zip(TRIGGERS, self._triggers.tolist(), strict=True)),
            unanswered=self._updates_and_asks - int(self._triggers[[BY_UPDATE, BY_ASK]].sum()),
            forgotten=timeline.forgotten,
            alerts=None if config.watch is None else alerts,
            learned=stats.learned,
            index=stats.index,
            targets=targets,
            low_support_rate=board.low_support_rate(),
            categories=board.categories(),
            join=join if config.joins else None,
            drift_events=stats.drift_events,
            disruptions=self._drift.disruptions,
            drift=self._drift.listed,
            feature_weights={} if config.fields.key else engine.feature_weights(),
            problems=reader.rejections.problems,
            notices=notices(timeline, targets, engine),
        )
