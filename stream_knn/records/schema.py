"""Which fields a config reads, by which rule, and where in a batch each one goes.

Messages, files, tables and single records all become batches here.
"""

from collections.abc import Callable, Mapping, Sequence
from math import nan
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.config import Config, Feature, Target
from stream_knn.config.base import SECONDS
from stream_knn.records.batches import columns_of, has_label, is_blank
from stream_knn.records.coercion import (
    Category,
    Coercer,
    Column,
    Faults,
    Id,
    Number,
    Text,
    Vector,
    show,
)
from stream_knn.records.filters import ITEM, SKIP
from stream_knn.records.paths import fold, lookup
from stream_knn.records.single import Direct, PlainNumbers, SinglePlan, quick_one
from stream_knn.records.times import DAY, Calendar, Time

Roles = frozenset[int]
DESCRIBED: Final = frozenset({QUERY, ASK, SAMPLE, ITEM})
LABELED: Final = frozenset({SAMPLE, OUTCOME, ITEM})
EVERY: Final = DESCRIBED | LABELED | {FORGET}
NONE: Final[Roles] = frozenset()

# The first readings of every layout.
ID, TIME, LABEL_TIME = range(3)

# A time further ahead than this is a mistake, and would move the engine's clock for good.
MAX_AHEAD: Final = DAY
_DECIMAL_ADVICE: Final = "; if it is a base64 decimal, set decimal.handling.mode=string in Debezium"


class Reading(NamedTuple):
    """One field, read by one rule."""

    field: str
    rule: Coercer
    used: Roles
    needed: Roles = NONE
    lenient: bool = False
    """What cannot be read is taken as missing."""
    past: bool = False
    """A time that cannot lie in the future."""
    optional: bool = False
    """A file may have no such column."""


