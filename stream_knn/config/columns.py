"""The `[features]` and `[targets]` sections."""

from collections.abc import Collection
from typing import Annotated, Literal

import msgspec

from stream_knn.config.base import Name, Positive, Section, Share, Span

MAX_VECTOR_SIZE = 16384
_YES = ("1", "true", "yes", "Yes", "YES", "y", "Y")

Unit = Literal["ms", "s", "m", "h", "d", "w"]


class Column(Section, kw_only=True):
    """What features and targets share. `field` is filled in with the name where it is not given."""

    field: Name | None = None
    start: Name | None = msgspec.field(default=None, name="from")
    end: Name | None = msgspec.field(default=None, name="to")
    unit: Unit | None = None
    invalid: Literal["error", "missing"] = "error"

    def _check_keys(self, kind: str, needs: tuple[str, ...], takes: tuple[str, ...]) -> None:
        for info in msgspec.structs.fields(self):
            key, given = info.encode_name, getattr(self, info.name) != info.default
            if key in needs and not given:
                raise ValueError(f'kind = "{kind}" needs `{key}`')
            if given and key not in ("kind", "invalid", *needs, *takes):
                others = ", ".join((*needs, *takes))
                raise ValueError(f'`{key}` does not apply to kind = "{kind}", which takes {others}')


# For each kind: the keys it needs, and those it also takes.
_FEATURE_KEYS = {
    "number": ((), ("field",)),
    "category": ((), ("field",)),
    "vector": (("size",), ("field",)),
    "cyclic": (("period",), ("field",)),
    "location": (("lat", "lon"), ()),
    "duration": (("from", "to"), ("unit",)),
    "hour": ((), ("field", "zone")),
    "weekday": ((), ("field", "zone")),
}
_TARGET_KEYS = {
    "class": ((), ("field", "threshold", "costs", "positive", "balance")),
    "number": ((), ("field", "coverage")),
    "deadline": ((), ("grace", "after", "threshold", "costs", "balance")),
    "duration": (("from", "to"), ("unit", "coverage")),
}


class Feature(Column, kw_only=True):
    """One input. `hour` (0 to 24) and `weekday` (Monday is 0) are cyclic, read from a timestamp."""

    kind: Literal[
        "number", "category", "vector", "cyclic", "location", "duration", "hour", "weekday"
    ]
    weight: Positive = 1.0
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_VECTOR_SIZE)] | None = None
    period: Positive | None = None
    lat: Name | None = None
    lon: Name | None = None
    zone: Name | None = None

    def __post_init__(self) -> None:
        needs, takes = _FEATURE_KEYS[self.kind]
        self._check_keys(self.kind, needs, (*takes, "weight"))
        if self.zone is not None:
            import zoneinfo

            try:
                zoneinfo.ZoneInfo(self.zone)
            except (KeyError, ValueError, OSError):
                raise ValueError(
                    f'zone = "{self.zone}" is unknown; use a name such as "America/Sao_Paulo"'
                ) from None

    @property
    def geometry(self) -> Literal["number", "cyclic", "category", "location", "vector"]:
        """How the engine stores this feature and compares two of its values."""
        if self.kind == "duration":
            return "number"
        return "cyclic" if self.kind == "hour" or self.kind == "weekday" else self.kind

    @property
    def width(self) -> int:
        """The number of columns that this feature takes in `Batch.values`."""
        return 2 if self.kind == "location" else self.size or 1

    @property
    def cycle(self) -> float | None:
        """The length of one turn, for the kinds that wrap around."""
        return {"hour": 24.0, "weekday": 7.0}.get(self.kind, self.period)


class Costs(Section, kw_only=True):
    false_positive: Positive
    false_negative: Positive


class Target(Column, kw_only=True):
    """One thing to predict."""

    kind: Literal["class", "number", "deadline", "duration"]
    grace: Span | None = None
    after: Span | None = None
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
