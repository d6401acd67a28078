"""What the engine needs of an index. The defaults suit one that is exact, and saves nothing."""

from abc import ABC, abstractmethod
from typing import Any

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.features.scaling import Scales
from stream_knn.index.search_batch import SearchBatch


class Index(ABC):
    """Searches a window. Only `refresh` and `audit` may change what a search returns."""

    name: str

    @abstractmethod
    def set_distance(self, metric: DistanceParams, scales: Scales) -> None:
        """Use this distance from now on."""

    @abstractmethod
    def search(self, searches: SearchBatch, count: int) -> None:
        """Fill in the neighbors of the first `count` searches."""

    def refresh(self) -> None:
        """Take in the samples so far. Called at fixed sample counts."""

    def audit(self, searches: SearchBatch, search: int) -> None:
        """Check a search that was just made. Called at fixed query counts."""

    def note_forgotten(self, id_hashes: Array) -> None:
        """Keep these samples' values out of every later `state`."""

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Called once the window and the distance are back."""

    @property
    def breadth(self) -> int:
        """How hard an approximate index has to search."""
        return 0

    @property
    def recall(self) -> float | None:
        return None

    @property
    def audit_gap(self) -> int:
        """The queries between audits; 0 for none."""
        return 0
