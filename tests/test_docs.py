"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import subprocess
import sys
import tomllib
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from stream_knn.config import load_config
from tests.brokers.service import PATIENCE_SECONDS, ROOT, command, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FIGURE = re.compile(r"(\d{4}-\d\d-\d\d[T ][\d:.]+Z?|\d[\d,]*(?:\.\d+)?%?)")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@EVERY_PAGE
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_config_examples_load():
    examples = [block for page in PAGES for block in blocks(page, "toml")]
    assert examples
    for block in examples:
        load_config({"features": {"x": "number"}, "targets": {"y": "class"}} | tomllib.loads(block))


def is_close(shown, real):
    """Whether two texts agree, but for rounding and the small changes that another CPU may make."""
    pieces = [FIGURE.split(" ".join(text.split())) for text in (shown, real)]
    if pieces[0][::2] != pieces[1][::2]:
        return False
    return all(map(is_close_figure, pieces[0][1::2], pieces[1][1::2], strict=True))


def is_close_figure(*figures):
    if all(":" in figure for figure in figures):
        shown, real = (datetime.fromisoformat(figure) for figure in figures)
        return abs(shown - real) <= timedelta(hours=2)
    if all(re.fullmatch(r"\d+\.\d+|[\d.]+%", figure) for figure in figures):
        shown, real = (float(figure.replace("%", "e-2")) for figure in figures)
        return shown == pytest.approx(real, rel=0.03, abs=0.015)
    return figures[0] == figures[1]


def is_excerpt(shown, real):
    """Whether a message holds the fields that are shown of it, and begins with the lists."""
    if isinstance(shown, dict):
        return all(key in real and is_excerpt(shown[key], real[key]) for key in shown)
    if isinstance(shown, list):
        return len(shown) <= len(real) and all(map(is_excerpt, shown, real, strict=False))
    return is_close(str(shown), str(real))


def test_the_readme_shows_an_orders_real_events_prediction_and_alert(tmp_path):
    (config,) = blocks(ROOT / "README.md", "toml")
    (tmp_path / "orders.toml").write_text(config)
    runpy.run_path(str(ROOT / "examples/orders/events.py"))["write_events"](tmp_path / "in.jsonl")
    outputs = ["--predictions", "predictions.jsonl", "--alerts", "alerts.jsonl"]
    result = command("replay", "orders.toml", "in.jsonl", *outputs, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    names = ("in", "predictions", "alerts")
    for block, name in zip(blocks(ROOT / "README.md", "json"), names, strict=True):
        lines = (tmp_path / f"{name}.jsonl").read_text().splitlines()
        for shown in map(json.loads, re.split(r"\n(?=\{)", block)):
            field, id = next(iter(shown.items()))
            real = [json.loads(line) for line in lines if f'"{id}"' in line]
            real = [message for message in real if message[field] == id]
            assert any(is_excerpt(shown, message) for message in real), (shown, real)


def test_the_tutorial_runs_as_written_and_prints_what_it_shows(kafka, tmp_path):
    """All but the install. The broker is the test's, and a loop waits where a reader would."""
    page = ROOT / "docs/tutorial.md"
    _install, *steps = blocks(page, "sh")
    script = "".join(steps).replace("localhost:9092", kafka.address)
    (alerts,) = re.findall(r"stream-knn tail .* --alerts .*", script)
    wait = f"until {alerts} | grep -q closed; do sleep 0.5; done\n"
    script = script.replace("stream-knn tail", wait + "stream-knn tail", 1)
    program = '#!/bin/sh\nexec python -m stream_knn "$@"\n'
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/stream-knn").write_text(program)
    (tmp_path / "bin/stream-knn").chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = environment()
    variables["PATH"] = f"{tmp_path}/bin:{Path(sys.executable).parent}:{variables['PATH']}"
    line = ["timeout", str(PATIENCE_SECONDS), "bash", "-ec", script + "wait $!"]
    printed = subprocess.check_output(line, cwd=tmp_path, env=variables, text=True)
    print(printed)  # pytest shows it on a failure
    remaining = iter(printed.splitlines())
    for shown in "".join(blocks(page, "text")).splitlines():
        assert any(is_close(shown, real) for real in remaining), shown
    assert "at_risk" in (tmp_path / "alerts.jsonl").read_text()
    assert (tmp_path / "orders.html").exists()


def test_every_source_file_that_the_architecture_names_exists():
    named = set(re.findall(r"[\w/]+\.py\b", (ROOT / "docs/architecture.md").read_text()))
    paths = [str(path) for top in ("stream_knn", "tests") for path in (ROOT / top).rglob("*.py")]
    assert len(named) > 30
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
