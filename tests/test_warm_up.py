"""A first run: what it compiles, what it says, and how it is stopped."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.brokers.service import COMMAND, environment

PROGRAM = """
import gc, sys
import numba, numpy as np
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from stream_knn.warm_up import warm_up
from tests.streams import EVERY_KIND, configure, events, every_kind

def loaded():
    kernels = filter(numba.extending.is_jitted, gc.get_objects())
    return {(each.__name__, len(each.signatures)) for each in kernels}

adaptive, index = sys.argv[1] == "True", sys.argv[2]
config = configure(EVERY_KIND, {"y": "class", "z": "number"}, adaptive=adaptive, index=index)
warm_up(lambda: None, config)
before, rng = loaded(), np.random.default_rng(0)
roles = rng.choice([QUERY, SAMPLE, OUTCOME, FORGET], 9000, p=[0.3, 0.6, 0.05, 0.05])
labels, ids = rng.integers(3, size=(2, 9000)), rng.integers(20_000, size=9000)
engine = Engine(config)
engine.process(events(config, roles, every_kind(rng, 9000), *labels, ids=ids))
Engine.from_state(config, engine.state())
print(len(before) > 0, sorted(loaded() - before))
"""


@pytest.mark.parametrize(("adaptive", "index"), [(True, "exact"), (False, "hnsw")])
def test_no_event_waits_for_a_kernel_after_the_warm_up(adaptive, index):
    command = [sys.executable, "-c", PROGRAM, str(adaptive), index]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert printed == "True []\n"


def first_run(folder, **variables):
    Path(folder, "config.toml").write_text('[features]\nx = "number"\n[targets]\ny = "class"\n')
    Path(folder, "rows.csv").write_text("x,y\n1,a\n")
    command = [*COMMAND, "replay", "config.toml", "rows.csv"]
    return psutil.Popen(
        command, cwd=folder, env=environment(**variables), stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_first_run_that_is_stopped_ends_quietly(number, status, tmp_path):
    with first_run(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) as run:
        assert "are kept for later runs" in run.stderr.readline()
        run.send_signal(number)
        assert (run.stderr.read(), run.wait()) == ("", status)


def test_a_run_with_nowhere_to_keep_kernels_says_what_to_set(tmp_path):
    """Numba is told to try only the given folder, since root could write to all its others."""
    (file := tmp_path / "file").touch()
    only = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    with first_run(tmp_path, NUMBA_CACHE_DIR=str(file / "cache"), **only) as run:
        notice = run.stderr.readline()
        run.kill()
    assert "cannot be kept" in notice
    assert "NUMBA_CACHE_DIR" in notice
