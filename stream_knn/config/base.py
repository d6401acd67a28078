"""What every section of the config shares."""

import functools
import re
from typing import Annotated, Literal

import msgspec

SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0, "w": 604800.0}

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]
Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Name = Annotated[str, msgspec.Meta(min_length=1)]


_fields_of = functools.cache(msgspec.structs.fields)  # it evaluates every annotation


class Section(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A table of the config. A `ValueError` from `__post_init__` is reported with its place."""


class ColumnSettings(Section, kw_only=True):
    """What features and targets share. `Config` fills in a `field` that is not given."""

    field: Name | None = None
    start: Name | None = msgspec.field(default=None, name="from")
    end: Name | None = msgspec.field(default=None, name="to")
    unit: Literal["ms", "s", "m", "h", "d", "w"] | None = None
    invalid: Literal["error", "missing"] = "error"

    def _check_keys(self, kind: str, needs: tuple[str, ...], takes: tuple[str, ...]) -> None:
        for info in _fields_of(type(self)):
            key, given = info.encode_name, getattr(self, info.name) != info.default
            if key in needs and not given:
                raise ValueError(f'kind = "{kind}" needs `{key}`')
            if given and key not in ("kind", "invalid", *needs, *takes):
                others = ", ".join((*needs, *takes))
                raise ValueError(f'`{key}` does not apply to kind = "{kind}", which takes {others}')


class Span(float):
    """A length of time in seconds, written in the config as "45m" or "60d"."""

    @classmethod
    def parse(cls, text: object) -> Span:
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(text))
        if match is None or match[2] not in SECONDS:
            units = ", ".join(SECONDS)
            raise ValueError(f'write a length of time as "45m" or "60d", in one of {units}')
        return cls(float(match[1]) * SECONDS[match[2]])

    def spell(self) -> str:
        return f"{self:f}s"
