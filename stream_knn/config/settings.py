"""The whole config, and the checks that span its sections."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from xxhash import xxh32_hexdigest

from stream_knn.config.base import SECONDS, Name, Section, Share, Span
from stream_knn.config.features import Feature
from stream_knn.config.kafka import Kafka
from stream_knn.config.targets import Target

MAX_NEIGHBORS = 1000
MAX_LISTED = 32
MAX_HELD = 100_000_000
_EVEN_ODDS = 0.5

Count = Annotated[int, Meta(ge=1, le=MAX_HELD)]
Scalar = str | int | float | bool
Filter = dict[str, Scalar | list[Scalar]]


class Fields(Section, kw_only=True):
    """Where a record keeps its id and times.

    None stands for the field of the same name, which a record may lack. A field that is named here
    must be in the records that need it.
    """

    id: Name | None = None
    time: Name | None = None
    label_time: Name | None = None
    due_time: Name | None = None
    key: Name | None = None
    status: Name | None = None
    time_formats: list[Name] = field(default_factory=list)


class When(Section, kw_only=True):
    query: Filter | None = None
    sample: Filter | None = None
    outcome: Filter | None = None
    forget: Filter | None = None
    update: Filter | None = None
    ask: Filter | None = None
    cancel: Filter | None = None


class Watch(Section, kw_only=True):
    """An empty table turns timers and alerts on."""

    target: Name | None = None
    every: Span | None = None
    alert_at: Share | None = None

    def __post_init__(self) -> None:
        if self.every is not None and not self.every:
            raise ValueError("`every` must be longer than zero")


class JoinSettings(Section, kw_only=True):
    max_age: Span | None = None
    size: Count = 1_000_000

    @property
    def patience(self) -> float:
        """The least time for which an entry is kept. Unless it is set, slow outcomes stretch it."""
        return float(60 * SECONDS["d"] if self.max_age is None else self.max_age)


class WindowSettings(Section, kw_only=True):
    size: Count = 50_000
    max_age: Span | None = None


class ModelSettings(Section, kw_only=True):
    adaptive: bool = True
    index: Literal["auto", "hnsw", "exact"] = "auto"
    metric: Literal["euclidean", "manhattan", "chebyshev", "minkowski", "cosine"] = "euclidean"
    p: Annotated[float, Meta(ge=1, le=16)] | None = None
    scale: Literal["standard", "none"] = "standard"
    k: Annotated[int, Meta(ge=1, le=MAX_NEIGHBORS)] | None = None
    weights: Literal["uniform", "distance"] | None = None
    neighbors: Annotated[int, Meta(ge=0, le=MAX_LISTED)] | None = None
    projection: bool = False
    false_alarm_rate: Annotated[float, Meta(ge=0.001, le=0.5)] = 0.01
    recall: Share = 0.99
    max_keys: Count = 10_000

    def __post_init__(self) -> None:
        if self.adaptive and (self.k is not None or self.weights is not None):
            raise ValueError(
                "the adaptive model learns `k` and `weights`; remove them, or set adaptive = false"
            )
        if not self.adaptive and (self.neighbors is not None or self.projection):
            raise ValueError("`neighbors` and `projection` need adaptive = true")
        if (self.metric == "minkowski") != (self.p is not None):
            raise ValueError('metric = "minkowski" and `p` go together; set both or neither')
        if self.projection and self.metric != "euclidean":
            raise ValueError('`projection` needs metric = "euclidean"')

    @property
    def listed(self) -> int:
        """The number of neighbors in a prediction."""
        if self.adaptive:
            return 10 if self.neighbors is None else self.neighbors
        return self.k or 5


class Config(Section, kw_only=True):
    name: str = "model"
    features: Annotated[dict[str, Feature], Meta(min_length=1)]
    targets: Annotated[dict[str, Target], Meta(min_length=1, max_length=32)]
    fields: Fields = field(default_factory=Fields)
    when: When = field(default_factory=When)
    milestones: dict[Name, Name] = field(default_factory=dict)
    watch: Watch | None = None
    join: JoinSettings = field(default_factory=JoinSettings)
    window: WindowSettings = field(default_factory=WindowSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    kafka: Kafka = field(default_factory=Kafka)

    def __post_init__(self) -> None:
        self.kafka.name_topics(self.name)
        for name, target in self.targets.items():
            if target.kind in ("class", "number"):
                target.field = target.field or name
        answers = {target.field: name for name, target in self.targets.items() if target.field}
        for name, feature in self.features.items():
            if default := feature.traits.default_field:
                defaults = {"name": name, "time": self.fields.time or "time"}
                feature.field = feature.field or defaults[default]
            if feature.field in answers:
                raise ValueError(
                    f"features.{name} reads the same field as targets.{answers[feature.field]}, "
                    "which gives the answer away; remove the feature"
                )
        kinds = [feature.traits for feature in self.features.values()]
        fits = all(each.cosine and (each.geometry == "number" or len(kinds) == 1) for each in kinds)
        if self.model.metric == "cosine" and not fits:
            raise ValueError('model.metric = "cosine" takes one vector feature, or only numbers')
        if self.watch is not None and self.watched not in self.deadlines:
            given = f"watch.target = {self.watch.target!r}" if self.watch.target else "[watch]"
            raise ValueError(f'{given} needs a target of kind = "deadline"')
        self._check_milestones()

    def _check_milestones(self) -> None:
        stages: dict[str, str] = {}
        for stage, source in self.milestones.items():
            if (other := stages.setdefault(source, stage)) != stage:
                raise ValueError(f"milestones.{other} and .{stage} both read {source!r}; keep one")
        stages.pop(self.fields.time or "time", None)  # That one is known from the start.
        for name, feature in self.features.items():
            for read in stages.keys() & {feature.field, feature.start, feature.end}:
                raise ValueError(
                    f"features.{name} reads the same field as milestones.{stages[read]}, which is "
                    "not known when the item opens; remove the feature"
                )

    @property
    def deadlines(self) -> list[str]:
        return [name for name, target in self.targets.items() if target.kind == "deadline"]

    @property
    def watched(self) -> str | None:
        """The target that timers and alerts follow; None without `[watch]`."""
        if self.watch is None:
            return None
        return self.watch.target or next(iter(self.deadlines), None)

    @property
    def alert_at(self) -> float:
        """The risk from which an item is at risk."""
        if self.watch is None or self.watched is None:
            return _EVEN_ODDS
        return self.watch.alert_at or self.targets[self.watched].cutoff or _EVEN_ODDS

    @property
    def timed_targets(self) -> list[str]:
        """The targets that are read off the distribution of the time at which an item ends."""
        end = self.fields.label_time or "label_time"
        return [
            name
            for name, target in self.targets.items()
            if target.kind == "deadline" or (self.joins and target.end == end)
        ]

    @property
    def has_only_curves(self) -> bool:
        """Whether an open item can be answered with no search of the window of samples.

        A duration that starts later than its item does is left to the window until it has started.
        """
        starts = {target.start for target in self.targets.values()}
        is_all_timed = len(self.timed_targets) == len(self.targets)
        return is_all_timed and starts <= {None, self.fields.time or "time"}

    @property
    def has_stages(self) -> bool:
        return self.fields.status is not None or bool(self.milestones)

    @property
    def joins(self) -> bool:
        """Whether queries are held until their outcomes come."""
        return (
            self.kafka.topics.outcomes is not None
            or self.when.outcome is not None
            or self.when.update is not None
            or self.when.cancel is not None
            or bool(self.milestones or self.deadlines)
        )

    @property
    def width(self) -> int:
        """The number of columns of `Batch.values`."""
        return sum(feature.width for feature in self.features.values())

    @property
    def digest(self) -> str:
        """Eight hex digits that change with the settings, but not with the name or the cluster."""
        settings = self.to_dict() | {"name": None, "kafka": None}
        return xxh32_hexdigest(msgspec.json.encode(settings))

    def to_dict(self) -> dict[str, Any]:
        """The config as plain data that `load_config` reads back."""
        plain: dict[str, Any] = msgspec.to_builtins(self, enc_hook=Span.spell)
        return plain
