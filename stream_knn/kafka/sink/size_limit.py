"""How large a message and a batch may be on one topic, as far as its refusals have shown.

The broker is not asked, because a login may lack the right to read a topic's config, and because
the limit applies to compressed bytes.
"""

import time
from typing import Final

from stream_knn.kafka.messages import Message, size_of

BATCH_BYTES: Final = 1 << 19  # half of what a topic takes by default
# A broker hangs up on a request of 100 MiB instead of refusing it, so none may come near that.
_NEVER_SENT: Final = 1 << 24
# A message is cut to this much less than the smallest size refused, so it ends up near the limit.
_CUT_BY: Final = 1 / 8
# Refusals count for this long, so that a limit which was raised is used without a restart.
MEMORY_SECONDS: Final = 300.0


class SizeLimit:
    def __init__(self) -> None:
        self.refused = _NEVER_SENT
        """The smallest `size_of` that is known to be too large."""
        self.batch_bytes = BATCH_BYTES
        self._refused_at = time.monotonic()

    @property
    def room(self) -> int:
        """The size to which larger messages are cut."""
        return int(self.refused * (1 - _CUT_BY))

    @property
    def has_expired(self) -> bool:
        return time.monotonic() - self._refused_at > MEMORY_SECONDS

    def note_refusal(self, batch: list[Message]) -> None:
        size, self._refused_at = sum(map(size_of, batch)), time.monotonic()
        if len(batch) == 1:
            self.refused = min(self.refused, size)
        self.batch_bytes = min(self.batch_bytes, size // 2)
