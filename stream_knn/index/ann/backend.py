"""What a generation needs of the structure that holds its points."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple, Protocol, Self

from stream_knn.arrays import Array

FAILED: Final = -2  # in place of a node: the search found no more, but there may be


class Candidates(NamedTuple):
    points: Array | slice
    """Which of the points asked."""
    nodes: Array
    """[points, candidates]. A list that has run out of nodes ends in NONE."""
    lengths: Array
    """The same shape: lower bounds on their distances, ascending."""


class AnnBackend(Protocol):
    """Embedded points, numbered in order. How they are batched changes nothing."""

    count: int

    def __init__(self, size: int, capacity: int) -> None: ...

    @staticmethod
    def resumes() -> bool:
        """Whether restored nodes take more points just as the saved ones would have."""

    def add(self, points: Array) -> None: ...

    def mask(self, nodes: Array) -> None: ...

    def nearest(
        self, points: Array, within: Array, k: int, breadth: int, unmasked: int
    ) -> Iterator[Candidates]:
        """Candidates for each point's k nearest. Nodes beyond its `within` may be left out.

        A point whose list has wholly FAILED may come again.
        """

    def state(self) -> dict[str, Any]: ...

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self: ...
