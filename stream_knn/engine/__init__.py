"""The engine: batches of events in, predictions out. It does no I/O and reads no clock."""

from stream_knn.engine.engine import Engine
from stream_knn.engine.stats import DriftEvent, Quality, Stats
from stream_knn.engine.warm_up import COMPILING, warm_up

__all__ = ["COMPILING", "DriftEvent", "Engine", "Quality", "Stats", "warm_up"]
