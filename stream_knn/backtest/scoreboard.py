"""Adds up the scores of a backtest: in all, over time, by flag and by category."""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.scorers import MEASURE_ROWS, ClassScorer, Measures, NumberScorer
from stream_knn.backtest.summary import CategorySummary, Scores, Slice, TargetSummary
from stream_knn.backtest.timeline import CategoryValues, ReplayBatch, Timeline
from stream_knn.batch import ASK
from stream_knn.config import Config
from stream_knn.prediction import Predictions

# The points of a chart over time, and the fewest queries behind one.
MAX_PERIODS: Final = 50
_PERIOD_QUERIES: Final = 50
_SHORT_RUN: Final = 16  # Shorter runs are quicker to add up query by query.


class Tally:
    """Sums of measures for each group of queries."""

    def __init__(self, groups: int, targets: Collection[str]) -> None:
        self._sums = np.zeros((2 + len(targets) * MEASURE_ROWS, groups))
        self.queries, self.flagged = self._sums[:2]
        tables = np.split(self._sums[2:], len(targets))
        self.targets = dict(zip(targets, map(Measures, tables), strict=True))

    def add(self, groups: Array, measures: Array) -> None:
        """`measures` stacks a row of ones, the low-support flags, and each target's table."""
        if len(groups):  # Periods and flags come in long runs, which are quick to sum.
            starts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]]))
            if len(starts) < len(groups) // _SHORT_RUN:
                groups, measures = groups[starts], np.add.reduceat(measures, starts, axis=1)
        groups = groups.astype(np.intp)
        for sums, measure in zip(self._sums, measures, strict=True):
            sums += np.bincount(groups, measure, len(sums))


class Scoreboard:
    def __init__(self, config: Config, timeline: Timeline, warm_up: int) -> None:
        self._config, self._total, self.warm_up = config, timeline.items, warm_up
        self.answered = 0
        self.scorers = {
            name: ClassScorer(target, classes) if target.is_class else NumberScorer()
            for (name, target), classes in zip(
                config.targets.items(), timeline.truth.classes, strict=True
            )
        }
        periods = min(MAX_PERIODS, max(self._total // _PERIOD_QUERIES, 1))
        self.periods = Tally(periods, self.scorers)
        self.period_starts = np.full(periods, np.nan)
        self._flags = Tally(2, self.scorers)
        self._categories = {
            name: (category, Tally(len(category.values) + 2, self.scorers))
            for name, category in timeline.categories.items()
        }

    def add(self, events: ReplayBatch, predictions: Predictions) -> None:
        """`predictions` are the answers to the queries that open the batch's items."""
        batch, asked, flagged = events.batch, predictions.rows, predictions.low_support
        start = max(self.warm_up - self.answered, 0)
        teaches = batch.roles > ASK
        parts = [np.ones(len(asked)), flagged]
        for truth, (name, scorer) in zip(events.truth.T, self.scorers.items(), strict=True):
            known = teaches & ~np.isnan(truth)
            seen = np.cumsum(known)[asked]
            answers, actual = predictions.targets[name], truth[asked]
            if answers.timings is not None:
                actual[predictions.moments["time"] > answers.timings["due"]] = np.nan
            parts.append(scorer.measure(answers, actual, truth[known], seen, start))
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
        return _mean(self._flags.flagged.sum(), self._flags.queries.sum())

    def targets(self) -> dict[str, TargetSummary]:
        summaries = {}
        for name, scorer in self.scorers.items():
            sums = self._flags.targets[name]
            count = float(sums.scored.sum())
            totals = zip(sums.errors.sum(1).tolist(), sums.squares.sum(1).tolist(), strict=True)
            model, *baselines = (
                scorer.scores(at, error / count, square / count) if count else Scores()
                for at, (error, square) in enumerate(totals)
            )
            unflagged, flagged = (Slice(int(sums.scored[at]), _error(sums, at)) for at in (0, 1))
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
            rows = [
                CategorySummary(
                    value,
                    int(queries),
                    float(tally.flagged[at] / queries),
                    {target: _error(sums, at) for target, sums in tally.targets.items()},
                )
                for at, value in enumerate([*values, "(other)", "(missing)"])
                if (queries := tally.queries[at])
            ]
            summaries[name] = sorted(rows, key=lambda row: (-row.queries, row.value))
        return summaries


def _groups(category: CategoryValues, codes: Array) -> Array:
    """Each code's position among the known ones. Two more groups hold other and missing values."""
    known = np.array([*sorted(category.values), np.inf])
    positions = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[positions] == codes, positions, len(known) - 1 + np.isnan(codes))


def _error(sums: Measures, group: int) -> float | None:
    return _mean(sums.errors[0, group], sums.scored[group])


def _mean(total: float, count: float) -> float | None:
    return float(total / count) if count else None
