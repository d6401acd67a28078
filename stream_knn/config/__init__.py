"""Typed settings, read from one TOML file or a dict of the same shape."""

from stream_knn.config.features import Feature
from stream_knn.config.load import load_config
from stream_knn.config.settings import Config
from stream_knn.config.targets import Target

__all__ = ["Config", "Feature", "Target", "load_config"]
