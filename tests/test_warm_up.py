"""A first run: how two processes share the compiling, what it says, and how it is stopped."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.brokers.service import COMMAND, environment

PROGRAM = """
import numba
from stream_knn import warm_up
from stream_knn.engine.learner import window_update as ledger
from stream_knn.engine.join import rules as pairing
from stream_knn.engine.estimators.adaptive.step import step_all
from stream_knn.index.ann.cells import list_scan as cell_scan
from stream_knn.index.exact.search import scan

def count():
    kernels = ledger.apply, pairing.pair_all, step_all, scan, cell_scan.read
    print(*(len(numba.typeof(each).dispatcher.overloads) for each in kernels))

needs = warm_up._Needs(adaptive=True, joins=True, cells=True)
warm_up._load_rest(needs)
count()
warm_up._load_search(cells=True)
count()
warm_up._rehearse(needs)
count()
"""


def test_the_shares_do_not_overlap_and_none_is_compiled_again():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.splitlines() == ["0 1 1 0 0", "1 1 1 1 1", "1 1 1 1 1"]


def first_run(folder, **variables):
    Path(folder, "config.toml").write_text('[features]\nx = "number"\n[targets]\ny = "class"\n')
    Path(folder, "rows.csv").write_text("x,y\n1,a\n")
    command = [*COMMAND, "replay", "config.toml", "rows.csv"]
    return psutil.Popen(
        command, cwd=folder, env=environment(**variables), stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_first_run_that_is_stopped_ends_quietly_and_its_helper_too(number, status, tmp_path):
    with first_run(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) as run:
        assert "are kept for later runs" in run.stderr.readline()
        while not (helpers := run.children()):
            time.sleep(0.01)
        run.send_signal(number)
        assert (run.stderr.read(), run.wait()) == ("", status)
    psutil.wait_procs(helpers, timeout=30)
    assert not list(tmp_path.rglob("scan.scan*"))  # which the helper was there to compile


def test_a_run_with_nowhere_to_keep_kernels_says_what_to_set(tmp_path):
    """Numba is told to try only the given folder, since root could write to all its others."""
    (file := tmp_path / "file").touch()
    only = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    with first_run(tmp_path, NUMBA_CACHE_DIR=str(file / "cache"), **only) as run:
        notice = run.stderr.readline()
        run.kill()
    assert "cannot be kept" in notice
    assert "NUMBA_CACHE_DIR" in notice
