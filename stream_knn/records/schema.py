"""Which fields a config reads, by which rule, and where in a batch each one goes."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple

from stream_knn.batch import ASK, CANCEL, DRY_QUERY, FORGET, OUTCOME, QUERY, SAMPLE, UPDATE
from stream_knn.config import Config, Target
from stream_knn.records.category_names import CategoryNames
from stream_knn.records.coercion import Category, CategoryText, Coercer, Column, Id, Number, Text
from stream_knn.records.feature_kinds import Formula, recipe_for
from stream_knn.records.filters import ITEM, PROGRESS, Filters
from stream_knn.records.paths import fold
from stream_knn.records.times import Time, find_day_order

Roles = frozenset[int]
WHOLE_ITEMS: Final = frozenset({QUERY, DRY_QUERY, SAMPLE, ITEM})
"""The roles that describe an item from its start, and so need its time, key and due time."""
WITH_FEATURES: Final = WHOLE_ITEMS | {UPDATE, ASK}
WITH_LABELS: Final = frozenset({SAMPLE, OUTCOME, ITEM})
ALL_ROLES: Final = WITH_FEATURES | WITH_LABELS | {CANCEL, FORGET, PROGRESS}
WITH_MILESTONES: Final = ALL_ROLES - {ASK, DRY_QUERY, FORGET}
NO_ROLES: Final[Roles] = frozenset()
TOPIC_ROLES: Final = {"queries": QUERY, "samples": SAMPLE, "outcomes": OUTCOME}

# The positions of the readings that every schema starts with. The key is there only if it is set.
ID_AT, TIME_AT, LABEL_TIME_AT, KEY_AT = range(4)

_DECIMAL_ADVICE: Final = "; if it is a base64 decimal, set decimal.handling.mode=string in Debezium"


class Reading(NamedTuple):
    """One field, read by one rule."""

    field: str
    rule: Coercer
    used: Roles
    needed: Roles = NO_ROLES
    """A record in one of these roles cannot be used without the field."""
    lenient: bool = False
    """What cannot be read is taken as missing."""
    past: bool = False
    """It is a time that cannot lie in the future."""
    optional: bool = False
    """A file may have no such column."""


class RecordSchema:
    """A list of readings. The other lists refer to a reading by its position in that one."""

    def __init__(
        self, config: Config, day_first: bool | None = None, names: CategoryNames | None = None
    ) -> None:
        self.config, fields = config, config.fields
        self.category_names = CategoryNames() if names is None else names
        """The text of the categories that were read lately; empty without a timed target."""
        self.debezium = config.kafka.envelope == "debezium"
        self.time = Time([*fields.time_formats, *["epoch_d"] * self.debezium], day_first)
        self.number = Number(advice=_DECIMAL_ADVICE * self.debezium)
        self.readings: list[Reading] = []
        joined = frozenset({UPDATE, PROGRESS, OUTCOME, CANCEL, FORGET, *[QUERY] * config.joins})
        needed = ALL_ROLES - {ASK} if fields.id else joined
        self._add(fields.id or "id", Id(), ALL_ROLES, needed, optional=not fields.id)
        self._add_time("time", ALL_ROLES - {PROGRESS}, WHOLE_ITEMS, past=True)
        lenient = any(target.invalid == "missing" for target in config.targets.values())
        used, needed = WITH_LABELS | {UPDATE, ASK, CANCEL, FORGET}, WITH_LABELS - {ITEM}
        self._add_time("label_time", used, needed, past=True, lenient=lenient)
        self.id_field, self.time_field, self.label_time_field = (r.field for r in self.readings)
        if fields.key:
            self._add(fields.key, Text(), WITH_FEATURES, WHOLE_ITEMS)
        self.status_at: int | None = None
        if fields.status:
            self.status_at = self._add(fields.status, Text(), frozenset({QUERY, UPDATE, ITEM}))
        self.shares_time = self.time_field == self.label_time_field
        """Whether one field holds the time of every event, whatever its role."""
        when = config.when
        filters = when.update, when.ask, when.cancel
        self.follows_items = bool(config.milestones) or any(each is not None for each in filters)
        """Whether the config makes updates, asks or cancels of any records."""
        self._event_fields = {self.time_field, self.label_time_field, fields.status}

        self.copied: list[tuple[int | slice, int]] = []
        """Columns of `Batch.values`, each with the reading that goes there unchanged."""
        self.computed: list[tuple[int, Formula, slice]] = []
        """The other columns, each with its formula and the readings that the formula takes."""
        self.own_columns: list[int] = []
        """A column of each feature that describes the item, and not the event that brought it."""
        first = len(self.readings)
        self._add_features()
        self.targets = [
            (position, *self._add_target(target))
            for position, target in enumerate(config.targets.values())
        ]
        """Each target's position, the readings of its label and start, and seconds to add."""

        self.moving_starts = [
            position
            for position, _, start, _ in self.targets
            if start is not None and self.readings[start].field in self._event_fields
        ]
        """The targets that count from `time`, which in a later event is no longer the item's."""
        self.milestones = {
            stage: Reading(field, self.time, WITH_MILESTONES, past=True)
            for stage, field in config.milestones.items()
            if field != self.label_time_field  # That one is the outcome.
        }
        """These are no part of `readings`, since each makes a row of its own."""

        self.all_readings = [*self.readings, *self.milestones.values()]
        self.fields = list(dict.fromkeys(reading.field for reading in self.all_readings))
        in_outcomes = {each.field for each in self.readings if OUTCOME in each.used}
        in_outcomes.update(filter(None, [fields.status]))
        self.feature_readings = [r for r in self.readings[first:] if r.field not in in_outcomes]
        self.feature_fields = [each.field for each in self.feature_readings]
        """The fields of features that an outcome has no other reason to hold."""
        self.starts = [self.readings[at] for _, _, at, _ in self.targets if at is not None]
        """The readings of due times, and of the beginnings of durations."""
        self.labels = [label for _, label, _, _ in self.targets]
        self.label_fields = list(dict.fromkeys(self.readings[at].field for at in self.labels))
        labels = [self.readings[at] for at in self.labels]
        self.own_labels = [each for each in labels if each.field != self.time_field]
        """The readings of labels that only a sample or an outcome has a reason to hold."""
        either = " or ".join(self.label_fields)
        self.no_label = f"{either}: is missing, so there is nothing to learn"

    @cached_property
    def filters(self) -> Filters:
        return Filters(self.config)

    @cached_property
    def opening_status(self) -> str | None:
        """The stage in which an item began, where its row shows only a later status."""
        status, when = self.config.fields.status, self.config.when
        # Without an outcome filter, `when.query` picks a table's rows, and names no first stage.
        return self.filters.opening_value(status) if status and when.outcome else None

    def fields_read_by(self, *rules: type[Coercer]) -> set[str]:
        return {each.field for each in self.all_readings if isinstance(each.rule.plain, rules)}

    def sent_fields(self, role: int) -> dict[str, Coercer]:
        """The fields of the messages for a role's topic, each with the rule for its plain value.

        Updates, asks and the cancels in a table's rows go with the queries.
        """
        roles = {role, *[UPDATE] * (role == QUERY and self.follows_items)}
        rules: dict[str, Coercer] = {}
        for reading in self.all_readings:
            if roles & reading.used:
                rules.setdefault(reading.field, reading.rule.plain)
        return dict.fromkeys(self.filters.fields, CategoryText()) | rules

    def with_day_order(self, parts: Iterable[Mapping[str, Column]]) -> RecordSchema:
        """The schema that reads dates such as 03/04/2024 in the order that a table shows."""
        if self.time.day_first is not None:
            return self
        day_first = find_day_order(parts, self.fields_read_by(Time))
        if day_first is None:
            return self
        return RecordSchema(self.config, day_first, self.category_names)

    def _add(self, field: str | None, *args: Any, **options: Any) -> int:
        assert field is not None
        self.readings.append(Reading(field, *args, **options))
        return len(self.readings) - 1

    def _add_time(self, name: str, used: Roles, needed: Roles, **options: bool) -> int:
        """Add a time of `[fields]`. Records need it only if the config names its field."""
        if named := getattr(self.config.fields, name):
            return self._add(named, self.time, used, needed, **options)
        # A feature or target that is no time may have this name: `time` may hold "lunch".
        taken = [f.field for f in self.config.features.values() if f.traits.default_field != "time"]
        taken += [target.field for target in self.config.targets.values()]
        field = f"(no {name})" if name in map(fold, filter(None, taken)) else name
        optional = name != "due_time"  # No deadline can be judged without that one.
        return self._add(field, self.time, used, optional=optional, **options)

    def _add_features(self) -> None:
        column = 0
        for name, feature in self.config.features.items():
            inputs, formulas = recipe_for(feature, self.number, self.time)
            first, end = len(self.readings), column + feature.width
            if self._event_fields.isdisjoint(field for field, _ in inputs):
                self.own_columns.append(column)
            for field, rule in inputs:
                if isinstance(rule, Category) and self.config.timed_targets:
                    rule = self.category_names.rule(name, rule.lenient)
                self._add(field, rule, WITH_FEATURES, lenient=feature.invalid == "missing")
            for at, formula in enumerate(formulas, column):
                self.computed.append((at, formula, slice(first, len(self.readings))))
            if not formulas:
                is_vector = feature.geometry == "vector"
                self.copied.append((slice(column, end) if is_vector else column, first))
            column = end

    def _add_target(self, target: Target) -> tuple[int, int | None, float]:
        lenient, both = target.invalid == "missing", WITH_FEATURES | WITH_LABELS
        if target.kind == "deadline":
            grace = target.grace or 0.0
            if target.after is not None:
                return LABEL_TIME_AT, TIME_AT, target.after + grace
            needed = NO_ROLES if lenient else WHOLE_ITEMS
            return LABEL_TIME_AT, self._add_time("due_time", both, needed, lenient=lenient), grace
        if target.kind == "duration":
            end = self._add(target.end, self.time, WITH_LABELS, lenient=lenient, past=True)
            return end, self._add(target.start, self.time, both, lenient=lenient), 0.0
        rule = Text(lenient) if target.kind == "class" else self.number
        return self._add(target.field, rule, WITH_LABELS, lenient=lenient), None, 0.0
