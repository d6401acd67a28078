"""Decides which of a step's rows a shard applies, and which results it publishes. It does no I/O.

It serves the configs that follow items. `marks.py` says who speaks for an item.

- A reply is sent by the worker that replies for its message's partition. With `fields.key`, the
  item's shard answers an update or an ask instead, and goes by its mark.
- A timer or an alert is sent by its item's speaker, unless the mark shows that it has been.
- What is left to others is kept in `unsent.py`, in case their partitions come to this worker.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from aiokafka import TopicPartition

from stream_knn.alert import Alerts
from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, UPDATE
from stream_knn.config import Config
from stream_knn.kafka.cursors import NEVER
from stream_knn.kafka.marks import Duty, OffsetMark, covers
from stream_knn.kafka.messages import Address
from stream_knn.kafka.shards.item_homes import ItemHomes
from stream_knn.kafka.shards.item_rows import ItemRows, at_or_past
from stream_knn.kafka.shards.unconfirmed import Unconfirmed
from stream_knn.kafka.shards.unsent import MAX_PREDICTIONS, KeptPredictions, Unsent, UnsentAlerts
from stream_knn.kafka.sink.partitioner import partitions_of_texts
from stream_knn.kafka.sink.serializer import ShardAlerts, ShardOutput
from stream_knn.kafka.topology import Topology
from stream_knn.prediction import BY_TIMER, BY_UPDATE, Predictions

log = logging.getLogger(__name__)


class Speaker:
    """`saved` is its own state, and `learned` the shard's offsets in the same snapshot."""

    def __init__(
        self, config: Config, shard: int | None, saved: dict[str, Any], learned: OffsetMark
    ) -> None:
        self._shard, self._duty = shard, Duty(1 + (shard or 0), {shard or 0: {}})
        self._homes = None
        if shard is not None and config.joins:
            self._homes = ItemHomes(config, shard, saved.get("homes"))
        self._keeps_predictions = Topology(config).keeps_predictions
        self._alerts = UnsentAlerts(saved.get("alerts"))
        self.unconfirmed = Unconfirmed(config.has_stages, saved.get("unconfirmed"))
        self._predictions = Unsent[KeptPredictions](MAX_PREDICTIONS)
        self._predictions.begins = learned
        self.history_end: float = saved.get("history_end", -np.inf)
        """Timers and alerts from before this time belong to a warm start's history."""
        self.delivered: OffsetMark = {}
        """What every mark and replying cursor is known to cover. Another thread may set it."""
        self._is_rebuilding = not learned
        self._ahead: dict[int, OffsetMark] = {}
        """The marks that the shard has yet to pass."""
        # These hold for the step that is being applied.
        self._reached: OffsetMark = {}
        self._was_said: dict[int, Array] = {}
        self._is_left_to_others = np.empty(0, bool)

    def assume(self, duty: Duty, reply_from: OffsetMark) -> list[ShardOutput | ShardAlerts]:
        """Speak for other items from now on. Returns what is owed for them, in order."""
        self._duty, self._ahead = duty, dict(duty.marks)
        if self._alerts.begins and self._behind(self._alerts.begins):
            log.warning("more alerts were unsent than a shard keeps; the oldest may be missing")
        owed: list[ShardOutput | ShardAlerts] = []
        for reached, kept in self._predictions:
            predictions = kept.output.predictions
            is_owed = np.where(
                predictions.moments["trigger"] == BY_TIMER,
                np.isin(self._partitions_of(predictions.ids), self._behind(reached)),
                at_or_past(kept.partitions, kept.origins, kept.offsets, reply_from),
            )
            if is_owed.any():
                owed.append(kept.output.take(np.flatnonzero(is_owed)))
        for reached, alerts in self._alerts:
            is_owed = np.isin(self._partitions_of(alerts.ids), self._behind(reached))
            if is_owed.any():
                owed.append(ShardAlerts(alerts.take(np.flatnonzero(is_owed)), self._shard))
        return owed

    def _behind(self, offsets: OffsetMark) -> list[int]:
        return [number for number, mark in self._duty.marks.items() if not covers(mark, offsets)]

    def _partitions_of(self, ids: Array) -> Array:
        """int64 [n]: the queries partition whose owner speaks for each item."""
        if self._shard is None and self._duty.partitions > 1:
            return partitions_of_texts(ids.tolist(), self._duty.partitions)
        return np.full(len(ids), self._shard or 0)

    def restart(self, partition: TopicPartition) -> None:
        self._alerts.restart(partition)
        self._predictions.restart(partition)
        self.delivered = {}

    def select(
        self, rows: ItemRows, learned: OffsetMark, reached: OffsetMark, reply_from: OffsetMark
    ) -> ItemRows:
        """The rows for the engine, of a step that takes the shard from `learned` to `reached`."""
        batch = rows.records.batch
        roles, is_new, needs_reply = batch.roles, rows.past(learned), rows.past(reply_from)
        applies = np.ones(len(roles), bool)
        if self._shard is not None:
            applies = (rows.partition_numbers == self._shard) | (roles >= OUTCOME)
        if self._homes is not None:
            asks = self._homes.route(batch, rows.partition_numbers, is_new, self._duty.partitions)
            applies = np.where(roles == ASK, asks, applies | (roles == UPDATE))
            mark = next(iter(self._duty.marks.values()), dict.fromkeys(learned, NEVER))
            by_id = (roles == UPDATE) | (roles == ASK)
            needs_reply = np.where(by_id, rows.past({**learned, **mark}), needs_reply)
        answers = needs_reply
        if self._keeps_predictions:
            was_kept = (roles <= UPDATE) & ~is_new & rows.past(self._predictions.begins)
            needs_reply = needs_reply & ~was_kept
            answers = needs_reply | ((roles == QUERY) & is_new)  # It costs no more than holding.
        rows = rows.for_engine(applies, is_new, needs_reply, answers)
        others = np.array([reply_from[each] == NEVER for each in rows.partitions])
        self._is_left_to_others = others[rows.origins] & self._keeps_predictions
        self._reached, self._was_said = reached, self._compare_with_marks(rows, learned, reached)
        return rows

    def _compare_with_marks(
        self, rows: ItemRows, learned: OffsetMark, reached: OffsetMark
    ) -> dict[int, Array]:
        """For each mark that is still ahead, bool [n]: the rows whose consequences were said.

        From the first message that a mark does not cover, the engine may know more than the last
        speaker did, so everything is said. But in a rebuild that could be all of history.
        """
        said = {}
        for number, mark in list(self._ahead.items()):
            is_unsaid = rows.past(mark)
            if self._is_rebuilding:
                said[number] = ~is_unsaid
            elif covers(mark, learned):
                changes = rows.records.batch.roles != ASK
                said[number] = ~np.logical_or.accumulate(is_unsaid & changes)
            if number not in said or covers(reached, mark):
                del self._ahead[number]
        return said

    def publish(self, rows: ItemRows, part: Predictions) -> tuple[ShardOutput, Alerts]:
        """This worker's share of one part of the engine's results."""
        at, alerts, triggers = part.rows, part.alerts, part.moments["trigger"]
        is_timer = triggers == BY_TIMER
        triggers[rows.is_repeated_update[at]] = BY_UPDATE
        is_own, is_left = rows.needs_reply[at], self._is_left_to_others[at]
        if self._homes is not None:
            updates = np.flatnonzero(triggers == BY_UPDATE)
            is_own[updates] &= ~self._homes.is_elsewhere(part.ids[updates])
        if len(timers := np.flatnonzero(is_timer)):
            is_news = self._is_news(ids := part.ids[timers], part.moments["time"][timers])
            is_own[timers], is_left[timers] = self._share_out(ids, is_news, at[timers])
        if len(alerts):
            is_news = self._is_news(alerts.ids, alerts.entries["time"])
            own, left = self._share_out(alerts.ids, is_news, alerts.entries["row"])
            self.unconfirmed.note(alerts, is_news & ~own, self._is_rebuilding)
            if (own | left).any():
                self._alerts.add(self._reached, alerts.take(np.flatnonzero(own | left)))
            alerts = alerts.take(np.flatnonzero(own))
        messages = rows.records.records[at]
        messages[is_timer] = None
        output = ShardOutput(replace(part, alerts=alerts), messages.tolist())
        if self._keeps_predictions and len(left := np.flatnonzero(is_left)):
            predictions, asked = output.take(left)
            addresses = [each and Address(each.key, each.headers, each.timestamp) for each in asked]
            origins = rows.partitions, rows.origins[at[left]], rows.records.offsets[at[left]]
            kept = KeptPredictions(ShardOutput(predictions, addresses), *origins)
            self._predictions.add(self._reached, kept)
        return output if is_own.all() else output.take(np.flatnonzero(is_own)), alerts

    def _is_news(self, ids: Array, times: Array) -> Array:
        """bool [n]: the timers or alerts that are not a warm start's history, or its copies."""
        is_news: Array = ~(times < self.history_end)
        return is_news if self._homes is None else is_news & ~self._homes.is_elsewhere(ids)

    def _share_out(self, ids: Array, is_news: Array, causes: Array) -> tuple[Array, Array]:
        """Of timers or alerts, those that this worker is to send, and those that another is."""
        if (
            self._shard is None
            and len(self._duty.marks) == self._duty.partitions
            and not self._was_said
        ):
            return is_news, np.zeros(len(ids), bool)
        partitions = self._partitions_of(ids)
        for number, was_said in self._was_said.items():
            is_news = is_news & ~(was_said[causes] & (partitions == number))
        is_own = np.isin(partitions, list(self._duty.marks))
        return is_news & is_own, is_news & ~is_own

    def end_step(self, rows: ItemRows) -> None:
        batch = rows.records.batch
        self._is_rebuilding &= bool(self._ahead) or not self._duty.marks
        self._release()
        if len(forgotten := batch.ids[batch.roles == FORGET]):
            self._alerts.erase(set(forgotten.tolist()))
        if self._homes is not None:
            self._homes.tidy()

    def _release(self) -> None:
        self._alerts.release(self.delivered)
        self._predictions.release(self.delivered)

    def state(self) -> dict[str, Any]:
        self._release()
        return {
            "alerts": self._alerts.state(),
            "unconfirmed": self.unconfirmed.state(),
            "homes": self._homes and self._homes.state(),
            "history_end": self.history_end,
        }
