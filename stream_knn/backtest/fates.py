"""What became of each item, judged from all of its events at once, by the join's own rules.

- An item's first query opens it, and its first outcome, cancel or forget closes it.
- A new due time counts if it comes while the item is open, and before the old one has passed.
- A later outcome corrects an earlier one. An item that was canceled takes none: it was late if it
  was overdue by then, and otherwise nothing is known of it.
- An id names a new item after a forget, or once the join has let go of the old one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.truth import Truth
from stream_knn.batch import ASK, CANCEL, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.config import Config
from stream_knn.engine.derived_labels import DEADLINE, PLAIN, target_units
from stream_knn.engine.join.settings import join_rules
from stream_knn.event_time import event_times


class Fates(NamedTuple):
    """For each event, how its item ended. Only a config with a deadline target needs these."""

    closing_keys: Array
    """complex [n]: the `EventOrder` key of the event that closed it; infinite if none did."""
    closed_at: Array
    """[n]: the time of that event."""
    ends: Array
    """[n, targets]: when it ended, by its last outcome, or NaN."""
    dues: Array
    """[n, targets]: the due time that finally counted."""


class Findings(NamedTuple):
    truth: Array
    """[n, targets]: for a query, its item's label; for any other event, what it makes known."""
    opens: Array
    """bool [n]: whether it is the query that opens an item."""
    fates: Fates | None

    def columns(self) -> list[Array]:
        return [self.truth, self.opens, *(self.fates or ())]


class FateFinder:
    """Takes events in the order of their ids, and each id's in the order in which they apply."""

    def __init__(self, config: Config, truth: Truth) -> None:
        self._config, self._truth, self._units = config, truth, target_units(config)
        self._movable = join_rules(config)["movable"] >> np.arange(len(self._units)) & 1 > 0
        self.forgotten = 0
        """The items that a forget has named."""

    def number_items(self, batch: Batch, codes: Array) -> Array:
        """Each event's item, counting from 0. `codes` tell the ids apart."""
        roles, begins = batch.roles, np.r_[True, codes[1:] != codes[:-1]]
        if self._config.joins:
            begins[1:] |= roles[:-1] == FORGET
            at, times = np.arange(len(batch)), event_times(batch)
            closing = np.maximum.accumulate(np.where(roles > ASK, at, -1))
            is_own = closing >= np.maximum.accumulate(np.where(begins, at, 0))
            is_long_after = times > times[closing] + self._config.join.patience
            anew = np.flatnonzero((roles == QUERY) & is_own & is_long_after)
            begins[anew[np.unique(closing[anew], return_index=True)[1]]] = True
        item: Array = np.cumsum(begins) - 1
        self.forgotten += len(np.intersect1d(item[roles == FORGET], item[roles != FORGET]))
        return item

    def find(self, batch: Batch, keys: Array, item: Array) -> Findings:
        roles, at, times = batch.roles, np.arange(len(batch)), event_times(batch)
        is_query, is_label = roles == QUERY, (roles == SAMPLE) | (roles == OUTCOME)
        opening, closing = _first(item, is_query), _first(item, roles > ASK)
        is_canceled = np.r_[roles == CANCEL, False][closing]
        # The updates that wait for a query are dropped if its outcome overtakes it too.
        is_applied = (roles == UPDATE) & (at < closing) & ((opening < closing) | is_canceled)
        starts = _known(_first, item, batch.starts, is_query)
        if is_applied.any():
            starts = self._moved(starts, batch, item, is_applied)
        starts = np.where(np.isnan(starts), _known(_first, item, batch.starts, is_label), starts)

        truth = self._truth.of(replace(batch, starts=starts))
        truth[~is_label | is_canceled] = np.nan
        if self._config.deadlines:
            self._keep_ends(truth, item)
            cancels = is_canceled & (at == closing)
            truth[cancels[:, None] & (self._units == DEADLINE) & (times[:, None] > starts)] = 1
        final, fates = _known(_last, item, truth, ~is_query), None
        if self._config.deadlines:
            ends = np.full_like(truth, np.nan)
            for target in np.flatnonzero(self._units == DEADLINE).tolist():
                ends[:, target] = np.where(np.isnan(truth[:, target]), np.nan, batch.labels[target])
            ends = _known(_last, item, ends, is_label)
            fates = Fates(np.r_[keys, np.inf][closing], np.r_[times, np.nan][closing], ends, starts)
        opens = at == opening if self._config.joins else is_query
        if self._config.joins:  # An item teaches the baselines once, however often it ends.
            for column in truth.T:
                column[at != _first(item, ~np.isnan(column))] = np.nan
        truth[opens] = final[opens]
        return Findings(truth, opens, fates)

    def _moved(self, starts: Array, batch: Batch, item: Array, is_applied: Array) -> Array:
        """The `starts` after the updates. All items take their first together, and so on."""
        updates = np.flatnonzero(is_applied & ~np.isnan(batch.starts).all(axis=1))
        if not len(updates):
            return starts
        ranks = np.arange(len(updates)) - np.searchsorted(item[updates], item[updates])
        own = starts[np.searchsorted(item, np.arange(item[-1] + 1)).clip(max=len(item) - 1)]
        moved_at = np.full(len(own), -np.inf)
        turns = np.split(updates[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum())
        for rows in turns:
            items, time, new = item[rows], batch.time[rows, None], batch.starts[rows]
            may_move = self._movable & ~((time > own[items]) | (time < moved_at[items, None]))
            takes = ~np.isnan(new) & (may_move | np.isnan(own[items]))
            own[items] = np.where(takes, new, own[items])
            moves = (takes & (self._units == DEADLINE)).any(axis=1)
            moved_at[items[moves]] = time[moves, 0]
        return np.asarray(own[item])

    def _keep_ends(self, truth: Array, item: Array) -> None:
        """An outcome that brings a further target does not correct when a deadline was met."""
        at, adds = np.arange(len(item)), np.zeros(len(item), bool)
        for target in np.flatnonzero(self._units == PLAIN).tolist():
            adds |= at == _first(item, ~np.isnan(truth[:, target]))
        for target in np.flatnonzero(self._units == DEADLINE).tolist():
            truth[adds & (at > _first(item, ~np.isnan(truth[:, target]))), target] = np.nan


def _first(item: Array, among: Array) -> Array:
    """For each event, the first of its item's that `among` marks, or else the number of events."""
    first = np.full(item[-1] + 1, len(item))
    np.minimum.at(first, item[among], np.flatnonzero(among))
    return np.asarray(first[item])


def _last(item: Array, among: Array) -> Array:
    """The last of them, or else -1."""
    last = np.full(item[-1] + 1, -1)
    np.maximum.at(last, item[among], np.flatnonzero(among))
    return np.asarray(last[item])


def _known(
    pick: Callable[[Array, Array], Array], item: Array, values: Array, among: Array
) -> Array:
    """For each event and column, its item's first or last value that is not NaN."""
    columns = [np.r_[each, np.nan][pick(item, among & ~np.isnan(each))] for each in values.T]
    return np.column_stack(columns)
