"""Which index serves a window. The choice rests on the config and the data, never on timings."""

from stream_knn.config import Config
from stream_knn.features.geometry import Geometry
from stream_knn.features.layout import Layout
from stream_knn.index.window import Window


def choose_index(config: Config, layout: Layout, window: Window, geometry: Geometry) -> str:
    if layout.power != 2:
        return "exact"
    if config.model.index != "auto":
        return config.model.index
    return "hnsw" if config.width > 24 and window.live * config.width > 2_000_000 else "exact"
