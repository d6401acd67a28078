"""The way of a batch: numbering and the clocks, erasures, the join, then each key's model."""

import math
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, QUERY, Batch, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine.context import EngineContext
from stream_knn.engine.erasures import Erasures, screen_all
from stream_knn.engine.event_encoder import NEWEST, Clocks, EventEncoder
from stream_knn.engine.events import ID, Events
from stream_knn.engine.join import state as desk
from stream_knn.engine.join.join import Join
from stream_knn.engine.keyed.models import KeyedModels
from stream_knn.engine.labels import resolve_labels, target_units
from stream_knn.engine.learner import window_state
from stream_knn.engine.learner.learner import Learner
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.reconfigure import carry_over
from stream_knn.engine.stats import DriftEvent, Quality, Stats
from stream_knn.index.search_batch import NONE
from stream_knn.prediction import Predictions
from stream_knn.window import LIVE

# Erasing looks through every window, so forgotten keys are saved up to this many.
_MAX_UNERASED = 65_536


class Engine:
    """The same events in the same order give the same predictions, however they are batched."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._plan = EngineContext(config)
        self._units = target_units(config)
        self._derives_labels = bool(self._units.any())
        self._clocks, self._erasures = Clocks.begin(), Erasures(config.join.size)
        self._join = Join(config, self._plan.layout) if config.joins else None
        self._blank = Learner(self._plan)
        """The one model or, with keys, the empty one that answers for a key that has none."""
        self._keyed = KeyedModels(self._plan, self._blank) if config.fields.key else None
        self._learners = {0: self._blank} if self._keyed is None else self._keyed.learners
        self._unerased: list[int] = []
        self._intakes: dict[int, EventEncoder] = {}
        self._answers: dict[int, OutputBuffers] = {}
        """What was lent, by its number of rows."""

    def process(
        self, batch: Batch, transit: Transit | None = None, *, lend: bool = False
    ) -> Predictions:
        """Apply a batch's events in order, and answer its queries.

        With `lend`, the next such call may overwrite the result. That is for batches of a few
        rows, which cost less to handle than to allocate for.
        """
        intakes = self._intakes if lend else {}
        roles = batch.roles.tobytes()
        if (intake := intakes.get(len(roles))) is None:
            intake = intakes[len(roles)] = EventEncoder(self._plan, len(roles))
        spare, count = self._answers if lend else {}, roles.count(QUERY) + roles.count(ASK)
        if (answers := spare.get(count)) is None:
            answers = spare[count] = OutputBuffers(self._plan, count)
        else:
            answers.clear()
        events, predictions = intake.events, answers.predictions
        intake.take(batch, transit and transit.timestamps, self._clocks, predictions.rows)
        predictions.ids = batch.ids[predictions.rows]
        if forgets := roles.count(FORGET):
            self._erasures.reserve(forgets)
        if self._join is not None:
            for part in self._join.pair(events, batch, self._erasures.log, transit):
                self._dispatch(*part, answers)
        else:
            if forgets or self._erasures:
                screen_all(self._erasures.log, events)
            if self._derives_labels:
                resolve_labels(self._units, batch.starts, events.labels)
            self._dispatch(events, batch.ids, answers)
        if predictions.refused:
            self._sort_refusals(predictions)
        if forgets:
            self._unerased += events.marks[batch.roles == FORGET, ID].tolist()
            if len(self._unerased) > _MAX_UNERASED:
                self._erase()
        if self._plan.names.is_crowded:
            self._drop_unused_names()
        return predictions

    def _dispatch(self, events: Events, ids: Array, answers: OutputBuffers) -> None:
        if self._keyed is None:
            self._blank.process(events, ids, 0, len(ids), answers)
        else:
            self._keyed.process(events, ids, answers)

    def _sort_refusals(self, predictions: Predictions) -> None:
        """A label that had waited in the join has no row to be refused in, and is only counted."""
        if self._join is not None:
            self._join.tally[desk.UNMATCHED] += sum(row == NONE for row, _ in predictions.refused)
        predictions.refused = sorted({each for each in predictions.refused if each.row != NONE})

    def _erase(self) -> None:
        keys, self._unerased = np.array(self._unerased, np.int64), []
        for learner in self._learners.values() if len(keys) else ():
            learner.erase(keys)

    def _drop_unused_names(self) -> None:
        join, numbers = self._join, set(self._learners) if self._keyed else set()
        if join is not None and self._keyed is not None:
            numbers.update(join.waiting_models())
        self._plan.names.keep([] if join is None else join.early_labels(), numbers)

    def feature_weights(self, key: str | None = None) -> dict[str, float]:
        """What multiplies each feature's scaled difference: given weight times learned."""
        number = NONE if key is None else self._plan.names.keys.get(key, NONE)
        weights = (
            self._plan.layout.weights * self._learners.get(number, self._blank).estimator.gains
        )
        return dict(zip(self.config.features, weights.tolist(), strict=True))

    def early_keys(self) -> Array:
        """int64: the hashed id of each outcome that waits for its query."""
        return np.empty(0, np.int64) if self._join is None else self._join.early_keys()

    def take_drift_events(self) -> list[DriftEvent]:
        """The drift events since the last call; only the newest, if there were very many."""
        events = list(self._plan.drift_events)
        self._plan.drift_events.clear()
        return events

    def stats(self) -> Stats:
        learners = list(self._learners.values()) or [self._blank]
        totals = np.sum([each.tally for each in learners], axis=0)
        totals[window_state.COUNTS] += self._plan.retired
        tally, newest = totals.tolist(), float(self._clocks.marks[NEWEST])
        join = self._join.tally.tolist() if self._join else [0] * desk.DUES
        recalls = [recall for each in learners if (recall := each.index.recall) is not None]
        records = zip(*(each.estimator.records for each in learners), strict=True)
        return Stats(
            size=tally[LIVE],
            learned=tally[window_state.LEARNED_COUNT],
            corrected=tally[window_state.CORRECTED],
            forgotten=tally[window_state.FORGOTTEN],
            too_old=tally[window_state.TOO_OLD],
            untuned=tally[window_state.UNTUNED],
            models=len(self._learners),
            horizon=sum(each.estimator.horizon(each.window.live) for each in learners)
            // len(learners),
            waiting=self._join.waiting if self._join else 0,
            early=join[desk.EARLY_COUNT],
            overdue=join[desk.OVERDUE],
            expired=join[desk.EXPIRED],
            unmatched=join[desk.UNMATCHED],
            drift_events=tally[window_state.DRIFT_EVENTS],
            recall=min(recalls, default=None),
            index=max(learners, key=lambda each: each.index.breadth).index.name,
            clock=newest if newest > -np.inf else None,
            quality=dict(zip(self.config.targets, map(_pooled_quality, records), strict=True)),
        )

    def state(self) -> dict[str, Any]:
        """Everything learned and waiting, as data that later batches leave alone."""
        self._erase()
        self._drop_unused_names()
        config, names = self.config.to_dict(), self._plan.names
        outcomes = self.config.kafka.topics.outcomes  # it turns the join on
        config["kafka"] = {"topics": {"outcomes": outcomes}}
        return {
            "config": config,
            "clocks": {name: each.copy() for name, each in self._clocks._asdict().items()},
            "classes": list(names.codes.texts.values()),
            "keys": dict(names.key_texts),
            "learners": {number: each.state() for number, each in self._learners.items()},
            "retired": self._plan.retired.copy(),
            "join": self._join and self._join.state(),
            "erasures": self._erasures.state(),
        }

    @classmethod
    def from_state(cls, config: Config | None, state: dict[str, Any]) -> "Engine":
        """Resume from `state`. Under a changed config, whatever still serves is kept."""
        saved = load_config(state["config"])
        engine = cls(config or saved)
        state, plan, keyed = carry_over(saved, engine.config, state), engine._plan, engine._keyed
        engine._clocks = Clocks(**{name: np.array(each) for name, each in state["clocks"].items()})
        engine._erasures.restore(state["erasures"])
        plan.names.restore(state["classes"], state["keys"])
        plan.retired[:] = state["retired"]
        for number, each in state["learners"].items():
            if keyed is not None:
                keyed.learners[number] = Learner(plan, state["keys"][number])
            engine._learners[number].restore(each)
            if keyed is not None and not keyed.learners[number].window.hi:
                keyed.retire(number)
        if engine._join and state["join"]:
            engine._join.restore(state["join"])
        return engine


def _pooled_quality(records: tuple[Any, ...]) -> Quality:
    """Summed exactly, so that the order in which the models began does not show."""
    scored, loss, baseline_loss = np.array([each.figures[:3] for each in records]).T
    shares = scored / max(scored.sum(), 1)
    return Quality(int(scored.sum()), math.fsum(shares * loss), math.fsum(shares * baseline_loss))
