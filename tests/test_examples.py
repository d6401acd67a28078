import re
import runpy
import tomllib
from pathlib import Path

from stream_knn.backtest.replay import replay
from stream_knn.config import load_config
from stream_knn.infer_config.propose import propose

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(path):
    return runpy.run_path(str(EXAMPLES / path))


def test_the_flights_beat_the_running_rate_and_init_spots_their_leak(tmp_path):
    path = tmp_path / "flights.csv"
    example("flights/stream.py")["write_flights"](path, rows=15_000)
    summary = replay(load_config(EXAMPLES / "flights/flights.toml"), path).summary
    late = summary.targets["late"]
    assert (summary.queries, summary.rejected, summary.notices) == (15_000, 0, [])
    assert late.model.auc > late.baselines["running_rate"].auc + 0.05
    assert "delay_minutes" not in tomllib.loads(propose(path, ["late"]))["features"]


def test_the_orders_are_scored_from_status_events_alone(tmp_path):
    path = tmp_path / "events.jsonl"
    example("orders/events.py")["write_events"](path, orders=5000)
    summary = replay(load_config(EXAMPLES / "orders/orders.toml"), path).summary
    late, days = summary.targets.values()
    assert (summary.queries, summary.rejected, summary.join.unmatched) == (5000, 0, 0)
    assert late.model.brier < late.baselines["running_rate"].brier
    assert days.model.mae < days.baselines["running_mean"].mae / 2


def test_the_tickets_are_routed_and_a_stray_one_is_flagged(capsys):
    example("text/tickets.py")["main"]()
    output = capsys.readouterr().out
    assert "charged again' -> billing\n" in output
    assert "(low support: far)" in output


def test_the_python_page_runs():
    page = (EXAMPLES.parent / "docs/python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 4
    for block in blocks:
        exec(block, {})
