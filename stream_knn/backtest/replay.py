"""Replays a file through the worker's own engine, and scores what it would have said."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np

from stream_knn.backtest.notices import notices
from stream_knn.backtest.scoreboard import Scoreboard
from stream_knn.backtest.summary import BacktestSummary, DriftSummary, JoinSummary
from stream_knn.backtest.timeline import Timeline
from stream_knn.config import Config
from stream_knn.engine import Engine
from stream_knn.prediction import Predictions

# A model that has seen little says little about the one that will run.
WARM_UP_SHARE: Final = 0.1
MAX_DRIFT_LISTED: Final = 200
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
    """Some of the last answers."""


def replay(
    config: Config,
    path: str | os.PathLike[str],
    *,
    warm_up: float = WARM_UP_SHARE,
    on_predictions: Callable[[Predictions], object] | None = None,
    on_progress: Progress = lambda stage, done, total: None,
) -> Backtest:
    """Backtest a file. The first `warm_up` share of its queries is answered but not scored."""
    timeline = Timeline(config, Path(path), lambda rows: on_progress("Reading", rows, None))
    engine, board = Engine(config), Scoreboard(config, timeline, int(timeline.queries * warm_up))
    drift: list[DriftSummary] = []
    latest = None
    for events in timeline:
        predictions = engine.process(events.batch)
        timeline.reject(events, predictions.refused)
        drift += _drift(engine, predictions, board.answered)[: MAX_DRIFT_LISTED - len(drift)]
        board.add(events, predictions)
        if latest is None or len(predictions) >= min(len(latest), _EXAMPLE_POOL):
            latest = predictions
        if on_predictions is not None:
            on_predictions(predictions)
        on_progress("Replaying", board.answered, timeline.queries)
    return Backtest(_summarize(engine, timeline, board, drift), engine, board, latest)


def _drift(engine: Engine, predictions: Predictions, answered: int) -> list[DriftSummary]:
    return [
        DriftSummary(
            answered + int(np.count_nonzero(predictions.counts["learned"] < event.learned)),
            event.time if event.time is not None and np.isfinite(event.time) else None,
            event.key,
            int(event.horizon),
            list(event.features),
        )
        for event in engine.take_drift_events()
    ]


def _summarize(
    engine: Engine, timeline: Timeline, board: Scoreboard, drift: list[DriftSummary]
) -> BacktestSummary:
    config, reader, stats, targets = engine.config, timeline.reader, engine.stats(), board.targets()
    join = JoinSummary(stats.waiting, stats.overdue, stats.expired, stats.unmatched + stats.early)
    return BacktestSummary(
        name=config.name,
        rows=reader.rows,
        rejected=reader.rejections.count,
        skipped=reader.skipped,
        queries=board.answered,
        warm_up=board.warm_up,
        learned=stats.learned,
        index=stats.index,
        targets=targets,
        low_support_rate=board.low_support_rate(),
        categories=board.categories(),
        join=join if config.joins else None,
        drift_events=stats.drift_events,
        drift=drift,
        feature_weights={} if config.fields.key else engine.feature_weights(),
        problems=reader.rejections.problems,
        notices=notices(timeline, targets, engine),
    )
