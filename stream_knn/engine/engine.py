"""The way of a batch: numbering, the clock, the join, then each key's model."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from stream_knn.batch import ASK, FORGET, QUERY, Array, Batch, Rejection, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine import books, desk
from stream_knn.engine.answers import Answers
from stream_knn.engine.directory import Directory
from stream_knn.engine.events import ID, Events
from stream_knn.engine.intake import Intake
from stream_knn.engine.join import Join, target_units
from stream_knn.engine.learner import Learner
from stream_knn.engine.names import Names
from stream_knn.engine.plan import Plan
from stream_knn.engine.reconfigure import carry_over
from stream_knn.engine.stats import DriftEvent, Quality, Stats
from stream_knn.index.probes import NONE
from stream_knn.index.window import KEY, LIVE
from stream_knn.prediction import Predictions

# Erasing looks through every window, so forgotten keys are saved up to this many.
_MAX_UNERASED = 65_536


class Engine:
    """The same events in the same order give the same predictions, however they are batched."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._plan = Plan(config)
        self._names = Names(self._plan)
        self._units = target_units(config)
        self._derives_labels = bool(self._units.any())
        self._join = Join(config, self._plan.layout) if config.joins else None
        self._blank = Learner(self._plan)
        """The one model or, with keys, the empty one that answers for a key that has none."""
        self._learners = [] if config.fields.key else [self._blank]
        self._directory = Directory(self._live_keys)
        self._clock = -np.inf
        self._unerased: list[int] = []
        self._intakes: dict[int, Intake] = {}
        self._answers: dict[int, Answers] = {}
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
            intake = intakes[len(roles)] = Intake(self._plan, self._names, len(roles))
        if not intake.number(batch):
            if refused := self._admit(batch):
                return self._process_without(batch, refused)
            intake.number(batch)
        spare, count = self._answers if lend else {}, roles.count(QUERY) + roles.count(ASK)
        if (answers := spare.get(count)) is None:
            answers = spare[count] = Answers(self._plan, count)
        events, predictions = intake.events, answers.predictions
        self._clock = intake.stamp(batch, self._clock, predictions.rows)
        predictions.ids = batch.ids[predictions.rows]
        if self._join is not None:
            for part, ids in self._join.pair(events, batch.ids, batch.starts):
                self._dispatch(part, ids, answers)
        else:
            if self._derives_labels:
                desk.resolve_all(self._units, batch.starts, events.labels)
            self._dispatch(events, batch.ids, answers)
        if FORGET in roles:
            self._unerased += events.marks[batch.roles == FORGET, ID].tolist()
            if len(self._unerased) > _MAX_UNERASED:
                self._erase()
        return predictions

    def _admit(self, batch: Batch) -> list[Rejection]:
        """Take in the batch's new classes and keys, as far as the limits allow."""
        before, refused = self._plan.class_counts, self._names.admit(batch)
        if self._plan.class_counts is not before:
            self._answers.clear()
        if len(self._learners) < len(self._names.keys):
            new_keys = islice(self._names.keys, len(self._learners), None)
            self._learners += [Learner(self._plan, key) for key in new_keys]
        return refused

    def _process_without(self, batch: Batch, refused: list[Rejection]) -> Predictions:
        kept = np.delete(np.arange(len(batch)), [each.row for each in refused])
        predictions = self.process(batch.take(kept))
        predictions.rows, predictions.refused = kept[predictions.rows], refused
        return predictions

    def _dispatch(self, events: Events, ids: Array, answers: Answers) -> None:
        if not self.config.fields.key:
            self._blank.process(events, ids, 0, len(ids), answers)
            return
        rows, runs = self._directory.route(events.marks[: len(ids)])
        events, ids = events.take(rows), ids[rows]
        for model, start, stop in runs:
            learner = self._blank if model == NONE else self._learners[model]
            learner.process(events, ids, start, stop, answers)

    def _live_keys(self) -> Iterator[Array]:
        return (each.window.rows.stamps[each.window.live_rows(), KEY] for each in self._learners)

    def _erase(self) -> None:
        keys, self._unerased = np.array(self._unerased, np.int64), []
        for learner in self._learners if len(keys) else ():
            learner.erase(keys)

    @property
    def classes(self) -> list[list[str] | None]:
        """For each target, the classes seen so far; None for a number."""
        return self._plan.class_names

    def feature_weights(self, key: str | None = None) -> dict[str, float]:
        """What multiplies each feature's scaled difference: given weight times learned."""
        learner = self._learners[self._names.keys[key]] if key in self._names.keys else self._blank
        weights = self._plan.layout.weights * learner.estimator.gains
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
        learners = self._learners or [self._blank]
        tally = np.sum([each.tally for each in learners], axis=0).tolist()
        join = self._join.tally.tolist() if self._join else [0] * desk.DUES
        recalls = [recall for each in learners if (recall := each.index.recall) is not None]
        records = zip(*(each.estimator.records for each in learners), strict=True)
        return Stats(
            size=tally[LIVE],
            learned=tally[books.LEARNED_COUNT],
            corrected=tally[books.CORRECTED],
            forgotten=tally[books.FORGOTTEN],
            too_old=tally[books.TOO_OLD],
            untuned=tally[books.UNTUNED],
            models=len(self._learners),
            horizon=sum(each.estimator.horizon(each.window.live) for each in learners)
            // len(learners),
            waiting=self._join.waiting if self._join else 0,
            early=join[desk.EARLY_COUNT],
            overdue=join[desk.OVERDUE],
            expired=join[desk.EXPIRED],
            unmatched=join[desk.UNMATCHED],
            drift_events=sum(each.estimator.drift_events for each in learners),
            recall=min(recalls, default=None),
            index=max(learners, key=lambda each: each.index.breadth).index.name,
            clock=self._clock if self._clock > -np.inf else None,
            quality=dict(zip(self.config.targets, map(_pooled_quality, records), strict=True)),
        )

    def state(self) -> dict[str, Any]:
        """Everything learned and waiting, as data that later batches leave alone."""
        self._erase()
        config = self.config.to_dict()
        outcomes = self.config.kafka.topics.outcomes  # it turns the join on
        config["kafka"] = {"topics": {"outcomes": outcomes}}
        return {
            "config": config,
            "clock": self._clock,
            "classes": self._plan.class_names,
            "keys": list(self._names.keys),
            "learners": [each.state() for each in self._learners],
            "join": self._join and self._join.state(),
        }

    @classmethod
    def from_state(cls, config: Config | None, state: dict[str, Any]) -> "Engine":
        """Resume from `state`. Under a changed config, whatever still serves is kept."""
        saved = load_config(state["config"])
        engine = cls(config or saved)
        state = carry_over(saved, engine.config, state)
        plan = engine._plan
        plan.classes[:] = [
            None if names is None else _numbered(names) for names in state["classes"]
        ]
        engine._names.note_classes()
        engine._clock = state["clock"]
        engine._names.keys = _numbered(state["keys"])
        if engine.config.fields.key:
            engine._learners = [Learner(plan, key) for key in engine._names.keys]
        for learner, each in zip(engine._learners, state["learners"], strict=True):
            learner.restore(each)
        plan.drift_events.clear()  # any are from learning old samples again
        if engine._join and state["join"]:
            engine._join.restore(state["join"])
        return engine


def _numbered(names: list[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _pooled_quality(records: tuple[Any, ...]) -> Quality:
    scored, loss, baseline_loss = np.array([each.figures[:3] for each in records]).T
    shares = scored / max(scored.sum(), 1)
    return Quality(int(scored.sum()), float(shares @ loss), float(shares @ baseline_loss))
