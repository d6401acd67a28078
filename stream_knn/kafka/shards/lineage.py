"""How much a copy of a shard knows, in a form that does not depend on how far it has read.

Whatever the topics still hold, any copy can catch up on. Copies differ only in what they have from
elsewhere, and in what Kafka dropped before they read it.
"""

from aiokafka import TopicPartition
from msgspec import Struct, structs

from stream_knn.kafka.cursors import Cursors


class Lineage(Struct, frozen=True):
    inherited: int = 0
    """Events from a warm start, or from topics that have since been recreated."""
    late: int = 0
    """Offsets that were already dropped when the copy first read their partition."""
    skipped: int = 0
    """Offsets that were dropped later on, before the copy came to them."""
    has_forgotten: bool = False
    """Whether the copy has ever been told to forget an item."""

    @property
    def rank(self) -> int:
        """The events that it has seen once it has caught up, less a number common to all copies."""
        return self.inherited - self.late - self.skipped

    def resuming(self, cursors: Cursors, begins: dict[TopicPartition, int]) -> Lineage:
        """The lineage after going on from `cursors`, in partitions that now begin at `begins`."""
        late = sum(begin for each, begin in begins.items() if each not in cursors)
        gaps = (max(0, begins[each] - cursors[each].offset) for each in begins if each in cursors)
        return structs.replace(self, late=self.late + late, skipped=self.skipped + sum(gaps))

    def supersedes(self, other: Lineage) -> bool:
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
