"""The engine: batches of events in, predictions out. It does no I/O and reads no clock."""

from stream_knn.engine.engine import Engine
from stream_knn.engine.stats import DriftEvent, Quality, Stats

__all__ = ["DriftEvent", "Engine", "Quality", "Stats"]