class RecordSchema:
    def __init__(self, config: Config, day_first: bool | None = None) -> None:
        self.config, fields = config, config.fields
        debezium = config.kafka.envelope == "debezium"
        self.time = Time([*fields.time_formats, *["epoch_d"] * debezium], day_first)
        self._number = Number(advice=_DECIMAL_ADVICE * debezium)
        self.readings: list[Reading] = []
        joined = frozenset({OUTCOME, FORGET, *[QUERY] * config.joins})
        self._add_field("id", Id(), EVERY, EVERY, always=joined)
        self._add_field("time", self.time, EVERY, DESCRIBED, past=True)
        lenient = any(target.invalid == "missing" for target in config.targets.values())
        self._add_field(
            "label_time",
            self.time,
            LABELED | {FORGET},
            LABELED - {ITEM},
            past=True,
            lenient=lenient,
        )
        self._key = self._add(fields.key, Text(), DESCRIBED, DESCRIBED) if fields.key else None
        self._direct: Direct = []
        self._locations: list[tuple[int, int, int]] = []
        self._durations: list[tuple[int, int, int, float]] = []
        column, first = 0, len(self.readings)
        for feature in config.features.values():
            self._add_feature(feature, column)
            column += feature.width
        targets = map(self._add_target, config.targets.values())
        self._targets = [(position, *target) for position, target in enumerate(targets)]
        told = {each.field for each in self.readings if OUTCOME in each.used}
        self.describing_fields = [
            each.field for each in self.readings[first:] if each.field not in told
        ]
        """The fields of features that an outcome has no other reason to hold."""
        self.fields = list(dict.fromkeys(reading.field for reading in self.readings))
        self.label_fields = list(
            dict.fromkeys(self.readings[at].field for _, at, _, _ in self._targets)
        )
        self.no_label = (
            f"{' or '.join(self.label_fields)}: is missing, so there is nothing to learn"
        )
        self._singles = {role: self._plan_single(role) for role in EVERY}

    def _add(self, field: str | None, *args: Any, **options: Any) -> int:
        assert field is not None
        self.readings.append(Reading(field, *args, **options))
        return len(self.readings) - 1

    def _add_field(
        self,
        name: str,
        rule: Coercer,
        used: Roles,
        needed: Roles,
        always: Roles = NONE,
        **rest: bool,
    ) -> int:
        """Add one of `[fields]`, which records need only if the config names it."""
        named = getattr(self.config.fields, name)
        needed = needed if named else always
        if not named and isinstance(rule, Time) and self._is_plain_column(name):
            name = f"(no {name})"
        return self._add(named or name, rule, used, needed, optional=not named, **rest)

    def _is_plain_column(self, name: str) -> bool:
        """Whether the config reads this field as no time: `time` may be "lunch" or "dinner"."""
        columns: list[Feature | Target] = [*self.config.features.values()]
        return any(
            each.field and fold(each.field) == name and each.kind not in ("hour", "weekday")
            for each in (*columns, *self.config.targets.values())
        )

    def _add_feature(self, feature: Feature, column: int) -> None:
        def add(field: str | None, rule: Coercer) -> int:
            return self._add(field, rule, DESCRIBED, lenient=feature.invalid == "missing")

        if feature.kind == "location":
            lat, lon = add(feature.lat, Number(90)), add(feature.lon, Number(360))
            self._locations.append((column, lat, lon))
        elif feature.kind == "duration":
            start, end = add(feature.start, self.time), add(feature.end, self.time)
            self._durations.append((column, start, end, SECONDS[feature.unit or "s"]))
        elif feature.kind == "vector":
            columns = slice(column, column + feature.width)
            self._direct.append((columns, add(feature.field, Vector(feature.width))))
        elif feature.kind in ("hour", "weekday"):
            rule = Calendar(self.time, feature.kind, feature.zone)
            self._direct.append((column, add(feature.field, rule)))
        else:
            plain = (
                Category(feature.invalid == "missing")
                if feature.kind == "category"
                else self._number
            )
            self._direct.append((column, add(feature.field, plain)))

    def _add_target(self, target: Target) -> tuple[int, int | None, float]:
        """The readings of a target's label and start, and the seconds to add to that start."""
        lenient, both = target.invalid == "missing", DESCRIBED | LABELED
        if target.kind == "deadline":
            if target.after is not None:
                return LABEL_TIME, TIME, target.after + (target.grace or 0)
            needed = NONE if lenient else DESCRIBED
            due = self._add_field("due_time", self.time, both, needed, lenient=lenient)
            self.readings[due] = self.readings[due]._replace(optional=False)
            return LABEL_TIME, due, target.grace or 0.0
        if target.kind == "duration":
            end = self._add(target.end, self.time, LABELED, lenient=lenient, past=True)
            return end, self._add(target.start, self.time, both, lenient=lenient), 0.0
        rule = Text(lenient) if target.kind == "class" else self._number
        return self._add(target.field, rule, LABELED, lenient=lenient), None, 0.0

    def fields_read_by(self, *rules: type[Coercer]) -> set[str]:
        return {each.field for each in self.readings if isinstance(each.rule, rules)}

    def convert(
        self,
        columns: Mapping[str, Column],
        roles: Array,
        now: Array | float,
        stamps: Array | None = None,
    ) -> tuple[Batch, Faults]:
        """Make a batch with a row for each record, and say which rows cannot be used.

        An id that is absent is left as None. `stamps` stand in where a record has no time at all.
        """
        faults: Faults = {}
        present = set(np.flatnonzero(np.bincount(roles)).tolist())
        read = [
            _read_column(reading, columns.get(reading.field), roles, now + MAX_AHEAD, faults)
            if reading.used & present
            else reading.rule.blank
            for reading in self.readings
        ]
        if stamps is not None:
            _stamp(read, roles, stamps, np.where)
        batch = Batch.blank(self.config, len(roles), QUERY)
        batch.roles[:] = roles
        self._fill(batch, slice(None), read, self._direct)
        if present & {SAMPLE, OUTCOME}:
            for row in np.flatnonzero(_learns(roles) & ~has_label(batch)).tolist():
                faults.setdefault(row, self.no_label)
        return batch, faults

    def convert_few(
        self, columns: Mapping[str, Column], roles: Array, now: Array, stamps: Array
    ) -> tuple[Batch, Faults]:
        """`convert`, a record at a time, which is quicker for a few that have no fault."""
        batch = Batch.blank(self.config, len(roles), QUERY)
        batch.roles[:] = roles
        for row, role in enumerate(roles.tolist()):
            if (plan := self._singles.get(role)) is not None:
                record = {field: column[row] for field, column in columns.items()}
                read = plan.read(record, now.item(row) + MAX_AHEAD, batch.values, row)
                if read is None:
                    return self.convert(columns, roles, now, stamps)
                _stamp(read, role, stamps.item(row), _choose)
                self._fill(batch, row, read, plan.direct)
        return batch, {}

    def skip_unlabeled(self, batch: Batch, faults: Faults) -> None:
        """In a table of items, one that has no outcome yet is no fault: give it the role SKIP."""
        waiting = (self.no_label, f"{self.readings[LABEL_TIME].field}: is missing")
        for row in [row for row, cause in faults.items() if cause in waiting]:
            del faults[row]
            batch.roles[row] = SKIP

    def _fill(self, batch: Batch, at: int | slice, read: Sequence[Any], direct: Direct) -> None:
        """Put what was read in its place. The same arithmetic serves one row and whole columns."""
        values = batch.values
        batch.ids[at], batch.time[at], batch.label_time[at] = read[ID], read[TIME], read[LABEL_TIME]
        if batch.keys is not None and self._key is not None:
            batch.keys[at] = read[self._key]
        for columns, reading in direct:
            values[at, columns] = read[reading]
        for column, lat, lon in self._locations:  # Adding zero times the other spreads a NaN.
            values[at, column] = read[lat] + 0 * read[lon]
            values[at, column + 1] = read[lon] + 0 * read[lat]
        for column, start, end, unit in self._durations:
            values[at, column] = (read[end] - read[start]) / unit
        for position, label, begin, added in self._targets:
            batch.labels[position][at] = read[label]
            if begin is not None:
                batch.starts[at, position] = read[begin] + added

    def _plan_single(self, role: int) -> SinglePlan:
        used = {at: each for at, each in enumerate(self.readings) if role in each.used}
        plain = {
            column: used.pop(at).field
            for column, at in self._direct
            if isinstance(column, int)
            and at in used
            and used[at].rule is self._number
            and "." not in used[at].field
        }
        return SinglePlan(
            [each.rule.blank for each in self.readings],
            PlainNumbers(plain, self.config.width, self._number) if plain else None,
            [(at, e.field, quick_one(e.rule), "." in e.field, e.past) for at, e in used.items()],
            [each for each in self._direct if isinstance(each[0], slice) or each[0] not in plain],
            [at for at, each in used.items() if role in each.needed],
            [label for _, label, _, _ in self._targets] if role in LABELED else [],
        )

    def convert_one(
        self, record: Mapping[str, Any], role: int, now: float, batch: Batch, row: int
    ) -> str | None:
        """Write one record into a row of `batch`, or return the cause if it cannot be used."""
        plan = self._singles[role]
        read = plan.read(record, now + MAX_AHEAD, batch.values, row)
        if read is None:
            columns = {field: [lookup(record, field)] for field in self.fields}
            single, faults = self.convert(columns, np.full(1, role, np.uint8), now)
            for into, column in zip(columns_of(batch), columns_of(single), strict=True):
                into[row] = column[0]
            return faults.get(0)
        batch.roles[row] = role
        self._fill(batch, row, read, plan.direct)
        return None


