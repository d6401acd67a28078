"""The commands that talk to Kafka."""

from collections.abc import Callable

COMMANDS: list[Callable[..., None]] = []
