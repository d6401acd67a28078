"""The worker as a process: signals, the HTTP listener, and the interpreter's settings."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Final

from stream_knn.errors import UserError

if TYPE_CHECKING:
    from stream_knn.config import Config
    from stream_knn.kafka.worker import Settings

log = logging.getLogger(__name__)

STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)
# The engine's thread needs the GIL briefly between kernels, some hundred times in a large step.
# By default it waits 5 ms each time.
SWITCH_SECONDS: Final = 0.00002


def quit_on_signals() -> None:
    """Leave at once and with success, for as long as there is nothing to save."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise UserError(f"--http {text}: write it as HOST:PORT, or as a port alone for loopback")
    return host.strip("[]") or "127.0.0.1", int(port)


def run_worker(config: Config, settings: Settings, http: tuple[str, int] | None) -> None:
    from stream_knn.kafka import connection
    from stream_knn.kafka.worker import Worker

    async def serve_until_stopped() -> None:
        worker = Worker(config, settings)

        def stop() -> None:
            log.info("stopping")
            worker.stop()

        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with AsyncExitStack() as stack:
            if http:
                from stream_knn.kafka.ops.http import serve

                await stack.enter_async_context(serve(worker.monitor, *http))
            await worker.run()

    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    connection.run(serve_until_stopped())
    # Everything is saved. Python would now wait for a thread that may still be compiling.
    logging.shutdown()
    os._exit(0)
