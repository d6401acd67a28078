"""Streaming nearest-neighbor predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stream_knn.errors import ConfigError, RecordError, UserError

if TYPE_CHECKING:
    from stream_knn.alert import Alert
    from stream_knn.model import Model
    from stream_knn.prediction import Prediction

__all__ = ["Alert", "ConfigError", "Model", "Prediction", "RecordError", "UserError"]

# Imported on first use, because the command's help must not wait for NumPy and Numba.
_MODULES = {
    "Alert": "stream_knn.alert",
    "Model": "stream_knn.model",
    "Prediction": "stream_knn.prediction",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
