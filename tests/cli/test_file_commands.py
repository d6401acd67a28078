import json
import logging
import re
import sys
from collections import Counter

import pytest

from stream_knn import Model
from stream_knn.cli import main
from tests.backtest.logs import order_log
from tests.records.helpers import backtest, configure, parcels, write_csv, write_jsonl

CONFIG = '[features]\nx = "number"\n[targets]\ny = "class"\n[model]\nadaptive = false\n'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a config, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    (tmp_path / "a.toml").write_text(CONFIG)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["stream-knn", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_init_then_replay_with_every_output(command, tmp_path):
    write_csv(tmp_path / "a.csv", parcels(300))
    (tmp_path / "a.toml").write_text(command("init a.csv --target late")[1])
    options = "--json --predictions p.jsonl --report r.html --save-state state"
    status, output, _ = command(f"replay a.toml a.csv {options}")
    summary = json.loads(output)
    assert (status, summary["queries"], summary["warm_up"]) == (0, 300, 30)
    assert set(summary["targets"]["late"]["baselines"]) == {"running_rate", "last_label"}
    answers = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert [each["id"] for each in answers] == [
        each["id"] for each in sorted(parcels(300), key=lambda each: each["time"])
    ]
    assert "Calibration" in (tmp_path / "r.html").read_text()
    saved = max((tmp_path / "state").iterdir(), key=lambda path: path.stat().st_size)
    assert Model.load(saved).stats().learned == summary["learned"] > 250


WATCHED = """
features = { km = "number" }
targets = { late = "deadline" }
fields = { label_time = "time", status = "status" }
[when]
query = { status = "created" }
update = { status = ["approved", "shipped"] }
ask = { status = "check" }
cancel = { status = "canceled" }
outcome = { status = "delivered" }
[watch]
"""


def test_a_log_gives_every_prediction_its_alerts_and_a_summary_of_each_stage(command, tmp_path):
    (tmp_path / "a.toml").write_text(WATCHED)
    write_jsonl(tmp_path / "a.jsonl", order_log(150))
    status, output, _ = command("replay a.toml a.jsonl --json --predictions p --alerts alerts")
    summary = json.loads(output)
    for name, field, counts in (("p", "trigger", "predictions"), ("alerts", "change", "alerts")):
        lines = (tmp_path / name).read_text().splitlines()
        assert Counter(json.loads(line)[field] for line in lines) == Counter(summary[counts])
    assert (status, summary["rejected"]) == (0, 0)
    assert min(*summary["predictions"].values(), summary["alerts"]["at_risk"]) > 0
    assert list(summary["targets"]["late"]["stages"]) == ["created", "approved", "shipped"]
    output = command("replay a.toml a.jsonl")[1]
    for words in ("later events", "stage shipped", "50% (configured)", "canceled", "no answer"):
        assert words in output
    promise = summary["targets"]["late"]["stages"]["approved"]["baselines"]["promise"]
    assert re.search(
        rf"stage approved .* {promise['brier']:.4f} *\n", output
    )  # It fits 80 columns.


def test_the_summary_shows_users_text_as_text_and_bad_rows_on_standard_error(command, tmp_path):
    (tmp_path / "a.toml").write_text(CONFIG.replace("[targets]", 'c = "category"\n[targets]'))
    rows = [{"x": n if n != 4 else "?", "c": "[/red]\x1b[2J", "y": n % 2} for n in range(50)]
    write_csv(tmp_path / "a.csv", rows)
    status, output, errors = command("replay a.toml a.csv")
    assert status == 0
    assert "[/red]\\x1b[2J" in output
    assert all(words in output for words in ("running rate", "last label", "flatters"))
    assert "row 4: x: '?' is not a number" in errors


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("replay a.toml none.csv", "none.csv: no such file"),
        ("replay none.toml a.csv", "none.toml"),
        ("replay a.toml a.csv --predictions a.csv", "would be overwritten"),
        ("replay a.toml a.csv --report no/r.html", "a folder that exists"),
        ("replay a.toml a.csv --alerts a.jsonl", "add a [watch] table"),
        ("init a.csv --target z", "no column for 'z'"),
        ("condense a.toml a.csv out.xlsx", "cannot tell the format"),
        ("condense a.toml a.csv a.csv", "would be overwritten"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(command, tmp_path, line, cause):
    (tmp_path / "a.csv").write_text("x,y\n1,a\n")
    status, output, errors = command(line)
    assert (status, output) == (2, "")
    assert cause in errors
    assert (tmp_path / "a.csv").read_text() == "x,y\n1,a\n"


def test_a_failed_replay_leaves_earlier_predictions_alone(command, tmp_path):
    (tmp_path / "p.jsonl").write_text("earlier")
    assert command("replay a.toml none.csv --predictions p.jsonl")[0] == 2
    assert (tmp_path / "p.jsonl").read_text() == "earlier"


@pytest.mark.parametrize("out", ["o.csv", "o.tsv.gz", "o.jsonl", "o.parquet", "o.msgpack"])
def test_condense_writes_fewer_rows_whole_in_the_format_named(command, tmp_path, out):
    rows = [{"id": n, "x": n * 37 % 400, "y": n * 37 % 400 > 200, "note": n} for n in range(400)]
    write_csv(tmp_path / "a.csv", rows)
    status, output, _ = command(f"condense a.toml a.csv {out}")
    answers, summary = backtest(
        configure(features={"x": "number", "note": "number"}), tmp_path / out
    )
    assert (status, output) == (0, f"Kept {summary.learned} of 400 samples.\n")
    assert 1 < summary.learned < 200
    assert any(abs(rows[int(each.id)]["x"] - 200) < 20 for each in answers)
