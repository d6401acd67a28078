"""Tracks what the worker is waiting for. Each fault is logged once, and none lasts for ever."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final

from aiokafka.errors import KafkaError, KafkaTimeoutError

from stream_knn.config import Config
from stream_knn.kafka.connection import RETRY_SECONDS, BrokerError
from stream_knn.records.messages import RegistryUnavailable

log = logging.getLogger(__name__)


# Long enough for a broker's restart. After it, a supervisor or a person should hear of the fault.
PATIENCE_SECONDS: Final = 300.0


class Health:
    def __init__(self, config: Config, patience: float = PATIENCE_SECONDS) -> None:
        self._patience, self._has_registry = patience, config.kafka.format == "avro"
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

    async def back_off(self, what: str, error: Exception) -> None:
        """Report a transient error and wait a moment. Any other error is raised."""
        if not is_transient(error):
            raise error
        self.report(what, str(error) or "the broker does not answer")
        await asyncio.sleep(RETRY_SECONDS)

    async def run_codec[T](self, work: Callable[[], T]) -> T:
        """Encode or decode by calling `work`. Avro may block on its registry, or find it down."""
        if not self._has_registry:
            return work()
        while True:
            try:
                result = await asyncio.to_thread(work)
            except RegistryUnavailable as error:
                self.report("schema registry", str(error))
                self.check_patience()
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self.report("schema registry", None)
                return result

    def check_patience(self) -> None:
        for what, since in self._since.items():
            if time.monotonic() - since > self._patience:
                raise BrokerError(
                    f"{what}: {self.troubles[what]}; giving up after {self._patience:.0f} s"
                )


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, (TimeoutError, KafkaTimeoutError)):
        return True
    return isinstance(error, KafkaError) and bool(error.retriable)
