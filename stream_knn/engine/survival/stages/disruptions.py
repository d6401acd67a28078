"""Finds the stages, and the categories within them, whose pace has fallen.

- A category is compared with the rest of its stage, which shares its nights and weekends. So a
  quarter of the stage's period is enough to show that it has stopped. The worst is taken out, and
  the search is repeated. What then remains of the stage is compared with what was expected.
- A fall that the window shows to have come and gone twice before is a habit, and no disruption.
- A disruption lasts until its pace is nearly back, and adds a delay to the items that it affects.
"""

import math
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.spells import Spell
from stream_knn.engine.survival.stages.pace import exits_of
from stream_knn.engine.survival.stages.table import Disruption, Stage, Stages
from stream_knn.features.geometries import DISCRETE
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, kernel
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, mix_bits, new_map, put
from stream_knn.structs import Struct, Structs

_SHORT_PERIOD: Final = 0.25
_SLOW: Final = 0.7  # the pace at which a disruption begins
# A milder fall than this shows in the neighbors' own times soon enough, and adds no delay.
_HALTING: Final = 0.5
_RECOVERED: Final = 0.85
# Poisson deviances. The first is five standard errors, as so many groups are tested so often.
_SURE: Final = 25.0
_LIKELY: Final = 4.0
_FEW_EXITS: Final = 5.0  # expected; with fewer, a period says nothing
_MAX_GROUPS: Final = 4  # that are disrupted in one stage
_PERIODS_BACK: Final = 48  # in steps of half a period, in the search for a habit
_ALIKE: Final = 0.15  # of pace
_MAX_DELAY: Final = 8.0  # usual stays


class Exits(Struct):
    """Those of one spell, or summed over a group of spells."""

    row: int
    """The spell's, or that of the group's first."""
    seen: float
    expected: float


class Fall(NamedTuple):
    pace: float
    deviance: float
    expected: float


@kernel
def _list_exits(
    spells: Structs[Spell],
    stages: Structs[Stage],
    slot: int,
    period: tuple[float, float],
    out: Structs[Exits],
) -> int:
    count = 0
    for row, spell in enumerate(spells):
        if spell.slot == slot and spell.seen_leaving > period[0]:
            each = out[count]
            each.row = row
            each.seen, each.expected = exits_of(spell, stages[slot], period[0], period[1])
            count += each.seen + each.expected > 0
    return count


@helper
def _compare(
    seen: float, expected: float, rest_seen: float, rest_expected: float
) -> tuple[float, float]:
    """A group's pace beside that of the rest, and the deviance of its shortfall.

    A rest that is quicker than expected does not make the group slow.
    """
    due = expected * min((rest_seen + 1) / (rest_expected + 1), 1.0)
    surprise = seen * math.log(seen / due) if seen > 0 and due > 0 else 0.0
    return (seen + 1) / (due + 1), 2 * (surprise + due - seen) if seen < due else 0.0


@kernel
def _fall_of(exits: Structs[Exits], is_member: Array) -> tuple[float, float, float]:
    seen = expected = rest_seen = rest_expected = 0.0
    for at, each in enumerate(exits):
        if is_member[at]:
            seen, expected = seen + each.seen, expected + each.expected
        else:
            rest_seen, rest_expected = rest_seen + each.seen, rest_expected + each.expected
    pace, deviance = _compare(seen, expected, rest_seen, rest_expected)
    return pace, deviance, expected


@kernel
def _worst_category(
    exits: Structs[Exits], points: Array, columns: Array, table: HashMap, groups: Structs[Exits]
) -> tuple[int, float]:
    """The column and the code of the surest slow category; NONE if there is none."""
    seen = expected = 0.0
    for each in exits:
        seen, expected = seen + each.seen, expected + each.expected
    worst, highest = (NONE, np.nan), _SURE
    for column in columns:
        count = 0
        for bucket in table:
            bucket.key = 0
        for each in exits:
            if points[each.row, column] == points[each.row, column]:
                key = mix_bits(int(points[each.row, column]))
                at = lookup(table, key)
                if at == ABSENT:
                    put(table, key, count)
                    groups[count], count = each, count + 1
                else:
                    groups[at].seen += each.seen
                    groups[at].expected += each.expected
        for group in groups[:count]:
            rest = seen - group.seen, expected - group.expected
            pace, deviance = _compare(group.seen, group.expected, rest[0], rest[1])
            if pace <= _SLOW and deviance > highest and rest[1] >= _FEW_EXITS:
                worst, highest = (column, points[group.row, column]), deviance
    return worst


