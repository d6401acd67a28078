"""A binary min-heap of due times, for kernels. The caller keeps the count of its entries.

Equal times are ordered by id, so a rebuilt heap yields its entries in the same order.
"""

from stream_knn.jit.compile import helper, inline
from stream_knn.structs import Struct, Structs


class HeapEntry(Struct):
    due: float
    id_hash: int


@inline
def _precedes(entry: HeapEntry, due: float, id_hash: int) -> bool:
    return entry.due < due or (entry.due == due and entry.id_hash < id_hash)


@helper
def push(heap: Structs[HeapEntry], count: int, due: float, id_hash: int) -> None:
    at = count
    while at and not _precedes(heap[(at - 1) // 2], due, id_hash):
        heap[at] = heap[(at - 1) // 2]
        at = (at - 1) // 2
    heap[at].due, heap[at].id_hash = due, id_hash


@helper
def pop(heap: Structs[HeapEntry], count: int) -> tuple[float, int]:
    """Remove the earliest of `count` entries, and return its due time and id."""
    earliest, last = (heap[0].due, heap[0].id_hash), heap[count - 1]
    at, child = 0, 1
    while child < count - 1:
        child += _precedes(heap[child + 1], heap[child].due, heap[child].id_hash)
        if not _precedes(heap[child], last.due, last.id_hash):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = last
    return earliest
