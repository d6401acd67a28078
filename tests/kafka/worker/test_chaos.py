from benchmarks import chaos
from tests.brokers.service import SHORT_SESSION_MS


def test_a_short_chaos_run_loses_no_answer_and_no_label(kafka, tmp_path):
    plan = chaos.Plan(
        events=15_000,
        kills=3,
        freezes=1,
        rebalances=1,
        broker_restarts=1,
        session_ms=SHORT_SESSION_MS,
    )
    for mode, findings in chaos.run(kafka, tmp_path, plan, chaos.LABELS).items():
        assert findings["events"] == plan.events and findings["probes"] > plan.events // 3
        assert not any(findings["faults"].values()), (mode, findings)


def test_a_short_chaos_run_loses_no_timer_and_no_alert(kafka, tmp_path):
    plan = chaos.Plan(
        events=4500,
        kills=2,
        freezes=1,
        rebalances=0,
        broker_restarts=0,
        session_ms=SHORT_SESSION_MS,
    )
    for mode, findings in chaos.run(kafka, tmp_path, plan, chaos.ITEMS).items():
        assert findings["events"] == plan.events and findings["stuck"] > 100
        assert not any(findings["faults"].values()), (mode, findings["faults"])
