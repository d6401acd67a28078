"""Brings the state trees of earlier snapshot versions up to date."""

from typing import Any


def upgrade(tree: Any, version: int) -> Any:
    """Each step changes the tree in place, from the version that it names to the next."""
    for step in (_from_1,)[version - 1 :]:
        step(tree["engine"])
    return tree


def _from_1(engine: dict[str, Any]) -> None:
    """Cells were packed otherwise. Left out, they are built again from the window."""
    for learner in engine["learners"]:
        if learner["index"] == "cells":
            learner["graphs"]["audits"] = {}
            for generation in learner["graphs"]["generations"]:
                generation.pop("nodes", None)
