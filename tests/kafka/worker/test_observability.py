import asyncio
import json
import logging
import re
import shutil
import subprocess
import urllib.parse
from collections import Counter

import numpy as np
import pytest
from prometheus_client import generate_latest

from stream_knn.kafka.ops import monitor
from stream_knn.kafka.ops.metrics import WorkerCollector
from tests.brokers.apache import free_port
from tests.brokers.service import ROOT, fetch
from tests.kafka.configs import JOINED, LINE, queries, samples
from tests.kafka.item_log import WATCHED, created, event, replayed, send_log, synthetic_log
from tests.kafka.orders import DAY

ADAPTIVE = {"features": {"x": "number"}, "targets": {"y": "class"}}


def flipping(count):
    """Samples whose rule is reversed half-way."""
    xs = np.random.default_rng(0).random(count).tolist()
    return [
        {"id": f"s{n}", "x": x, "y": int((x > 0.5) == (n < count // 2))} for n, x in enumerate(xs)
    ]


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_prometheus_scrapes_a_live_worker(service, tmp_path):
    line = service(ADAPTIVE | {"kafka": JOINED["kafka"]})
    line.send("samples", flipping(3000), partition=0)
    line.send("queries", [*queries(np.linspace(0, 1, 9).tolist()), b"garbage", *queries([1e6])])
    worker, port = line.spawn("--log-format", "json").wait_until_ready(), free_port()
    job = {"job_name": "worker", "static_configs": [{"targets": [f"127.0.0.1:{worker.port}"]}]}
    settings = tmp_path / "prometheus.yml"
    settings.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    options = [f"--config.file={settings}", f"--storage.tsdb.path={tmp_path / 'series'}"]

    def value(expression):
        status, text = fetch(port, f"/api/v1/query?query={urllib.parse.quote(expression)}")
        results = json.loads(text)["data"]["result"] if status == 200 else []
        return float(results[0]["value"][1]) if results else None

    with subprocess.Popen(["prometheus", *options, f"--web.listen-address=127.0.0.1:{port}"]) as it:
        try:
            worker.until(lambda: value("stream_knn_learned_total") == 3000)
            assert value("up") == value("stream_knn_ready") == 1
            assert value("stream_knn_predictions_total") == 10
            assert value('stream_knn_latency_seconds_bucket{le="+Inf"}') == 10
            assert value("sum(stream_knn_messages_total)") == 3011
            assert value("sum(stream_knn_dead_letters_total)") == 1
            assert value('stream_knn_low_support_total{reason="far"}') >= 1
            assert value("stream_knn_join_waiting") == 10
            assert value("sum(stream_knn_lag)") == 0
            assert value('stream_knn_loss{target="y"}') < value("stream_knn_baseline_loss")
        finally:
            it.kill()

    page = worker.get("/metrics")[1]
    lint = subprocess.run(["promtool", "check", "metrics"], input=page, text=True)
    assert lint.returncode == 0
    documented = (ROOT / "docs/operations.md").read_text()
    assert [n for n in re.findall(r"TYPE stream_knn_(\w+)", page) if n not in documented] == []
    worker.stop()
    entries = list(map(json.loads, worker.log.splitlines()))
    assert all({"time", "level", "message"} <= entry.keys() for entry in entries)
    assert any(entry["message"].startswith("dead letter from") for entry in entries)


async def test_drift_and_the_status_are_logged(service, caplog, monkeypatch):
    monkeypatch.setattr(monitor, "STATUS_SECONDS", 0)
    caplog.set_level(logging.INFO, "stream_knn")
    line = service(ADAPTIVE)
    line.send("samples", flipping(6000), partition=0)
    async with line.worker():
        await line.until(lambda: "learned=6000" in caplog.text)
    assert re.search(r"drift after 3[0-2]\d\d samples", caplog.text)


async def test_a_worker_is_not_ready_until_it_has_caught_up(service):
    line, states = service(LINE), set()
    line.send("samples", samples(range(30_000)))
    async with line.worker() as worker:
        while not worker.monitor.is_ready:
            states.add(worker.monitor.why_unready)
            await asyncio.sleep(0)
        assert worker.monitor.messages.total() == 30_000
    assert states == {"starting", "catching up"}
    assert worker.monitor.why_unready == "stopping"


def exported(worker):
    lines = generate_latest(WorkerCollector(worker.monitor)).decode().splitlines()
    pairs = (line.removeprefix("stream_knn_").rpartition(" ") for line in lines if line[0] != "#")
    return {series: float(value) for series, _, value in pairs}


async def test_the_metrics_count_what_happened_to_the_items(service):
    orders, events = service(WATCHED), synthetic_log(300)[:-60]
    predictions, alerts = replayed(orders, events)
    statuses = Counter(each["status"] for each in events)
    standings = Counter({each["id"]: each["change"] for each in alerts}.values())
    send_log(orders, events)
    expected = {
        "items_open": statuses["created"] - statuses["delivered"] - statuses["canceled"],
        "items_at_risk": standings["at_risk"],
        "updates_total": statuses["packed"] + statuses["shipped"],
        "cancels_total": statuses["canceled"],
        "predictions_total": len(predictions),
        "timers_total": sum(each["trigger"] == "timer" for each in predictions),
        "latency_seconds_count": sum(each["trigger"] != "timer" for each in predictions),
    }
    for change, count in Counter(each["change"] for each in alerts).items():
        expected[f'alerts_total{{change="{change}"}}'] = count

    async with orders.worker() as worker:
        await orders.until(orders.is_committed)
        await orders.until(lambda: worker.monitor.total("updated") == expected["updates_total"])
        await orders.until(lambda: expected.items() <= exported(worker).items())
        assert 'stage_pace{stage="shipped"}' in exported(worker)


async def test_a_disruption_is_logged_with_its_stage_category_and_pace(service, caplog):
    """From day 20 on, one of four carriers delivers nothing."""
    orders, chance, events = service(WATCHED), np.random.default_rng(1), []
    for number in range(3000):
        id, began, carrier = f"o{number}", number * 720, ("a", "b", "c", "slow\nco")[number % 4]
        ended = began + round(DAY * chance.uniform(1, 2.5))
        events += [created(id, began, carrier=carrier), event(id, began + 600, "shipped")]
        if ended < (20 if number % 4 == 3 else 25) * DAY:
            events.append(event(id, ended, "delivered"))
    send_log(orders, sorted(events, key=lambda each: each["time"]))

    async with orders.worker() as worker:
        await orders.until(lambda: orders.is_committed() and worker.monitor.total("disruptions"))
        assert exported(worker)["disruptions"] >= 1

    line = r"disruption: items leave the stage 'shipped' at 0\.\d\d of their usual pace, where "
    assert re.search(line + re.escape(r"carrier is 'slow\nco'"), caplog.text)
