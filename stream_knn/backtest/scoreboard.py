"""Adds up the scores of a backtest: in all, over time, by flag and by category."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.scorers import (
    ERROR,
    MEASURES,
    PREDICTORS,
    SCORED,
    SQUARE,
    ClassScorer,
    NumberScorer,
)
from stream_knn.backtest.summary import CategorySummary, Scores, Slice, TargetSummary
from stream_knn.backtest.timeline import CategoryValues, ReplayBatch, Timeline
from stream_knn.batch import OUTCOME, SAMPLE
from stream_knn.config import Config
from stream_knn.prediction import Predictions

# The points of a chart over time, and the fewest queries behind one.
MAX_PERIODS: Final = 50
_PERIOD_QUERIES: Final = 50
_SHORT_RUN: Final = 16  # Shorter runs are quicker to add up query by query.
# The rows of a tally: queries, flagged queries, then `MEASURES` for each target.
QUERIES, FLAGGED, _TARGETS = range(3)


class Tally:
    """Sums of measures for each group of queries."""

    def __init__(self, groups: int, targets: int) -> None:
        self.sums = np.zeros((_TARGETS + targets * MEASURES, groups))

    def add(self, groups: Array, measures: Array) -> None:
        if len(groups):  # Periods and flags come in long runs, which are quick to sum.
            starts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]]))
            if len(starts) < len(groups) // _SHORT_RUN:
                groups, measures = groups[starts], np.add.reduceat(measures, starts, axis=1)
        groups = groups.astype(np.intp)
        for sums, measure in zip(self.sums, measures, strict=True):
            sums += np.bincount(groups, measure, len(sums))

    def of_target(self, position: int) -> Array:
        return self.sums[_TARGETS + position * MEASURES :][:MEASURES]


class Scoreboard:
    def __init__(self, config: Config, timeline: Timeline, warm_up: int) -> None:
        self._config, self._total, self._warm_up = config, timeline.queries, warm_up
        self.answered = 0
        self.scorers = {
            name: ClassScorer(target, classes) if target.is_class else NumberScorer()
            for (name, target), classes in zip(
                config.targets.items(), timeline.truth.classes, strict=True
            )
        }
        periods = min(MAX_PERIODS, max(self._total // _PERIOD_QUERIES, 1))
        self.periods = Tally(periods, len(self.scorers))
        self.period_starts = np.full(periods, np.nan)
        self._flags = Tally(2, len(self.scorers))
        self._categories = {
            name: (category, Tally(len(category.values) + 2, len(self.scorers)))
            for name, category in timeline.categories.items()
        }

    def add(self, events: ReplayBatch, predictions: Predictions) -> None:
        batch, asked, flagged = events.batch, predictions.rows, predictions.low_support
        start = max(self._warm_up - self.answered, 0)
        teaches = (batch.roles == SAMPLE) | (batch.roles == OUTCOME)
        parts = [np.ones(len(asked)), flagged]
        for truth, (name, scorer) in zip(events.truth.T, self.scorers.items(), strict=True):
            known = teaches & ~np.isnan(truth)
            seen = np.cumsum(known)[asked]
            answers = predictions.targets[name]
            parts.append(scorer.measure(answers, truth[asked], truth[known], seen, start))
        measures = np.vstack(parts)
        periods = (self.answered + np.arange(len(asked))) * len(self.period_starts) // self._total
        self.periods.add(periods, measures)
        np.fmin.at(self.period_starts, periods, batch.time[asked])
        self._flags.add(flagged[start:], measures[:, start:])
        for category, tally in self._categories.values():
            groups = _groups(category, batch.values[asked[start:], category.column])
            tally.add(groups, measures[:, start:])
        self.answered += len(asked)

    def low_support_rate(self) -> float | None:
        return _mean(*self._flags.sums[[FLAGGED, QUERIES]].sum(axis=1))

    def targets(self) -> dict[str, TargetSummary]:
        summaries = {}
        for position, (name, scorer) in enumerate(self.scorers.items()):
            by_flag = self._flags.of_target(position)
            sums = by_flag.sum(axis=1).tolist()
            count = sums[SCORED]
            model, *baselines = (
                scorer.scores(at, sums[ERROR + at] / count, sums[SQUARE + at] / count)
                if count
                else Scores()
                for at in range(PREDICTORS)
            )
            unflagged, flagged = (
                Slice(int(each[SCORED]), _mean(each[ERROR], each[SCORED])) for each in by_flag.T
            )
            summaries[name] = TargetSummary(
                kind=self._config.targets[name].kind,
                scored=int(count),
                model=model,
                baselines=dict(zip(scorer.baselines, baselines, strict=True)),
                flagged=flagged,
                unflagged=unflagged,
                **scorer.details(),
            )
        return summaries

    def categories(self) -> dict[str, list[CategorySummary]]:
        """For each category feature, its values from the most to the least common."""
        summaries: dict[str, list[CategorySummary]] = {}
        for name, (category, tally) in self._categories.items():
            values = [category.values[code] for code in sorted(category.values)]
            targets = {each: tally.of_target(at) for at, each in enumerate(self.scorers)}
            rows = [
                CategorySummary(
                    value,
                    int(queries),
                    float(tally.sums[FLAGGED, at] / queries),
                    {each: _mean(s[ERROR, at], s[SCORED, at]) for each, s in targets.items()},
                )
                for at, value in enumerate([*values, "(other)", "(missing)"])
                if (queries := tally.sums[QUERIES, at])
            ]
            summaries[name] = sorted(rows, key=lambda row: (-row.queries, row.value))
        return summaries


def _groups(category: CategoryValues, codes: Array) -> Array:
    """The position of each code among the known ones, which other and missing values follow."""
    known = np.array([*sorted(category.values), np.inf])
    positions = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[positions] == codes, positions, len(known) - 1 + np.isnan(codes))


def _mean(total: float, count: float) -> float | None:
    return float(total / count) if count else None
