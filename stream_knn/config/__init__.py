"""Typed settings, read from one TOML file or a dict of the same shape."""

from stream_knn.config.columns import Feature, Target
from stream_knn.config.load import load_config
from stream_knn.config.settings import Config

__all__ = ["Config", "Feature", "Target", "load_config"]
