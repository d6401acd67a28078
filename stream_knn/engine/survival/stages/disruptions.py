"""Finds the stages, and the categories within them, whose pace has fallen.

- A category is compared with the rest of its stage, which shares its nights and weekends. A short
  period shows soon that it has stopped, and a long one that it has slowed. The worst is taken out,
  and the search is repeated. What then remains of the stage is compared with what was expected.
- A fall that the window shows to have come and gone twice before is a habit, and no disruption.
  Nor is that of a group whose pace was never right.
- A disruption lasts until its pace is nearly back. A deep one delays the items that it affects, by
  about a usual stay at first, and by more the longer it has lasted.
"""

import math
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.spells import Spell
from stream_knn.engine.survival.stages.pace import exits_of
from stream_knn.engine.survival.stages.table import (
    GOING_ON,
    HABITUAL,
    OVER,
    Disruption,
    Stage,
    Stages,
)
from stream_knn.features.geometries import DISCRETE
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, kernel
from stream_knn.jit.hashmap import ABSENT, HashMap, lookup, mix_bits, new_map, put
from stream_knn.structs import Struct, Structs

_PERIODS: Final = (0.25, 1.0, 4.0)  # in multiples of the stage's own
_SLOW: Final = 0.7  # the pace at which a disruption begins
# A milder fall than this shows in the neighbors' own times soon enough, and adds no delay.
_HALTING: Final = 0.5
_RECOVERED: Final = 0.85
# Poisson deviances. The first is 4.5 standard errors, as so many groups are tested so often.
_SURE: Final = 20.0
_LIKELY: Final = 4.0
_FEW_EXITS: Final = 5.0  # expected; with fewer, a period says nothing
_MAX_GROUPS: Final = 8  # that are kept track of in one stage
_PERIODS_BACK: Final = 96  # in steps of half a period, in the search for a habit
_LASTS_ON: Final = 1.25  # times as long as it has lasted so far

