"""Steps of the image's build: `compile` the kernels, then `check` that a start finds them all."""

import os
import sys

import launch


def load_kernels() -> bool:
    """Load the worker's kernels. Returns whether any had to be compiled."""
    from numba.core import event

    from stream_knn.kafka.worker import load_own_kernels
    from stream_knn.warm_up import warm_up

    with event.install_recorder("numba:compile") as compiled:
        warm_up(lambda: None)
        load_own_kernels()
    return bool(compiled.buffer)


def compile_kernels() -> None:
    cpu = launch.cpu_class()
    launch.compile_for(cpu)
    os.environ["NUMBA_CACHE_DIR"] = str(launch.KERNELS / cpu)
    load_kernels()


def check_kernels() -> None:
    print(launch.prepare())
    if load_kernels():
        sys.exit("error: a start had to compile, so the image's kernels are not being used")


if __name__ == "__main__":
    {"compile": compile_kernels, "check": check_kernels}[sys.argv[1]]()
