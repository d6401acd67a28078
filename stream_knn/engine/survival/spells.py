"""The window of *spells*. A spell is one item's stay in one stage, and what became of it after.

A spell enters when its stage begins, long before its item ends, so nothing is stored as late before
it is known to be. Its point has the item's features, then its promise and its stage.
"""

import copy
import math
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, slide
from stream_knn.config import Config, Feature
from stream_knn.engine.item_events import ItemEvent
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper
from stream_knn.structs import Flag32, Struct, Structs, assign
from stream_knn.window import Window, WindowBounds

RISK_INPUTS: Final = 5  # see `risk_stacker`

# The features that a spell's point adds. No user would give a feature such a name.
PROMISE: Final = "\0promise"
STAGE: Final = "\0stage"
# In place of a source column. They count from the end, in `spell_points`.
_FROM_PROMISE: Final = -1
_FROM_STAGE: Final = -2


class Spell(Struct):
    """A time is infinite until it has come. The first 64 bytes are all that a curve reads."""

    entered: float
    left: float = np.inf
    closed: float = np.inf
    """When its item ended or, if it has not, when the item was censored."""
    due: float = np.nan
    """Its first deadline, as it stood on entering."""
    has_ended: Flag32
    is_gone: Flag32
    """Whether it was forgotten, or has expired."""
    stage: float
    stay_scale: float = 1.0
    rest_scale: float = 1.0
    """How long its features say that the stay, and the rest of the way, take; see `trend`."""

    previous: int = NONE
    """The same item's spell before this one."""
    slot: int
    """Its stage's row in `Stages`."""
    seen_leaving: float = np.inf
    """When it was reported to have left. Minus infinity if it came whole, as a sample."""
    stands_for: float = 1.0
    """The spells that it represents, where only a share of them is kept."""
    is_unscored: bool
    """Whether the risk that was given on entering has yet to be compared with what happened."""
    log_odds: float
    inputs: Array = np.zeros(RISK_INPUTS)
    """What that risk was made from."""
    unused: Array = np.zeros(5)
    """Fills the third cache line, so that every spell begins on one."""


class SurvivalStatus(WindowBounds):
    version: int
    size: int
    max_age: float
    ends: int
    """The spells' items that have ever ended."""
    kept_share: float = 1.0
    """Of new spells. It falls where so many items are open that they would fill the window."""
    mature: int
    """Nearly all the spells before this one have closed."""
    changes: int
    """Spells that have entered, ended or been forgotten. Periodic work goes by this count."""
    next_review: int = 1
    early_review: int
    early_review_at: float = np.inf
    """From this count on, a review also comes once the labels' clock has passed this reading."""
    next_index_refresh: int
    next_refit: int = 1
    next_expiry: float = -np.inf
    """The reading of the labels' clock after which to erase the spells that are too old."""
    has_rare_values: bool = True
    """Whether what was fitted rests on so few spells that it shows their values."""
    unswept: int
    now: float = -np.inf
    """The time up to which the spells' fates are known."""
    first_status: float = np.nan
    """The latest status that went with FIRST_STAGE."""


class SpellColumns(NamedTuple):
    """What kernels see beside `WindowColumns`, whose labels are here each item's `Batch.starts`."""

    status: Structs[SurvivalStatus]
    spells: Structs[Spell]
    sources: Array
    """int64 [scalars]: the column of an item's point that each column of a spell's comes from."""


def spell_encoding(config: Config) -> FeatureEncoding:
    """The textbook model measures by the features alone."""
    extended = copy.copy(config)
    extended.features = dict(config.features)
    if config.model.adaptive and config.deadlines:
        extended.features[PROMISE] = Feature(kind="number")
    if config.has_stages:
        extended.features[STAGE] = Feature(kind="category")
    return FeatureEncoding(extended)


def point_sources(items: FeatureEncoding, spells: FeatureEncoding) -> Array:
    """See `SpellColumns.sources`."""
    shifts = np.zeros(len(spells.names), np.int64)
    shifts[: len(items.names)] = items.starts - spells.starts[: len(items.names)]
    sources: Array = np.arange(len(spells.scalar_features)) + shifts[spells.scalar_features]
    for name, source in ((PROMISE, _FROM_PROMISE), (STAGE, _FROM_STAGE)):
        if name in spells.names:
            sources[spells.starts[spells.names.index(name)]] = source
    return sources


@helper
def write_point(sources: Array, item: ItemEvent, scalars: Array, point: Array) -> None:
    for column, source in enumerate(sources):
        if source == _FROM_PROMISE:
            point[column] = math.log(np.float64(item.promise)) if item.promise > 0 else np.nan
        else:
            point[column] = item.stage if source == _FROM_STAGE else scalars[source]


def spell_points(sources: Array, scalars: Array, promises: Array, stages: Array) -> Array:
    """What `write_point` does, for many at once."""
    logs = np.log(np.where(promises > 0, promises, np.nan).astype(np.float32).astype(float))
    return np.column_stack([scalars, stages, logs]).take(sources, axis=1)


@helper
def take_stage(sources: Array, point: Array, stage: float) -> None:
    for column, source in enumerate(sources):
        point[column] = stage if source == _FROM_STAGE else point[column]


class SpellWindow(Window):
    def __init__(self, encoding: FeatureEncoding, targets: int, bounds: Array) -> None:
        super().__init__(encoding, targets, bounds)
        self.spells: Any = Spell.empty(0)

    def reserve(self, extra: int) -> None:
        span, rows = self.span, len(self.ids)
        super().reserve(extra)
        if span.stop + extra > rows:
            self.spells = slide(self.spells, span.start, span.stop, span.stop - span.start + extra)

    def erase(self, id_hashes: Array) -> None:
        super().erase(id_hashes)
        erased = self.span.start + np.flatnonzero(self.samples.headers["id_hash"][self.span] == 0)
        self.spells[erased] = Spell.new(is_gone=True, entered=np.nan)

    def state(self) -> dict[str, Any]:
        return super().state() | {"spells": self.spells[self.span].copy()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.spells[self.span] = Spell.blank
        assign(self.spells[self.span], state["spells"])
