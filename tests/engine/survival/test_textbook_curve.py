"""The textbook model gives the plain Kaplan-Meier curve of its k neighbors."""

import numpy as np
import pandas as pd
import pytest
from sksurv.nonparametric import kaplan_meier_estimator

from stream_knn.engine import Engine
from tests.engine.lives import DAY, DAYS, answers_of, life_config, log_of, orders, to_batch

STAGES = ["created", "packed", "shipped", "delivered"]


def observed(table, stage, elapsed, known_until):
    """The items that stayed so long in a stage, and how long each then went on."""
    closed = table.delivered.fillna(table.canceled).fillna(known_until)
    closed = np.fmax(closed, table[STAGES].max(axis=1))
    stayed = table[STAGES[STAGES.index(stage) + 1]].fillna(closed) - table[stage]
    rest = closed - table[stage] - elapsed
    return table.assign(rest=rest, ended=table.delivered.notna(), closed=closed)[stayed >= elapsed]


@pytest.mark.parametrize("max_age", [None, 3])
@pytest.mark.parametrize(
    ("stage", "elapsed"), [("created", 0), ("packed", 0.4), ("shipped", 0), ("shipped", 2.1)]
)
def test_the_risk_and_the_eta_are_those_of_scikit_survival(stage, elapsed, max_age):
    k, rng, table = 25, np.random.default_rng(1), orders(900, spread=0.3).assign(carrier="air")
    canceled = table.shipped + rng.uniform(0, 1, len(table)) * (table.delivered - table.shipped)
    table["canceled"] = canceled.where(rng.random(len(table)) < 0.2)
    table["delivered"] = table.delivered.where(table.canceled.isna())
    now = table.delivered[table.delivered < 9 * DAY].max()
    times = [*STAGES, "canceled"]
    table[times] = table[times].where(table[times] <= now)
    table = table.dropna(subset="created")
    entered = now - elapsed * DAY
    probes = pd.DataFrame({"id": range(12), "km": rng.uniform(0, 1000, 12), "carrier": "air"})
    probes = probes.assign(
        created=entered, due=now + rng.uniform(0.2, 1.2, 12) * (3 - elapsed) * DAY
    )
    probes[stage], probes["check"] = entered, now + 1e-3

    config = life_config(
        targets={"late": "deadline", "days": DAYS | {"coverage": 0.5}},
        model={"adaptive": False, "k": k},
        window={"max_age": f"{max_age}d"} if max_age else {},
    )
    predictions = Engine(config).process(to_batch(config, log_of(pd.concat([table, probes]))))
    asked = predictions.take(slice(-len(probes), None))
    others = observed(pd.concat([table, probes]), stage, elapsed * DAY + 1e-3, now)
    others = others[others.closed >= now - (max_age or 99) * DAY].set_index("id")
    compared = 0
    for got, answer, probe in zip(
        asked.to_list(), answers_of(asked).itertuples(), probes.itertuples(), strict=True
    ):
        nearest = others.loc[(others.km - probe.km).abs().nsmallest(k).index]
        assert got.neighbors.ids == nearest.index.tolist()
        unseen = nearest.rest - (nearest.closed - (now - (max_age or 99) * DAY))
        rests, levels = kaplan_meier_estimator(
            nearest.ended, nearest.rest + 1e-9, time_enter=unseen.clip(lower=0) if max_age else None
        )
        assert answer.risk == pytest.approx(np.append(1, levels)[np.sum(rests <= probe.due - now)])
        for eta, level in ((answer.p10, 0.9), (answer.p50, 0.5), (answer.p90, 0.1)):
            if levels[-1] <= level:
                assert eta == pytest.approx(
                    now + rests[np.argmax(levels <= level + 1e-9)], abs=1.01
                )
                compared += 1
        assert got.targets["days"].value == pytest.approx((answer.p50 - entered) / DAY)
    assert compared >= 2 * len(probes)


def test_new_items_that_are_all_alike_are_not_each_others_only_neighbors():
    table = orders(1500).assign(km=1.0, carrier="air")
    config = life_config(model={"adaptive": False, "k": 10}, watch={})
    answers = answers_of(Engine(config).process(to_batch(config, log_of(table))))
    first = answers[(answers.trigger == "query") & (answers.time > 7 * DAY)]
    assert first.risk.mean() < 0.1 and ((first.p50 - first.time) / DAY).between(2, 4).all()
