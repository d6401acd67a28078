"""What the two compiling processes prepare is what the engine then calls."""

import subprocess
import sys

PROGRAM = """
import numba
from stream_knn import warm_up
from stream_knn.engine import ledger, pairing
from stream_knn.engine.adaptive.step import step_all
from stream_knn.index import cell_scan
from stream_knn.index.scan import scan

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
