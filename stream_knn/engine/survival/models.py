"""An engine's survival models: one, or one for each key, and the alerts that they give rise to.

A key's model begins with its first item, since open items count from the start. Junk keys among the
queries must take no place from real ones, so at `max_keys` only an item that ends begins a model,
up to as many again.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_knn.alert import AT_RISK, AlertEntry, Alerts
from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, SAMPLE
from stream_knn.engine.context import EngineContext
from stream_knn.engine.item_events import ENDS, IS_FORGOTTEN, MOVES, OPENS, JoinedEvents
from stream_knn.engine.keyed.router import KeyRouter
from stream_knn.engine.output import OutputBuffers
from stream_knn.engine.survival.alerts import Standing, raise_alerts
from stream_knn.engine.survival.context import SurvivalContext
from stream_knn.engine.survival.model import SurvivalModel
from stream_knn.engine.survival.tracks import Tracks
from stream_knn.jit.basics import NONE
from stream_knn.structs import assign


class SurvivalModels:
    def __init__(self, engine: EngineContext) -> None:
        self.context, config = SurvivalContext(engine), engine.config
        self._is_keyed, self._limit = config.fields.key is not None, config.model.max_keys
        self.models = {} if self._is_keyed else {0: SurvivalModel(self.context)}
        """By the number of the key."""
        self._router = KeyRouter(self._live_ids)
        self._next_expiry = -np.inf
        self.at_risk = 0
        watched = config.watched
        self._watch = (list(config.targets).index(watched), config.alert_at) if watched else None

    def blank_columns(self, items: int) -> dict[str, Any]:
        """What the join is to keep for so many open items."""
        tracks = Tracks.blank(items, 2 * self.context.searches.k, len(self.context.config.targets))
        return tracks._asdict() | ({"standings": Standing.new(items)} if self._watch else {})

    def restore_columns(self, saved: dict[str, Any], items: int) -> dict[str, Any]:
        """Any that was not saved, or has another shape now, begins blank."""
        columns = self.blank_columns(items)
        kept = {
            name for name, each in columns.items() if np.shape(saved.get(name, 0)) == each.shape
        }
        for name in kept if "lists" in kept else kept - {"tracks"}:
            assign(columns[name], saved[name])
        if self._watch:
            self.at_risk = int(np.count_nonzero(columns["standings"]["change"] == AT_RISK))
        return columns

    def process(self, part: JoinedEvents, attached: dict[str, Any], output: OutputBuffers) -> None:
        """Answer the timed targets. The learners have handled the same events."""
        tracks = Tracks(attached["tracks"], attached["lists"], attached["first_answers"])
        if self._is_keyed:
            self._process_keys(part, tracks, output)
        else:
            self.models[0].process(part, 0, len(part.ids), tracks, output)
        if self._watch:
            output.predictions.alerts = self._alerts(part, attached["standings"], output)

    def _alerts(self, part: JoinedEvents, standings: Any, output: OutputBuffers) -> Alerts:
        assert self._watch is not None
        items, entries = part.items[: len(part.ids)], AlertEntry.empty(len(part.ids))
        given = part.events.headers, items, part.starts
        count, more = raise_alerts(*given, standings, output.timed, self._watch, entries)
        self.at_risk += more
        if not count:
            return output.no_alerts
        entries = entries[:count].copy()
        events = entries["row"].copy()
        entries["row"], causes = items["source"][events], items[events]
        codes = np.where(causes["action"] == IS_FORGOTTEN, np.nan, causes["status"])
        return Alerts(part.ids[events], self.context.engine.statuses(codes), entries)

    def _process_keys(self, part: JoinedEvents, tracks: Tracks, output: OutputBuffers) -> None:
        headers, items = part.events.headers[: len(part.ids)].copy(), part.items[: len(part.ids)]
        action, is_closed = items["action"], items["item_row"] == NONE
        is_whole = (action == ENDS) & (items["has_new_features"] != 0)
        enters = (action == OPENS) | (action == MOVES) | is_whole | ((action == ENDS) & ~is_closed)
        # The router sends a sample to its key and remembers its id, and a forget goes by its id.
        by_id = (action == IS_FORGOTTEN) | ((action == ENDS) & is_closed)
        headers["role"] = np.where(enters, SAMPLE, np.where(by_id, FORGET, ASK))
        start, numbers = 0, headers["model"]
        if len(self.models.keys() | set(numbers[enters].tolist())) > self._limit:
            # Whether there is room depends on all that came before.
            forgets = (action > ENDS).cumsum()
            for at in np.flatnonzero(enters).tolist():
                if numbers[at] not in self.models or forgets[at] > (
                    forgets[start - 1] if start else 0
                ):
                    self._dispatch(part, headers, start, at, tracks, output)
                    limit = self._limit * (2 if action[at] == ENDS else 1)
                    if numbers[at] not in self.models and not self._has_room(
                        limit, headers["label_clock"][at]
                    ):
                        headers["role"][at] = ASK
                    self._dispatch(part, headers, at, start := at + 1, tracks, output)
        self._dispatch(part, headers, start, len(headers), tracks, output)

    def _has_room(self, limit: int, clock: float) -> bool:
        if len(self.models) >= limit and clock > self._next_expiry:
            self.models = {key: each for key, each in self.models.items() if each.expiry >= clock}
            latest = clock + (self.context.config.window.max_age or np.inf)
            self._next_expiry = min([latest, *(each.expiry for each in self.models.values())])
        return len(self.models) < limit

    def _dispatch(
        self,
        part: JoinedEvents,
        headers: Any,
        start: int,
        stop: int,
        tracks: Tracks,
        output: OutputBuffers,
    ) -> None:
        if start == stop:
            return
        rows, groups = self._router.route(headers[start:stop])
        rows += start
        part, roles = part.take(rows), headers["role"][rows]
        for number, first, last in groups:
            if (model := self.models.get(number)) is None:
                key = self.context.engine.vocabulary.key_texts.get(number)
                model = SurvivalModel(self.context, key)
            model.process(part, first, last, tracks, output)
            if model.window.hi and (number in self.models or SAMPLE in roles[first:last]):
                self.models[number] = model
            else:
                self.models.pop(number, None)

    def _live_ids(self) -> Iterator[tuple[int, Array]]:
        for number, each in self.models.items():
            yield number, each.window.samples.headers["id_hash"][each.window.live_rows()]

    def paces(self) -> dict[str, float]:
        """See `Stats.paces`. With keys, the exits are summed over them."""
        exits: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for model in self.models.values():
            for code, seen, expected in model.stages.rows[["code", "seen", "expected"]].tolist():
                if expected:
                    exits[model.name_of(code)].append((seen, expected))
        totals = {name: [*map(math.fsum, zip(*each, strict=True))] for name, each in exits.items()}
        return {name: seen / expected for name, (seen, expected) in sorted(totals.items())}

    def state(self) -> dict[int, Any]:
        return {number: each.state() for number, each in self.models.items()}

    def restore(self, state: dict[int, Any]) -> None:
        for number, each in state.items():
            key = self.context.engine.vocabulary.key_texts.get(number) if self._is_keyed else None
            if len(each["window"]["ids"]):
                self.models[number] = SurvivalModel(self.context, key)
                self.models[number].restore(each)
