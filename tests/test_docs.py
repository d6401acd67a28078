"""The manual's examples run, and its links lead somewhere."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stream_knn.config import load_config
from tests.brokers.service import PATIENCE_SECONDS, ROOT, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


def test_the_tutorial_runs_as_written(kafka, tmp_path):
    """All but the install. The broker is the test's, and `grep` stands in for Ctrl-C."""
    _install, *steps = blocks(ROOT / "docs/tutorial.md", "sh")
    script = "".join(steps).replace("localhost:9092", kafka.address)
    wait = r"until \1 --no-follow | grep new-1 > answer.json; do sleep 1; done"
    script = re.sub(r"(stream-knn tail .*)", wait, script)
    program = '#!/bin/sh\nexec python -m stream_knn "$@"\n'
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/stream-knn").write_text(program)
    (tmp_path / "bin/stream-knn").chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = environment()
    variables["PATH"] = f"{tmp_path}/bin:{Path(sys.executable).parent}:{variables['PATH']}"
    command = ["timeout", str(PATIENCE_SECONDS), "bash", "-ec", script + "wait $!"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    answer = json.loads((tmp_path / "answer.json").read_text())
    assert answer["window"]["size"] > 19_000
    assert 0 < answer["targets"]["late"]["probabilities"]["1"] < 1
    assert (tmp_path / "orders.html").exists()


def test_every_source_file_that_the_architecture_names_exists():
    named = set(re.findall(r"[\w/]+\.py\b", (ROOT / "docs/architecture.md").read_text()))
    paths = [str(path) for top in ("stream_knn", "tests") for path in (ROOT / top).rglob("*.py")]
    assert len(named) > 30
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
