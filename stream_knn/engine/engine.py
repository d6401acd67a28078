"""The way of a batch: numbering and the clocks, erasures, the join, then each key's model."""

import math
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, QUERY, Batch, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine.context import EngineContext
from stream_knn.engine.derived_labels import resolve_labels, target_units
from stream_knn.engine.erasures import Erasures, screen_all
from stream_knn.engine.estimators.base import TargetState
from stream_knn.engine.event_encoder import EventEncoder, StreamClocks
from stream_knn.engine.events import Events
from stream_knn.engine.join.join import Join
from stream_knn.engine.join.state import JoinStatus
from stream_knn.engine.keyed.models import KeyedModels
from stream_knn.engine.learner.learner import Learner
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.reconfigure import carry_over
from stream_knn.engine.stats import Counters, DriftEvent, Quality, Stats, add_counters
from stream_knn.index.base import Index
from stream_knn.jit.basics import NONE
from stream_knn.prediction import Predictions
from stream_knn.structs import assign

# Erasing looks through every window, so forgotten ids are saved up to this many.
_MAX_UNERASED = 65_536


class Engine:
    """The same events in the same order give the same predictions, however they are batched."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._context = EngineContext(config)
        self._units = target_units(config)
        self._derives_labels = bool(self._units.any())
        self._clocks, self._erasures = StreamClocks.new(), Erasures(config.join.size)
        self._join = Join(config, self._context.encoding) if config.joins else None
        self._blank = Learner(self._context)
        """The one model or, with keys, the empty one that answers for a key that has none."""
        self._keyed = KeyedModels(self._context, self._blank) if config.fields.key else None
        self._learners = {0: self._blank} if self._keyed is None else self._keyed.learners
        self._unerased: list[int] = []
        self._encoders: dict[int, EventEncoder] = {}
        self._outputs: dict[int, OutputBuffers] = {}
        """What was lent, by its number of rows."""

    def process(
        self, batch: Batch, transit: Transit | None = None, *, lend: bool = False
    ) -> Predictions:
        """Apply a batch's events in order, and answer its queries.

        With `lend`, the next such call may overwrite the result. That is for batches of a few
        rows, which cost less to handle than to allocate for.
        """
        encoders = self._encoders if lend else {}
        roles = batch.roles.tobytes()
        if (encoder := encoders.get(len(roles))) is None:
            encoder = encoders[len(roles)] = EventEncoder(self._context, self._clocks, len(roles))
        spare, count = self._outputs if lend else {}, roles.count(QUERY) + roles.count(ASK)
        if (output := spare.get(count)) is None:
            output = spare[count] = OutputBuffers(self._context, count)
        else:
            output.clear()
        events, predictions = encoder.events, output.predictions
        encoder.encode(batch, transit and transit.timestamps, predictions.rows)
        predictions.ids = batch.ids[predictions.rows]
        if forgets := roles.count(FORGET):
            self._erasures.reserve(forgets)
        if self._join is not None:
            for part in self._join.process(events, batch, self._erasures.log, transit):
                self._dispatch(*part, output)
        else:
            if self._erasures.is_in_use:
                screen_all(self._erasures.log, events)
            if self._derives_labels:
                resolve_labels(self._units, batch.starts, events.labels)
            self._dispatch(events, batch.ids, output)
        if predictions.refused:
            self._sort_refusals(predictions)
        if forgets:
            self._unerased += events.headers["id_hash"][batch.roles == FORGET].tolist()
            if len(self._unerased) > _MAX_UNERASED:
                self._erase()
        if self._context.vocabulary.is_crowded:
            self._drop_unused_names()
        return predictions

    def _dispatch(self, events: Events, ids: Array, output: OutputBuffers) -> None:
        if self._keyed is None:
            self._blank.process(events, ids, 0, len(ids), output)
        else:
            self._keyed.process(events, ids, output)

    def _sort_refusals(self, predictions: Predictions) -> None:
        """A label that had waited in the join has no row to be refused in, and is only counted."""
        if self._join is not None:
            self._join.status["unmatched"] += sum(row == NONE for row, _ in predictions.refused)
        predictions.refused = sorted({each for each in predictions.refused if each.row != NONE})

    def _erase(self) -> None:
        id_hashes, self._unerased = np.array(self._unerased, np.int64), []
        for learner in self._learners.values() if len(id_hashes) else ():
            learner.erase(id_hashes)

    def _drop_unused_names(self) -> None:
        join, numbers = self._join, set(self._learners) if self._keyed else set()
        if join is not None and self._keyed is not None:
            numbers.update(join.waiting_models())
        self._context.vocabulary.keep([] if join is None else join.early_labels(), numbers)

    def feature_weights(self, key: str | None = None) -> dict[str, float]:
        """What multiplies each feature's scaled difference: given weight times learned."""
        number = NONE if key is None else self._context.vocabulary.keys.get(key, NONE)
        weights = (
            self._context.encoding.weights * self._learners.get(number, self._blank).estimator.gains
        )
        return dict(zip(self.config.features, weights.tolist(), strict=True))

    @property
    def index(self) -> Index:
        """The index of the one model of an engine without keys, for inspection."""
        return self._blank.index

    def early_id_hashes(self) -> Array:
        """int64: the hashed id of each outcome that waits for its query."""
        return np.empty(0, np.int64) if self._join is None else self._join.early_id_hashes()

    def take_drift_events(self) -> list[DriftEvent]:
        """The drift events since the last call; only the newest, if there were very many."""
        events = list(self._context.drift_events)
        self._context.drift_events.clear()
        return events

    def stats(self) -> Stats:
        learners = list(self._learners.values()) or [self._blank]
        counters = self._context.retired.copy()
        for each in learners:
            add_counters(counters, each.counters)
        join = self._join.status if self._join else JoinStatus.new()
        newest = self._clocks["newest"].item()
        horizons = sum(each.estimator.horizon(each.window.live) for each in learners)
        recalls = [recall for each in learners if (recall := each.index.recall) is not None]
        targets = zip(*(each.estimator.targets for each in learners), strict=True)
        return Stats(
            **{name: counters[name].item() for name in Counters.__annotations__},
            **{name: join[name].item() for name in ("early", "overdue", "expired", "unmatched")},
            size=sum(each.window.live for each in learners),
            models=len(self._learners),
            horizon=horizons // len(learners),
            waiting=self._join.waiting if self._join else 0,
            recall=min(recalls, default=None),
            index=max(learners, key=lambda each: each.index.breadth).index.name,
            clock=newest if newest > -np.inf else None,
            quality=dict(zip(self.config.targets, map(_pooled_quality, targets), strict=True)),
        )

    def state(self) -> dict[str, Any]:
        """Everything learned and waiting, as data that later batches leave alone."""
        self._erase()
        self._drop_unused_names()
        config, vocabulary = self.config.to_dict(), self._context.vocabulary
        outcomes = self.config.kafka.topics.outcomes  # it turns the join on
        config["kafka"] = {"topics": {"outcomes": outcomes}}
        return {
            "config": config,
            "clocks": self._clocks.copy(),
            "classes": list(vocabulary.codes.texts.values()),
            "keys": dict(vocabulary.key_texts),
            "learners": {number: each.state() for number, each in self._learners.items()},
            "retired": self._context.retired.copy(),
            "join": self._join and self._join.state(),
            "erasures": self._erasures.state(),
        }

    @classmethod
    def from_state(cls, config: Config | None, state: dict[str, Any]) -> Engine:
        """Resume from `state`. Under a changed config, whatever still serves is kept."""
        saved = load_config(state["config"])
        engine = cls(config or saved)
        state = carry_over(saved, engine.config, state)
        context = engine._context
        keyed = engine._keyed
        assign(engine._clocks, state["clocks"])
        engine._erasures.restore(state["erasures"])
        context.vocabulary.restore(state["classes"], state["keys"])
        assign(context.retired, state["retired"])
        for number, each in state["learners"].items():
            if keyed is not None:
                keyed.learners[number] = Learner(context, state["keys"][number])
            engine._learners[number].restore(each)
            if keyed is not None and not keyed.learners[number].window.hi:
                keyed.retire(number)
        if engine._join and state["join"]:
            engine._join.restore(state["join"])
        return engine


def _pooled_quality(targets: tuple[TargetState, ...]) -> Quality:
    """Summed exactly, so that the order in which the models began does not show."""
    scored, loss, baseline_loss = (
        np.concatenate([each.stats[name] for each in targets])
        for name in ("scored", "loss", "baseline_loss")
    )
    shares = scored / max(scored.sum(), 1)
    return Quality(int(scored.sum()), math.fsum(shares * loss), math.fsum(shares * baseline_loss))
