"""What a generation needs of the structure that holds its points."""

from typing import Any, Final, Protocol, Self

from stream_knn.batch import Array

FAILED: Final = -2  # in place of a node: the search fell short


class Nodes(Protocol):
    """Embedded points, numbered in order. How they are batched changes nothing."""

    count: int

    def __init__(self, size: int, capacity: int) -> None: ...

    def add(self, points: Array) -> None: ...

    def mask(self, nodes: Array) -> None: ...

    def nearest(
        self, points: Array, within: Array, k: int, breadth: int, unmasked: int
    ) -> tuple[Array, Array]:
        """Candidates for each point's k nearest, and lower bounds on their distances.

        Both are [points, candidates], nearest first. Nodes further than a point's `within` may be
        left out, and a list that has run out of nodes ends in NONE.
        """

    def state(self) -> dict[str, Any]: ...

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self: ...