Group = tuple[int, float]
"""A category's column and code."""
_WHOLE_STAGE: Final = (NONE, 0.0)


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

    @property
    def is_sure(self) -> bool:
        return self.pace <= _SLOW and self.deviance > _SURE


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
        self._columns = np.flatnonzero(stages.columns["comparison"] == DISCRETE)
        own = self._stage["period"].item()
        self._own, self._short = own, _PERIODS[0] * own
        lengths = [each * own for each in _PERIODS] if len(self._columns) else [own]
        self._exits = {length: self._exits_in(now, length) for length in lengths}

    def disruptions(self) -> Iterator[Structs[Disruption]]:
        """The categories first, since each is taken out of what the later ones are judged by."""
        known = self._stages.disruptions
        entries = {
            (column, code): known[at : at + 1].copy()
            for at, (slot, column, code) in enumerate(known[["slot", "column", "code"]].tolist())
            if slot == self._slot
            and (known["state"][at] == GOING_ON or self._now < known["until"][at])
        }
        whole = entries.pop(_WHOLE_STAGE, None)
        for group, entry in entries.items():
            yield self._follow(group, entry)
        found = len(entries)
        for length in self._exits if len(self._columns) else ():
            while found < _MAX_GROUPS and (group := self._worst(self._exits[length]))[0] != NONE:
                found += 1
                yield self._begin(group, length)
        if whole is not None:
            yield self._follow(_WHOLE_STAGE, whole)
        elif self._fall(_WHOLE_STAGE, self._exits[self._own]).is_sure:
            yield self._begin(_WHOLE_STAGE, self._own)

    def _exits_in(self, stop: float, length: float) -> Structs[Exits]:
        exits, period = Exits.empty(len(self._spells) + 1), (stop - length, stop)
        return exits[: _list_exits(self._spells, self._stages.rows, self._slot, period, exits)]

    def _worst(self, exits: Structs[Exits]) -> Group:
        scratch = new_map(len(exits)), Exits.empty(len(exits))
        return _worst_category(exits, self._points, self._columns, *scratch)

    def _members(self, group: Group, exits: Structs[Exits]) -> Array:
        if group == _WHOLE_STAGE:
            return np.ones(len(exits), bool)
        return np.asarray(self._points[exits["row"], group[0]] == group[1])

    def _fall(self, group: Group, exits: Structs[Exits]) -> Fall:
        return Fall(*_fall_of(exits, self._members(group, exits)))

    def _begin(self, group: Group, length: float) -> Structs[Disruption]:
        pace = self._fall(group, self._exits[length]).pace
        entry = Disruption.new(
            stage=self._stage["code"], slot=self._slot, column=group[0], code=group[1]
        )
        entry["period"], entry["since"] = length, self._now - length * (1 - pace)
        if self._is_usual(group, length, pace):
            entry["state"], entry["until"] = HABITUAL, self._now + min(length, self._own) / 4
        return self._settle(group, entry, pace)

    def _follow(self, group: Group, entry: Structs[Disruption]) -> Structs[Disruption]:
        state, length = entry["state"].item(), max(entry["period"].item(), self._own)
        fall = self._fall(group, self._exits[min(self._exits, key=lambda each: abs(each - length))])
        if group != _WHOLE_STAGE:
            # A stop shows sooner in the short period, and so does the recovery from one.
            recent = self._fall(group, self._exits[self._short])
            if state == OVER and recent.is_sure:
                return self._begin(group, self._short)
            has_stopped = recent.pace < fall.pace and recent.deviance > _LIKELY
            is_back = fall.pace < _HALTING < recent.pace and recent.expected >= _FEW_EXITS
            fall = recent if has_stopped or is_back else fall
        if state == GOING_ON and not (fall.pace < _RECOVERED and fall.deviance > _LIKELY):
            longest = self._short if group == _WHOLE_STAGE else _PERIODS[-1] * self._own
            entry["state"], entry["until"] = OVER, self._now + longest
        return self._settle(group, entry, fall.pace)

    def _settle(self, group: Group, entry: Structs[Disruption], pace: float) -> Structs[Disruption]:
        """Write an entry's effect, and take its group out."""
        depth = max(1 - pace / _HALTING, 0.0) * (entry["state"] == GOING_ON)
        lasted = np.maximum(self._now - entry["since"], 0.0)
        entry["pace"], entry["delay"] = (
            pace,
            depth * (self._stage["usual_stay"] + _LASTS_ON * lasted),
        )
        for length, exits in self._exits.items():
            self._exits[length] = exits[np.flatnonzero(~self._members(group, exits))]
        return entry

    def _is_usual(self, group: Group, length: float, pace: float) -> bool:
        earlier, right, was_low = 0, 0, True
        for back in range(1, _PERIODS_BACK):
            fall = self._fall(group, self._exits_in(self._now - back * length / 2, length))
            if fall.expected >= _FEW_EXITS:
                is_low = fall.pace <= (pace + _RECOVERED) / 2 and fall.deviance > _LIKELY
                earlier += is_low and not was_low
                right += fall.pace >= _RECOVERED
                was_low = is_low or (was_low and fall.pace < _RECOVERED)
            if earlier == 2:
                return True
        return right < 2


def find_disruptions(stages: Stages, spells: Any, points: Array, now: float) -> Structs[Disruption]:
    """All that hold at `now`, for the spells of a window and their points."""
    found = [Disruption.new(0)]
    for slot in np.flatnonzero(stages.rows["period"]).tolist():
        found += _StageSearch(stages, slot, spells, points, now).disruptions()
    joined: Any = np.concatenate(found)
    return Disruption.restore(joined)


def active(disruptions: Structs[Disruption]) -> dict[tuple[float, int, float], float]:
    """The pace of each that is going on, by its stage, column and code."""
    fields = disruptions[["stage", "column", "code", "pace", "state"]].tolist()
    return {(*group,): pace for *group, pace, state in fields if state == GOING_ON}
