"""The `[features]` section, and the table of feature kinds.

A new kind needs an entry in `FEATURE_KINDS`, and a case in `records/feature_kinds.py`.
"""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec

from stream_knn.config.base import ColumnSettings, Name, Positive

MAX_VECTOR_SIZE = 16384

GeometryName = Literal["number", "cyclic", "category", "location", "vector"]


class FeatureKind(NamedTuple):
    geometry: GeometryName
    """How the engine stores a value, and compares two."""
    needs: tuple[str, ...] = ()
    takes: tuple[str, ...] = ("field",)
    """The optional keys, besides `weight` and `invalid`."""
    default_field: Literal["name", "time"] | None = "name"
    """What is read without `field`: the field of the feature's own name, or the record's time."""
    width: int = 1
    period: float | None = None
    cosine: bool = False
    """Whether the cosine metric accepts it."""


FEATURE_KINDS = {
    "number": FeatureKind("number", cosine=True),
    "category": FeatureKind("category"),
    "vector": FeatureKind("vector", needs=("size",), cosine=True),
    "cyclic": FeatureKind("cyclic", needs=("period",)),
    "location": FeatureKind("location", ("lat", "lon"), takes=(), default_field=None, width=2),
    "duration": FeatureKind("number", ("from", "to"), takes=("unit",), default_field=None),
    "hour": FeatureKind("cyclic", takes=("field", "zone"), default_field="time", period=24.0),
    "weekday": FeatureKind("cyclic", takes=("field", "zone"), default_field="time", period=7.0),
}

if TYPE_CHECKING:  # A type checker cannot follow a Literal that is computed.
    KindName = str
else:
    KindName = Literal[*FEATURE_KINDS]


class Feature(ColumnSettings, kw_only=True):
    """One input of the model."""

    kind: KindName
    weight: Positive = 1.0
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_VECTOR_SIZE)] | None = None
    period: Positive | None = None
    lat: Name | None = None
    lon: Name | None = None
    zone: Name | None = None

    def __post_init__(self) -> None:
        self._check_keys(self.kind, self.traits.needs, (*self.traits.takes, "weight"))
        if self.zone is not None:
            import zoneinfo

            try:
                zoneinfo.ZoneInfo(self.zone)
            except KeyError, ValueError, OSError:
                raise ValueError(
                    f'zone = "{self.zone}" is unknown; use a name such as "America/Sao_Paulo"'
                ) from None

    @property
    def traits(self) -> FeatureKind:
        return FEATURE_KINDS[self.kind]

    @property
    def geometry(self) -> GeometryName:
        return self.traits.geometry

    @property
    def width(self) -> int:
        """The number of columns that this feature takes in `Batch.values`."""
        return self.size or self.traits.width

    @property
    def cycle(self) -> float | None:
        """The length of one turn, for the kinds that wrap around."""
        return self.period or self.traits.period