class _StageSearch:
    def __init__(self, stages: Stages, slot: int, spells: Any, points: Array, now: float) -> None:
        self._stages, self._slot, self._spells, self._points = stages, slot, spells, points
        self._now, self._stage = now, stages.rows[slot : slot + 1]
        self._long = self._stage["period"].item()
        self._short = _SHORT_PERIOD * self._long
        self._exits = {length: self._exits_in(now, length) for length in (self._short, self._long)}
        self._taken: list[tuple[int, float]] = []

    def disruptions(self) -> Iterator[Structs[Disruption]]:
        """Those that go on, then the new ones."""
        known, code = self._stages.disruptions, self._stage["code"].item()
        known = known[np.flatnonzero(known["stage"] == code)]
        is_whole = known["column"] == NONE
        for at in np.flatnonzero(~is_whole).tolist():
            yield from self._follow(known[at : at + 1])
        columns = np.flatnonzero(self._stages.columns["comparison"] == DISCRETE)
        for length in self._exits if len(columns) else ():
            while len(self._taken) < _MAX_GROUPS:
                exits = self._exits[length]
                scratch = new_map(len(exits)), Exits.empty(len(exits))
                group = _worst_category(exits, self._points, columns, *scratch)
                if group[0] == NONE:
                    break
                yield self._begin(group, length)
        whole = NONE, 0.0
        if is_whole.any():
            yield from self._follow(known[np.flatnonzero(is_whole)])
        elif (
            fall := self._fall(whole, self._exits[self._long])
        ).pace <= _SLOW and fall.deviance > _SURE:
            yield self._begin(whole, self._long)

    def _exits_in(self, stop: float, length: float) -> Structs[Exits]:
        exits, period = Exits.empty(len(self._spells) + 1), (stop - length, stop)
        return exits[: _list_exits(self._spells, self._stages.rows, self._slot, period, exits)]

    def _members(self, group: tuple[int, float], exits: Structs[Exits]) -> Array:
        if group[0] == NONE:
            return np.ones(len(exits), bool)
        return np.asarray(self._points[exits["row"], group[0]] == group[1])

    def _fall(self, group: tuple[int, float], exits: Structs[Exits]) -> Fall:
        return Fall(*_fall_of(exits, self._members(group, exits)))

    def _take_out(self, group: tuple[int, float]) -> None:
        self._taken.append(group)
        for length, exits in self._exits.items():
            self._exits[length] = exits[np.flatnonzero(~self._members(group, exits))]

    def _entry(self, group: tuple[int, float], pace: float) -> Structs[Disruption]:
        """By Little's law, a stay grows as the pace falls."""
        slowdown = min(max(_HALTING / pace - 1, 0.0), _MAX_DELAY)
        self._take_out(group)
        return Disruption.new(
            stage=self._stage["code"],
            slot=self._slot,
            column=group[0],
            code=group[1],
            pace=pace,
            delay=slowdown * self._stage["usual_stay"],
        )

    def _follow(self, known: Structs[Disruption]) -> Iterator[Structs[Disruption]]:
        group = known["column"].item(), known["code"].item()
        if known["is_habit"].item():
            if self._now < known["until"].item():
                self._take_out(group)
                yield known
            return
        fall = self._fall(group, self._exits[self._long])
        recent = self._fall(group, self._exits[self._short])
        if group[0] != NONE and recent.expected >= _FEW_EXITS:
            # A recovery shows sooner in the short period, and so does a stop.
            is_clear = recent.pace >= 1 or (recent.pace < fall.pace and recent.deviance > _LIKELY)
            fall = recent if is_clear else fall
        if fall.pace < _RECOVERED and fall.deviance > _LIKELY:
            yield self._entry(group, fall.pace)

    def _begin(self, group: tuple[int, float], length: float) -> Structs[Disruption]:
        pace = self._fall(group, self._exits[length]).pace
        entry = self._entry(group, pace)
        if self._is_habit(group, length, pace):
            entry["delay"], entry["is_habit"], entry["until"] = 0.0, True, self._now + length / 4
        return entry

    def _is_habit(self, group: tuple[int, float], length: float, pace: float) -> bool:
        earlier, was_low = 0, True
        for back in range(1, _PERIODS_BACK):
            fall = self._fall(group, self._exits_in(self._now - back * length / 2, length))
            if fall.expected >= _FEW_EXITS:
                is_low = fall.pace <= pace + _ALIKE and fall.deviance > _LIKELY
                earlier += is_low and not was_low
                was_low = is_low or (was_low and fall.pace < _RECOVERED)
        return earlier >= 2


def find_disruptions(stages: Stages, spells: Any, points: Array, now: float) -> Structs[Disruption]:
    """All that hold at `now`, for the spells of a window and their points."""
    found = [Disruption.new(0)]
    for slot in np.flatnonzero(stages.rows["period"]).tolist():
        found += _StageSearch(stages, slot, spells, points, now).disruptions()
    joined: Any = np.concatenate(found)
    return Disruption.restore(joined)


def active(disruptions: Structs[Disruption]) -> dict[tuple[float, int, float], float]:
    """The pace of each that is no habit, by its stage, column and code."""
    fields = disruptions[["stage", "column", "code", "pace", "is_habit"]].tolist()
    return {(*group,): pace for *group, pace, is_habit in fields if not is_habit}
