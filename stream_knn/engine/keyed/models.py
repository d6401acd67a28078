"""A model for each value of `fields.key`.

A key's model begins with its first sample, and goes when its last is forgotten. Queries begin none,
so junk keys among them take no place from real ones.
"""

from collections.abc import Iterator

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, SAMPLE
from stream_knn.engine.context import EngineContext
from stream_knn.engine.events import Events
from stream_knn.engine.keyed.router import KeyRouter
from stream_knn.engine.learner.learner import Learner
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.stats import add_counters


class KeyedModels:
    def __init__(self, context: EngineContext, blank: Learner) -> None:
        """`blank` stays empty, and answers for the keys that have no model."""
        self._context, self._blank, self._limit = context, blank, context.config.model.max_keys
        self.learners: dict[int, Learner] = {}
        """By the number of the key."""
        self._router = KeyRouter(self._live_ids)
        self._next_expiry = -np.inf
        """No model's samples are all too old before the labels' clock reads this."""

    def process(self, events: Events, ids: Array, output: OutputBuffers) -> None:
        """Hand each event to its model. Only as many of the events count as there are ids."""
        headers = events.headers[: len(ids)]
        new = set(headers["model"][headers["role"] == SAMPLE].tolist()).difference(self.learners)
        if len(self.learners) + len(new) > self._limit:
            self._process_at_limit(events, ids, output)
        else:
            self._dispatch(events, ids, 0, len(ids), output)

    def _process_at_limit(self, events: Events, ids: Array, output: OutputBuffers) -> None:
        """Stop at each sample that may need a new model, since room depends on all before it."""
        roles, start = events.headers["role"][: len(ids)], 0
        samples, forgets = (roles == SAMPLE).nonzero()[0], (roles == FORGET).cumsum()
        cause = f"{self._context.config.fields.key}: a new key, past model.max_keys = {self._limit}"
        for at, number in zip(
            samples.tolist(), events.headers["model"][samples].tolist(), strict=True
        ):
            if number in self.learners and forgets[at] == (forgets[start - 1] if start else 0):
                continue
            self._dispatch(events, ids, start, at, output)
            if number in self.learners or self._has_room(events.headers["label_clock"][at]):
                self._dispatch(events, ids, at, at + 1, output)
            else:
                output.refuse(events.headers["row"].item(at), cause)
            start = at + 1
        self._dispatch(events, ids, start, len(ids), output)

    def _has_room(self, clock: float) -> bool:
        """A key that has gone quiet evicts nothing itself, so at the limit it is looked at here."""
        if len(self.learners) >= self._limit and clock > self._next_expiry:
            expiries = {number: each.expiry for number, each in self.learners.items()}
            for number in [number for number, expiry in expiries.items() if expiry < clock]:
                self.retire(number)
            # A model that begins later expires no sooner than one that began now.
            latest = clock + (self._context.config.window.max_age or np.inf)
            self._next_expiry = min([latest, *(expiries[number] for number in self.learners)])
        return len(self.learners) < self._limit

    def _dispatch(
        self, events: Events, ids: Array, start: int, stop: int, output: OutputBuffers
    ) -> None:
        if start == stop:
            return
        rows, groups = self._router.route(events.headers[start:stop])
        if start:
            rows += start
        events, ids = events.take(rows), ids[rows]
        for number, first, last in groups:
            learner = self.learners.get(number)
            if learner is None and SAMPLE in events.headers["role"][first:last]:
                key = self._context.vocabulary.key_texts[number]
                learner = self.learners[number] = Learner(self._context, key)
            (learner or self._blank).process(events, ids, first, last, output)
            if learner is not None and not learner.window.hi:
                self.retire(number)

    def retire(self, number: int) -> None:
        """Drop a key's model, and keep its counts."""
        add_counters(self._context.retired, self.learners.pop(number).counters)

    def _live_ids(self) -> Iterator[tuple[int, Array]]:
        for number, each in self.learners.items():
            yield number, each.window.samples.headers["id_hash"][each.window.live_rows()]
