"""How much a copy of a shard knows, in a form that does not depend on how far it has read.

Whatever the topics still hold, any copy can catch up on. Copies differ only in what they have from
elsewhere, and in what Kafka dropped before they read it.
"""

from typing import Final

from msgspec import Struct, structs

from stream_knn.kafka.feed import Cursor

# A snapshot that has no lineage may hold any history, so it counts for more than any topic holds.
_UNRECORDED_EVENTS: Final = 1 << 56


class Lineage(Struct, frozen=True):
    inherited: int = 0
    """Events from a warm start, or from topics that have since been recreated."""
    late: int = 0
    """Offsets that were already dropped when the copy first read their partition."""
    skipped: int = 0
    """Offsets that were dropped later on, before the copy came to them."""
    has_forgotten: bool = False
    """Whether the copy has ever been told to forget an item."""

    @classmethod
    def unrecorded(cls, *, is_surely_warm: bool) -> "Lineage":
        """For a snapshot of a release that kept no lineage."""
        return cls(inherited=_UNRECORDED_EVENTS * (1 + is_surely_warm), has_forgotten=True)

    @property
    def rank(self) -> int:
        """The events that it has seen once it has caught up, less a number common to all copies."""
        return self.inherited - self.late - self.skipped

    def resuming(self, cursor: Cursor | None, begin: int) -> "Lineage":
        """The lineage after going on from `cursor`, in a partition that begins at `begin`."""
        if cursor is None:
            return structs.replace(self, late=self.late + begin)
        return structs.replace(self, skipped=self.skipped + max(0, begin - cursor.offset))

    def inheriting(self, events: int) -> "Lineage":
        return structs.replace(self, inherited=self.inherited + events)

    def forgetting(self) -> "Lineage":
        return structs.replace(self, has_forgotten=True)

    def supersedes(self, other: "Lineage") -> bool:
        """Whether `other` must go: it is behind on every count, and may have missed a tombstone.

        A tombstone that Kafka has dropped can never be caught up on, so its item would stay.
        """
        knows_as_much = (
            self.inherited >= other.inherited
            and self.late <= other.late
            and self.skipped <= other.skipped
        )
        has_items_from_before_a_gap = other.skipped > self.skipped or (
            other.inherited > 0 and other.late > self.late
        )
        return self.has_forgotten and knows_as_much and has_items_from_before_a_gap
