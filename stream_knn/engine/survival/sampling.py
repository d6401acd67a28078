"""Keeps a window of spells useful where many items are open, and have said nothing yet."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array

# Open items may fill this share of the window, so that it spans about four usual waits. A small
# window lets them have up to half, but no more than so many spells.
_OPEN_SHARE: Final = 1 / 4
_OPEN_ANYWAY: Final = 1024
_LEAST_ROOM: Final = 1 / 32

_MATURE_RUN: Final = 64  # spells
MOSTLY: Final = 0.9  # of a run
_YOUNG_SHARE: Final = 0.08  # of the spells, which are never mature


def share_to_keep(size: int, open_spells: int, open_items: float) -> float:
    """The share of new spells to admit. `open_items` counts those that were left out too.

    Items are drawn by a hash of their ids, so the choice has nothing to do with how they end.
    """
    allowed = max(_OPEN_SHARE * size, min(size / 2, _OPEN_ANYWAY))
    # However fast their number grows, they must not push out the oldest before those can end.
    room = min(max(2 * (1 - open_spells / size), _LEAST_ROOM), 1)
    return room * allowed / max(open_items, allowed)


def mature_count(is_open: Array, share: float) -> int:
    """How many of the oldest spells are mature: up to the last run of which `share` is not open.

    While there is no such run, the best one stands in.
    """
    run = min(_MATURE_RUN, len(is_open))
    totals = np.concatenate([[0], is_open.cumsum()])
    still_open = totals[run:] - totals[: len(totals) - run]
    mature = np.flatnonzero(still_open <= (1 - share) * run)
    end = run + int(mature[-1] if len(mature) else still_open.argmin())
    return min(end, int(len(is_open) * (1 - _YOUNG_SHARE)))
