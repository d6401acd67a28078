"""What the fork server of `forking.py` loads once, so that no command that it forks has to."""

import threading

import stream_knn.backtest.replay
import stream_knn.cli
import stream_knn.kafka.ops.http
import stream_knn.kafka.tools.send  # noqa: F401
from stream_knn.kafka.worker import load_own_kernels
from stream_knn.warm_up import warm_up

warm_up(lambda: None)
load_own_kernels()
assert threading.active_count() == 1, "a forked process would lack the other threads"
