"""What is kept for each open item between its events. The join holds it, in the item's row."""

from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.basics import NONE
from stream_knn.structs import Float32, Int32, Struct, Structs


class Track(Struct):
    listed_at: int
    """The window's end when its list was drawn."""
    usable: Int32 = NONE
    """How many of those neighbors could then be used; NONE if it has no list."""
    is_far: Int32
    support: Float32 = np.nan
    """These two are as the window last judged its features."""
    disagreement: Float32
    """The window's log odds less the curve's, when it was new; 0 once its features have changed."""


class Tracks(NamedTuple):
    tracks: Structs[Track]
    lists: Array
    """uint16 [items, length]: how far before `listed_at` each neighbor is; 0 for none."""
    first_answers: Array
    """float64 [items, targets]: the risk or the duration that its query got, or NaN."""

    @classmethod
    def blank(cls, items: int, length: int, targets: int) -> Tracks:
        lists = np.zeros((items, length), np.uint16)
        return cls(Track.new(items), lists, np.full((items, targets), np.nan))
