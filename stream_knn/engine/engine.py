"""The way of a batch: numbering and the clocks, erasures, the join, then each key's models."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import structs

from stream_knn.arrays import Array
from stream_knn.batch import ASK, DRY_QUERY, FORGET, HOLD, QUERY, Batch, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine.context import EngineContext
from stream_knn.engine.derived_labels import resolve_labels, target_units
from stream_knn.engine.erasures import Erasures, screen_all
from stream_knn.engine.event_encoder import EventEncoder, StreamClocks
from stream_knn.engine.events import Events
from stream_knn.engine.item_events import JoinedEvents, describe_answers
from stream_knn.engine.join.join import Join
from stream_knn.engine.join.state import JoinStatus
from stream_knn.engine.keyed.models import KeyedModels
from stream_knn.engine.learner.learner import Learner
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.reconfigure import carry_over
from stream_knn.engine.reopening import with_lives
from stream_knn.engine.stats import Counters, DriftEvent, Quality, Stats, add_counters
from stream_knn.engine.survival.model import SurvivalModel
from stream_knn.engine.survival.models import SurvivalModels
from stream_knn.engine.survival.stages.disruptions import active
from stream_knn.index.base import Index
from stream_knn.jit.basics import NONE
from stream_knn.prediction import BY_QUERY, Predictions
from stream_knn.structs import assign

_JOIN_COUNTS = [name for name in Stats.__struct_fields__ if name in JoinStatus.__annotations__]
_MAX_LENT = 256  # predictions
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
        self._survival = SurvivalModels(self._context) if config.timed_targets else None
        attached = self._survival.blank_columns(0) if self._survival else {}
        self._join = Join(config, self._context.encoding, attached) if config.joins else None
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
        if self._join is None:
            return self._process_unjoined(batch, transit, lend)
        parts = list(self.process_in_parts(batch, transit, lend=lend))
        return parts[0] if len(parts) == 1 else Predictions.concatenate(parts)

    def process_in_parts(
        self, batch: Batch, transit: Transit | None = None, *, lend: bool = False
    ) -> Iterator[Predictions]:
        """Like `process`, in parts of a bounded size, since one event may set off many timers.

        There is at least one. The engine must not be used otherwise until the last has been taken.
        """
        if self._join is None:
            yield self._process_unjoined(batch, transit, lend)
            return
        roles = batch.roles.tobytes()
        events = self._encode(batch, transit, lend, None)
        if FORGET in roles:
            self._erasures.reserve(roles.count(FORGET))
        for part in self._join.process(events, batch, self._erasures.log, transit):
            predictions = self._answer(part, self._output(part.answers, lend and part.is_whole))
            if HOLD in roles and self._survival:
                is_held = batch.roles[predictions.rows] == HOLD
                predictions = predictions.take(
                    np.flatnonzero(~is_held | (predictions.moments["trigger"] != BY_QUERY))
                )
            yield predictions
        self._tidy(batch, events, FORGET in roles)

    def _process_unjoined(self, batch: Batch, transit: Transit | None, lend: bool) -> Predictions:
        roles = batch.roles.tobytes()
        output = self._output(roles.count(QUERY) + roles.count(DRY_QUERY) + roles.count(ASK), lend)
        predictions = output.predictions
        events = self._encode(batch, transit, lend, predictions)
        predictions.ids = batch.ids[predictions.rows]
        if batch.statuses is not None:
            predictions.statuses = batch.statuses[predictions.rows]
        if forgets := roles.count(FORGET):
            self._erasures.reserve(forgets)
        if self._erasures.is_in_use:
            screen_all(self._erasures.log, events)
        if self._derives_labels:
            resolve_labels(self._units, batch.starts, events.labels)
        self._dispatch(events, batch.ids, output)
        if predictions.refused:
            self._sort_refusals(predictions)
        self._tidy(batch, events, forgets > 0)
        return predictions

    def _encode(
        self, batch: Batch, transit: Transit | None, lend: bool, predictions: Predictions | None
    ) -> Events:
        encoders, size = self._encoders if lend else {}, len(batch.roles)
        if (encoder := encoders.get(size)) is None:
            encoder = encoders[size] = EventEncoder(self._context, self._clocks, size)
        encoder.encode(batch, transit and transit.timestamps, predictions)
        return encoder.events

    def _output(self, count: int, lend: bool) -> OutputBuffers:
        spare = self._outputs if lend and count <= _MAX_LENT else {}
        if (output := spare.get(count)) is None:
            output = spare[count] = OutputBuffers(self._context, count)
        else:
            output.clear()
        return output

    def _answer(self, part: JoinedEvents, output: OutputBuffers) -> Predictions:
        """Hand the join's events to the learners, and then to the survival models."""
        assert self._join is not None
        predictions, events = output.predictions, np.empty(part.answers, np.int64)
        describe_answers(
            part.events.headers,
            part.items[: len(part.ids)],
            events,
            predictions.rows,
            predictions.moments,
        )
        predictions.ids = part.ids[events]
        predictions.statuses = self._context.statuses(part.items["status"][events])
        self._dispatch(part.events, part.ids, output)
        if self._survival is not None:
            output.enter(self._blank.class_names, if_none=True)
            self._survival.process(part, self._join.attached, output)
        if predictions.refused:
            self._sort_refusals(predictions)
        return predictions

    def _tidy(self, batch: Batch, events: Events, has_forgets: bool) -> None:
        if has_forgets:
            self._unerased += events.headers["id_hash"][batch.roles == FORGET].tolist()
            if len(self._unerased) > _MAX_UNERASED:
                self._erase()
        if self._context.vocabulary.is_crowded:
            self._drop_unused_names()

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
        for models in (self._learners, self._curves) if len(id_hashes) else ():
            for each in models.values():
                each.erase(id_hashes)

    @property
    def _curves(self) -> dict[int, SurvivalModel]:
        return self._survival.models if self._survival else {}

    def _drop_unused_names(self) -> None:
        join, numbers = self._join, set(self._learners) if self._keyed else set()
        if join is not None and self._keyed is not None:
            numbers.update(join.waiting_models(), self._curves)
        codes = [code for each in self._curves.values() for code in each.status_codes()]
        self._context.vocabulary.keep([*codes, *(join.codes_in_use() if join else ())], numbers)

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

    def take_drift_events(self, names: Mapping[float, str] | None = None) -> list[DriftEvent]:
        """The drift events since the last call; only the newest, if there were very many.

        `names` has the text behind the `category_code` of common categories.
        """
        events = [
            each if code is None else structs.replace(each, category=(names or {}).get(code))
            for each, code in self._context.drift_events
        ]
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
        counts = {name: join[name].item() for name in _JOIN_COUNTS}
        open_items = self._join.count("queries") if self._join else 0
        return Stats(
            **{name: counters[name].item() for name in Counters.__annotations__},
            **counts,
            size=sum(each.window.live for each in learners),
            models=len(self._learners),
            horizon=horizons // len(learners),
            waiting=open_items - counts["past_due"],
            at_risk=self._survival.at_risk if self._survival else 0,
            early_updates=self._join.count("updates") if self._join else 0,
            paces=self._survival.paces() if self._survival else {},
            disruptions=sum(len(active(each.stages.disruptions)) for each in self._curves.values()),
            recall=min(recalls, default=None),
            index=max(learners, key=lambda each: each.index.breadth).index.name,
            clock=newest if newest > -np.inf else None,
            quality={name: self._quality(at) for at, name in enumerate(self.config.targets)},
        )

    def _quality(self, target: int) -> Quality:
        """That of the curves' answers, once any has been scored."""
        timed = [each.stats["losses"][target : target + 1] for each in self._curves.values()]
        if any(each["scored"].item() for each in timed):
            return _pooled_quality(timed)
        learners = list(self._learners.values()) or [self._blank]
        return _pooled_quality([each.estimator.targets[target].stats for each in learners])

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
            "survival": self._survival and self._survival.state(),
            "erasures": self._erasures.state(),
        }

    @classmethod
    def from_state(cls, config: Config | None, state: dict[str, Any]) -> Engine:
        """Resume from `state`. Under a changed config, whatever still serves is kept."""
        saved = load_config(state["config"])
        engine = cls(config or saved)
        state = carry_over(
            saved, engine.config, state if "survival" in state else with_lives(saved, state)
        )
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
            join, survival = state["join"], engine._survival
            attached = (
                survival.restore_columns(join["attached"], len(join["ids"])) if survival else {}
            )
            engine._join.restore(join, attached)
        if engine._survival and state["survival"]:
            engine._survival.restore(state["survival"])
        return engine


def _pooled_quality(stats: list[Any]) -> Quality:
    """Summed exactly, so that the order in which the models began does not show."""
    scored, loss, baseline_loss = (
        np.concatenate([each[name] for each in stats])
        for name in ("scored", "loss", "baseline_loss")
    )
    shares = scored / max(scored.sum(), 1)
    return Quality(int(scored.sum()), math.fsum(shares * loss), math.fsum(shares * baseline_loss))
