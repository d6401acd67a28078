"""One model's classes: those of the samples in its window, and no others.

Each class of a target has a slot, which is its column in all that is learned and the label that its
samples store. A class takes a slot with its first sample, and gives it up with its last.
"""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import category_code
from stream_knn.config import Target
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import spliced
from stream_knn.prediction import ClassNames
from stream_knn.structs import Struct
from stream_knn.window import ALIVE

MAX_CLASSES: Final = 1000
# Adding slots copies all that was learned, so beyond this many they are added by half at a time.
_FEW_SLOTS: Final = 16


class ClassSlot(Struct):
    is_named: bool
    """Whether its target's labels are text. If not, its classes are fixed and go uncounted."""
    code: int = NONE
    """The `category_code` of its class; NONE for a free slot."""
    first_seen: int
    """The version of the window at which the class was first learned; ALIVE for a free slot."""
    members: int
    """Its live samples."""


def first_slots(target: Target) -> int:
    """The slots that a target begins with. Both classes of a deadline are known from the start."""
    return {"deadline": 2, "class": 1}.get(target.kind, 0)


class Classes:
    def __init__(self, targets: list[Target]) -> None:
        self._is_text = [target.kind == "class" for target in targets]
        self.names: list[ClassNames | None] = [
            ClassNames(("0", "1") if target.kind == "deadline" else (None,) * first_slots(target))
            if target.is_class
            else None
            for target in targets
        ]
        """The name in each slot of each target. The list is replaced, never changed."""
        self._allocate()

    def _allocate(self) -> None:
        """Make a table that fits `names`, in which no class has been seen."""
        slots = max(1 if each is None else len(each.slots) for each in self.names)
        self.table: Any = ClassSlot.new(len(self.names) * slots).reshape(-1, slots)
        """`ClassSlot` [targets, slots]"""
        for target in np.flatnonzero(self._is_text).tolist():
            row = self.table[target]
            row["is_named"], row["first_seen"] = True, ALIVE
            for slot, name in enumerate(self.slots(target)):
                row["code"][slot] = NONE if name is None else category_code(name)

    def slots(self, target: int) -> tuple[str | None, ...]:
        names = self.names[target]
        return () if names is None else names.slots

    def lacking(self, codes: Array) -> list[int]:
        """The targets for which an event with these labels brings a new class."""
        return [
            target
            for target, code in enumerate(codes.tolist())
            if self._is_text[target]
            and code == code
            and int(code) not in self.table["code"][target]
        ]

    def is_full(self, target: int) -> bool:
        return len(slots := self.slots(target)) >= MAX_CLASSES and None not in slots

    def add(self, target: int, name: str) -> None:
        slot = self.slots(target).index(None)
        self._name(target, slot, name)
        self.table["code"][target, slot] = category_code(name)

    def take_vacated(self) -> list[tuple[int, int]]:
        """Free the slots whose classes have no sample left, and list their targets and slots."""
        vacated = np.argwhere((self.table["members"] == 0) & (self.table["code"] != NONE)).tolist()
        for target, slot in vacated:
            self._name(target, slot, None)
            self.table[target, slot] = ClassSlot.new(is_named=True, first_seen=ALIVE)[0]
        return [(target, slot) for target, slot in vacated]

    def _name(self, target: int, slot: int, name: str | None) -> None:
        slots = self.slots(target)
        self._replace(target, (*slots[:slot], name, *slots[slot + 1 :]))

    def _replace(self, target: int, slots: tuple[str | None, ...]) -> None:
        self.names = [*self.names[:target], ClassNames(slots), *self.names[target + 1 :]]

    def resize(self, target: int, spare: int) -> Array | None:
        """Add slots until `spare` are free, or drop the free ones if they are most.

        Returns the former slot of each slot, with NONE for a new one; None if nothing moved.
        """
        slots = self.slots(target)
        used = [slot for slot, name in enumerate(slots) if name is not None]
        needed = max(len(used) + spare, 1)
        if needed <= len(slots) <= 3 * needed:
            return None
        wanted = needed if needed <= _FEW_SLOTS else min(needed + needed // 2, MAX_CLASSES)
        old, former = self.table, np.array(used + [NONE] * (wanted - len(used)))
        self._replace(target, (*(slots[slot] for slot in used), *[None] * (wanted - len(used))))
        self._allocate()
        for each in range(len(self.names)):
            kept = used if each == target else range(len(self.slots(each)))
            self.table[each, : len(kept)] = old[each, kept]
        return former

    def state(self) -> dict[str, Any]:
        names = [list(self.slots(at)) if text else None for at, text in enumerate(self._is_text)]
        return {"names": names, "first_seen": self.table["first_seen"].copy()}

    def restore(self, state: dict[str, Any]) -> None:
        """The members are left to be counted."""
        for target, slots in enumerate(state["names"]):
            if slots is not None:
                self._replace(target, tuple(slots))
        self._allocate()
        self.table["first_seen"] = state["first_seen"]


def select_slots(array: Array, former: Array) -> Array:
    """An array with a last axis of slots, after `Classes.resize`. New slots hold zeros."""
    kept = former[former != NONE]
    moved = np.zeros((*array.shape[:-1], len(former)), array.dtype)
    moved[..., : len(kept)] = array[..., kept]
    return moved


@spliced
def find_slots(table: Array, given: Array, labels: Array) -> bool:
    """Copy an event's labels, with a slot in place of each class. False if a class has none."""
    for target in range(len(labels)):
        labels[target] = label = given[target]
        if label == label and table[target, 0].is_named:
            slot = 0
            while slot < table.shape[1] and table[target, slot].code != label:
                slot += 1
            if slot == table.shape[1]:
                return False
            labels[target] = slot
    return True


@spliced
def count_members(table: Array, labels: Array, change: int, version: int) -> bool:
    """Count a sample in (`change` 1) or out (-1). True if that left a class with none."""
    is_vacated = False
    for target in range(len(labels)):
        if labels[target] == labels[target] and table[target, 0].is_named:
            slot: ClassSlot = table[target, int(labels[target])]
            slot.members += change
            slot.first_seen = min(slot.first_seen, version)
            is_vacated |= slot.members == 0
    return is_vacated
