from stream_knn.backtest import timeline
from stream_knn.backtest.drift_log import MAX_DRIFT_LISTED
from stream_knn.backtest.replay import replay
from stream_knn.engine import Engine
from stream_knn.engine.stats import DriftEvent
from tests.backtest.logs import stopped_carrier
from tests.records.helpers import configure, write_jsonl
from tests.records.lives import LOG, at


def test_a_disruption_is_listed_at_its_time_however_many_drift_events_come_first(
    tmp_path, monkeypatch
):
    take, noise = Engine.take_drift_events, [DriftEvent(None, 0, None, 1, [])] * MAX_DRIFT_LISTED
    monkeypatch.setattr(Engine, "take_drift_events", lambda *given: noise + take(*given))
    monkeypatch.setattr(timeline, "BATCH_EVENTS", 50)
    rows = stopped_carrier("road")
    summary = replay(configure(LOG), write_jsonl(tmp_path / "a.jsonl", rows)).summary
    disruptions = [each for each in summary.drift if each.stage is not None]
    assert len(summary.drift) - MAX_DRIFT_LISTED == len(disruptions) == summary.disruptions
    found = next(each for each in disruptions if each.category)
    assert (found.stage, found.features, found.category) == ("created", ["carrier"], "road")
    assert found.time > at(500)
    assert found.pace < 0.5
    assert found.query == sum(r["status"] == "created" and r["time"] < found.time for r in rows)
