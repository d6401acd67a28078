"""Keeps the record of an approximate index's audits, and sets how hard it must search."""

from dataclasses import dataclass

# The breadth moves between these bounds.
MIN_BREADTH = 20
MAX_BREADTH = 1024
# Misses beyond half the allowance add up; this many widen the search.
WIDEN_AFTER = 2.5
# This many audited neighbors in a row without a miss narrow it again. A search far wider than the
# least is so dear that it needs fewer.
NARROW_AFTER = 4000
NARROW_WIDEST_AFTER = 400
# A new index is audited densely until it has passed this many audits without being widened.
PROBATION = 24
# The values that audits may scan for each query; an eighth of that once the narrowest
# search has had a run without a miss.
AUDITED_VALUES = 24_000
PROVEN_AFTER = 200
MIN_GAP = 32
_RECALL_MEMORY = 0.99


@dataclass(slots=True)
class RecallController:
    breadth: int = MIN_BREADTH
    probation: int = PROBATION
    excess: float = 0.0
    streak: int = 0
    hits: float = 0.0
    audited: float = 0.0

    @property
    def recall(self) -> float | None:
        """The share of the true neighbors that recent audits found."""
        return self.hits / self.audited if self.audited else None

    def gap(self, values: int) -> int:
        """The queries between audits. Each scans this many values, so that sets their spacing."""
        is_proven = self.streak >= PROVEN_AFTER and self.breadth == MIN_BREADTH
        spacing = 0 if self.probation else 8 if is_proven else 1
        return max(MIN_GAP, values * spacing // AUDITED_VALUES)

    def note(self, hits: int, neighbors: int, target: float) -> None:
        """Take in one audit, in which the search found `hits` of the true `neighbors`."""
        self.hits = self.hits * _RECALL_MEMORY + hits
        self.audited = self.audited * _RECALL_MEMORY + neighbors
        self.excess = max(0.0, self.excess + neighbors * (1 + target) / 2 - hits)
        self.streak = self.streak + hits if hits == neighbors else 0
        self.probation = max(0, self.probation - 1)
        if self.excess >= WIDEN_AFTER:
            factor = 1.5 ** min(self.excess // WIDEN_AFTER, 3)
            self.breadth, self.excess = min(MAX_BREADTH, int(self.breadth * factor)), 0.0
            if self.probation and self.breadth < MAX_BREADTH:
                self.probation = PROBATION
        elif self.breadth > MIN_BREADTH and self.streak >= max(
            NARROW_WIDEST_AFTER, NARROW_AFTER * MIN_BREADTH // self.breadth
        ):
            self.breadth, self.streak = max(MIN_BREADTH, self.breadth * 3 // 4), 0
