import gc

import pytest

from stream_knn.cli import GC_THRESHOLD
from tests.brokers.service import QUICK_TIMERS


@pytest.fixture(autouse=True)
def quick_timers(monkeypatch):
    for name, value in QUICK_TIMERS.items():
        monkeypatch.setattr(name, value)


@pytest.fixture(autouse=True)
def rare_collections():
    """Collect cycles as seldom as the command does, or tests of many messages mostly collect."""
    before = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    yield
    gc.set_threshold(*before)
