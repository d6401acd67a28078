"""What the worker is waiting for: said once, shown in its readiness, and never for ever."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final, TypeVar

from aiokafka.errors import KafkaError, KafkaTimeoutError

from stream_knn.config import Config
from stream_knn.kafka.connection import RETRY_SECONDS, BrokerError
from stream_knn.records.messages import RegistryUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

# Long enough for a broker's restart. After it, a supervisor or a person should hear of the fault.
PATIENCE_SECONDS: Final = 300.0


class Health:
    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        self._patience = patience
        self._since: dict[str, float] = {}
        self.troubles: dict[str, str] = {}
        """For each thing that is at fault, the cause."""

    def report(self, what: str, cause: str | None) -> None:
        """Say that `what` is at fault, or with no cause, that it is not."""
        if cause is None:
            if self.troubles.pop(what, None):
                seconds = time.monotonic() - self._since.pop(what)
                log.info("%s: recovered after %.0f s", what, seconds)
            return
        if what not in self.troubles:
            log.warning("%s: %s; still trying", what, cause)
            self._since[what] = time.monotonic()
        self.troubles[what] = cause

    def check_patience(self) -> None:
        for what, since in self._since.items():
            if time.monotonic() - since > self._patience:
                raise BrokerError(
                    f"{what}: {self.troubles[what]}; giving up after {self._patience:.0f} s"
                )


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, (TimeoutError, KafkaTimeoutError)):
        return True
    return isinstance(error, KafkaError) and bool(error.retriable)


async def with_codec(config: Config, health: Health, work: Callable[[], T]) -> T:
    """Run `work`, which encodes or decodes. Avro may block on its registry, or find it down."""
    if config.kafka.format != "avro":
        return work()
    while True:
        try:
            result = await asyncio.to_thread(work)
        except RegistryUnavailable as error:
            health.report("schema registry", str(error))
            health.check_patience()
            await asyncio.sleep(RETRY_SECONDS)
        else:
            health.report("schema registry", None)
            return result
