"""Hands a step's results from the engine's thread to the event loop, while the step goes on."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Final

_PARTS_AHEAD: Final = 2
# While the broker is away the step must still end, or no snapshot could be taken.
_PATIENCE_SECONDS: Final = 2.0


class Relay[T]:
    """It holds the engine back while the loop is behind, which bounds a step's memory."""

    def __init__(self) -> None:
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._parts: deque[T] = deque()
        self._room, self._is_patient = threading.Semaphore(_PARTS_AHEAD), True

    def put(self, part: T) -> None:
        """For the engine's thread."""
        self._is_patient = self._is_patient and self._room.acquire(timeout=_PATIENCE_SECONDS)
        self._parts.append(part)
        self._loop.call_soon_threadsafe(self._news.set)

    async def until(self, done: asyncio.Future[Any]) -> AsyncIterator[T]:
        done.add_done_callback(lambda _: self._news.set())
        while self._parts or not done.done():
            if self._parts:
                yield self._parts.popleft()
                self._room.release()
            else:
                self._news.clear()
                await self._news.wait()
