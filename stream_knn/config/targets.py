"""The `[targets]` section."""

from collections.abc import Collection
from typing import Literal

from stream_knn.config.base import ColumnSettings, Name, Positive, Section, Share, Span

# Where `positive` is not set, the first of these that is a class counts as positive.
_YES = ("1", "true", "yes", "Yes", "YES", "y", "Y")
# For each kind: the keys that it needs, and those that it also takes.
_TARGET_KEYS = {
    "class": ((), ("field", "threshold", "costs", "positive", "balance")),
    "number": ((), ("field", "coverage")),
    "deadline": ((), ("grace", "after", "promise", "threshold", "costs", "balance")),
    "duration": (("from", "to"), ("unit", "coverage")),
}


class Costs(Section, kw_only=True):
    false_positive: Positive
    false_negative: Positive


class Target(ColumnSettings, kw_only=True):
    """One thing to predict."""

    kind: Literal["class", "number", "deadline", "duration"]
    grace: Span | None = None
    after: Span | None = None
    promise: Literal["latest", "first"] = "latest"
    threshold: Share | None = None
    costs: Costs | None = None
    positive: Name = "1"
    balance: bool = False
    coverage: Share = 0.9

    def __post_init__(self) -> None:
        self._check_keys(self.kind, *_TARGET_KEYS[self.kind])
        if (self.threshold is not None) + (self.costs is not None) + self.balance > 1:
            raise ValueError("`threshold`, `costs` and `balance` each set the decision; keep one")

    @property
    def is_class(self) -> bool:
        return self.kind in ("class", "deadline")

    def positive_among(self, classes: Collection[str]) -> str | None:
        """The class that counts as positive, if it is one of these."""
        names = _YES if self.positive == _YES[0] else (self.positive,)
        return next((name for name in names if name in classes), None)

    @property
    def cutoff(self) -> float | None:
        """The probability from which the `positive` class is the answer, if one is set."""
        if self.costs is None:
            return self.threshold
        return self.costs.false_positive / (self.costs.false_positive + self.costs.false_negative)