def _learns(roles: Any) -> Any:
    return (roles == SAMPLE) | (roles == OUTCOME)


def _choose(condition: bool, chosen: float, other: float) -> float:
    return chosen if condition else other


def _stamp(read: list[Any], roles: Any, stamps: Any, where: Callable[..., Any]) -> None:
    """Give records with no time their stamps. Not forgets: a tombstone must not age a backlog."""
    time, label_time, asks = read[TIME], read[LABEL_TIME], roles <= ASK
    timeless = (time != time) & (asks | (label_time != label_time))
    read[TIME] = where(timeless & asks, stamps, time)
    read[LABEL_TIME] = where(timeless & _learns(roles), stamps, label_time)


def _read_column(
    reading: Reading, column: Column | None, roles: Array, latest: Array | float, faults: Faults
) -> Any:
    """Read one field of every record, adding to `faults` where a record's role depends on it."""
    if column is None and not reading.needed:
        return reading.rule.blank
    if column is None:
        read, causes = np.full(len(roles), reading.rule.blank), Faults()
    else:
        read, causes = reading.rule.many(column)
    if reading.past and column is not None and np.count_nonzero(ahead := read > latest):
        for row in np.flatnonzero(ahead).tolist():
            causes[row] = f"{show(column[row])} is more than a day in the future"
        read = np.where(ahead, nan, read)
    if not reading.lenient:
        for row, cause in causes.items():
            # A forget needs only its id, and no flaw in its times may keep an item alive.
            if roles[row] in reading.used and (roles[row] != FORGET or FORGET in reading.needed):
                faults.setdefault(row, f"{reading.field}: {cause}")
    if reading.needed and np.count_nonzero(blank := is_blank(read)):
        for row in np.flatnonzero(blank & np.isin(roles, list(reading.needed))).tolist():
            faults.setdefault(row, f"{reading.field}: {causes.get(row, 'is missing')}")
    return read
