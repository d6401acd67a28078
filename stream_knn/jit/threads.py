"""Shares a batch of work among threads. Kernels release the GIL, so they run in parallel."""

from collections.abc import Callable
from os import cpu_count
from threading import Thread

THREADS = min(cpu_count() or 1, 4)


def share_out(work: Callable[[int, int], None], count: int) -> None:
    """Call `work(start, stop)` on parts of `range(count)`, one for each thread."""
    edges = [count * part // THREADS for part in range(THREADS + 1)]
    others = [Thread(target=work, args=edges[part : part + 2]) for part in range(1, THREADS)]
    for thread in others:
        thread.start()
    work(edges[0], edges[1])
    for thread in others:
        thread.join()
