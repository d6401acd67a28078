"""Records in an item's spells what has become of it, and keeps the stages' paces up to date."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.item_events import ENDS, IS_CENSORED, MOVES, ItemEvent
from stream_knn.engine.survival.admission import Plan
from stream_knn.engine.survival.spells import Spell, SpellColumns
from stream_knn.engine.survival.stages.pace import exits_of
from stream_knn.engine.survival.stages.risk_stacker import learn_risk
from stream_knn.engine.survival.stages.table import Stages, slot_of
from stream_knn.engine.survival.stages.trend import scales_of
from stream_knn.jit.basics import NONE, copy_row
from stream_knn.jit.compile import helper, spliced
from stream_knn.window import WindowColumns

# A sweep reads the whole window, so it waits for one change in this many spells, and at least 8.
_SPELLS_A_CHANGE: Final = 256
_MIN_UNSWEPT: Final = 8


@helper
def _record(spell: Spell, item: ItemEvent, known_at: float) -> None:
    """`known_at` stands in for the time of an outcome that has none, which only censors."""
    is_in_stage = spell.left == np.inf
    if item.action == MOVES and is_in_stage:
        spell.left = np.fmax(item.entered, spell.entered)
    elif item.action == ENDS and item.time == item.time:
        ends_stage = is_in_stage or spell.left == spell.closed
        spell.closed, spell.has_ended = max(item.time, spell.entered), True
        spell.left = spell.closed if ends_stage else min(spell.left, spell.closed)
    elif item.action in (ENDS, IS_CENSORED) and spell.closed == np.inf:
        time = item.time if item.time == item.time else known_at
        spell.closed = max(time, spell.entered if is_in_stage else spell.left)
    if spell.seen_leaving == np.inf > spell.left:
        spell.seen_leaving = max(spell.left, item.known_until)


@spliced
def _sweep(samples: WindowColumns, columns: SpellColumns, stages: Stages, plan: Plan) -> None:
    """Sum each stage's exits, and score the risks that have fallen due."""
    now = columns.status[0].now
    for stage in stages.rows:
        stage.seen = stage.expected = 0.0
    for seq in range(plan.lo, plan.hi):
        spell = columns.spells[seq - samples.base]
        stage = stages.rows[spell.slot]
        if spell.seen_leaving > now - stage.period and stage.period:
            seen, expected = exits_of(spell, stage, now - stage.period, now)
            stage.seen += seen
            stage.expected += expected
        if spell.is_unscored and spell.due < now and not spell.is_gone:
            learn_risk(stage.risk_fit, spell, plan.hi - seq)


@spliced
def record_fate(
    samples: WindowColumns,
    columns: SpellColumns,
    stages: Stages,
    plan: Plan,
    item: ItemEvent,
    starts: Array,
    known_at: float,
    is_adaptive: bool,
) -> None:
    """Apply any event but one that only looks."""
    status, seq = columns.status[0], plan.latest
    while seq >= plan.lo:
        spell = columns.spells[seq - samples.base]
        spell.is_gone |= plan.is_dropped
        if not spell.is_gone:
            _record(spell, item, known_at)
            if item.item_row != NONE or item.has_new_features:
                copy_row(starts, samples.labels[seq - samples.base])
        seq = spell.previous
    if plan.own != NONE:
        row = plan.own - samples.base
        spell = columns.spells[row]
        copy_row(starts, samples.labels[row])
        spell.slot = slot_of(stages.rows, spell.stage)
        spell.stay_scale, spell.rest_scale = scales_of(stages, spell.slot, samples.scalars[row])
        if item.action == ENDS:
            spell.seen_leaving = -np.inf
            _record(spell, item, known_at)
    if plan.own != NONE or (item.action == ENDS and plan.latest != NONE):
        # Two events must agree on the time, so that no single one can carry it far ahead.
        status.now = min(item.known_until, item.time) if item.time == item.time else status.now
        status.unswept += is_adaptive
        if status.unswept >= max(_MIN_UNSWEPT, (plan.hi - plan.lo) // _SPELLS_A_CHANGE):
            status.unswept = 0
            _sweep(samples, columns, stages, plan)
