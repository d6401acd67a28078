"""Which fields a config reads, by which rule, and where in a batch each one goes."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.config import Config, Target
from stream_knn.records.coercion import CategoryText, Coercer, Column, Id, Number, Text
from stream_knn.records.feature_kinds import Formula, recipe_for
from stream_knn.records.filters import ITEM, Filters
from stream_knn.records.paths import fold
from stream_knn.records.times import Time, find_day_order

Roles = frozenset[int]
WITH_FEATURES: Final = frozenset({QUERY, ASK, SAMPLE, ITEM})
WITH_LABELS: Final = frozenset({SAMPLE, OUTCOME, ITEM})
ALL_ROLES: Final = WITH_FEATURES | WITH_LABELS | {FORGET}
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

    def __init__(self, config: Config, day_first: bool | None = None) -> None:
        self.config, fields = config, config.fields
        self.debezium = config.kafka.envelope == "debezium"
        self.time = Time([*fields.time_formats, *["epoch_d"] * self.debezium], day_first)
        self.number = Number(advice=_DECIMAL_ADVICE * self.debezium)
        self.readings: list[Reading] = []
        joined = frozenset({OUTCOME, FORGET, *[QUERY] * config.joins})
        needed = ALL_ROLES if fields.id else joined
        self._add(fields.id or "id", Id(), ALL_ROLES, needed, optional=not fields.id)
        self._add_time("time", ALL_ROLES, WITH_FEATURES, past=True)
        lenient = any(target.invalid == "missing" for target in config.targets.values())
        used, needed = WITH_LABELS | {FORGET}, WITH_LABELS - {ITEM}
        self._add_time("label_time", used, needed, past=True, lenient=lenient)
        self.id_field, self.time_field, self.label_time_field = (r.field for r in self.readings)
        if fields.key:
            self._add(fields.key, Text(), WITH_FEATURES, WITH_FEATURES)

        self.copied: list[tuple[int | slice, int]] = []
        """Columns of `Batch.values`, each with the reading that goes there unchanged."""
        self.computed: list[tuple[int, Formula, slice]] = []
        """The other columns, each with its formula and the readings that the formula takes."""
        first = len(self.readings)
        self._add_features()
        self.targets = [
            (position, *self._add_target(target))
            for position, target in enumerate(config.targets.values())
        ]
        """Each target's position, the readings of its label and start, and seconds to add."""

        self.fields = list(dict.fromkeys(reading.field for reading in self.readings))
        in_outcomes = {each.field for each in self.readings if OUTCOME in each.used}
        self.feature_fields = [r.field for r in self.readings[first:] if r.field not in in_outcomes]
        """The fields of features that an outcome has no other reason to hold."""
        self.labels = [label for _, label, _, _ in self.targets]
        self.label_fields = list(dict.fromkeys(self.readings[at].field for at in self.labels))
        either = " or ".join(self.label_fields)
        self.no_label = f"{either}: is missing, so there is nothing to learn"

    @cached_property
    def filters(self) -> Filters:
        return Filters(self.config)

    def fields_read_by(self, *rules: type[Coercer]) -> set[str]:
        return {each.field for each in self.readings if isinstance(each.rule.plain, rules)}

    def sent_fields(self, role: int) -> dict[str, Coercer]:
        """The fields of a role's messages, each with the rule that gives its plain value."""
        rules: dict[str, Coercer] = {}
        for reading in self.readings:
            if role in reading.used:
                rules.setdefault(reading.field, reading.rule.plain)
        return dict.fromkeys(self.filters.fields, CategoryText()) | rules

    def with_day_order(self, parts: Iterable[Mapping[str, Column]]) -> RecordSchema:
        """The schema that reads dates such as 03/04/2024 in the order that a table shows."""
        if self.time.day_first is not None:
            return self
        day_first = find_day_order(parts, self.fields_read_by(Time))
        return self if day_first is None else RecordSchema(self.config, day_first)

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
        for feature in self.config.features.values():
            inputs, formulas = recipe_for(feature, self.number, self.time)
            first, end = len(self.readings), column + feature.width
            for field, rule in inputs:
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
            needed = NO_ROLES if lenient else WITH_FEATURES
            return LABEL_TIME_AT, self._add_time("due_time", both, needed, lenient=lenient), grace
        if target.kind == "duration":
            end = self._add(target.end, self.time, WITH_LABELS, lenient=lenient, past=True)
            return end, self._add(target.start, self.time, both, lenient=lenient), 0.0
        rule = Text(lenient) if target.kind == "class" else self.number
        return self._add(target.field, rule, WITH_LABELS, lenient=lenient), None, 0.0
