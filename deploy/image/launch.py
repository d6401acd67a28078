#!/opt/stream-knn/bin/python
"""The image's `stream-knn`: the usual command, on the code that was compiled with the image.

Numba reuses a kernel only on exactly the CPU that it was compiled for, and only from a folder
that it can write. So this names a class of CPUs in place of the host's, and links the image's
kernels into a writable folder. Both must happen before Numba is imported.
"""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from llvmlite.binding import get_host_cpu_features

KERNELS = Path(sys.prefix, "kernels")
AVX2 = "x86-64-v3"
AVX2_FEATURES = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")


def cpu_class() -> str:
    """LLVM's name for the class of this CPU. On 64-bit Arm, "generic" includes NEON."""
    features = get_host_cpu_features()
    return AVX2 if all(map(features.get, AVX2_FEATURES)) else "generic"


def compile_for(cpu: str) -> None:
    """The name implies the features, but kernels look for AVX2 among those that are listed."""
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="+avx2" if cpu == AVX2 else "")


def link_kernels(source: Path, cache: Path) -> None:
    for file in source.rglob("*.nb[ci]"):
        link = cache / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file)


def prepare() -> str:
    """Choose the kernels and the build of hnswlib. Returns the choice, for the log."""
    choice, cpu = os.environ.get("STREAM_KNN_KERNELS") or "prebuilt", cpu_class()
    if choice not in ("prebuilt", "native"):
        raise ValueError(f"STREAM_KNN_KERNELS is {choice!r}; use prebuilt or native")
    sys.path.insert(0, str(Path(sys.prefix, cpu)))  # hnswlib, if there is a build for the class
    if choice == "native":
        return "kernels: native to this CPU"
    if not (KERNELS / cpu).is_dir():
        return f"kernels: native to this CPU, as the image has none for its class ({cpu})"
    cache = Path(os.environ["NUMBA_CACHE_DIR"])
    try:
        link_kernels(KERNELS / cpu, cache)
    except OSError as error:
        raise ValueError(f"NUMBA_CACHE_DIR {cache} must be writable: {error.strerror}") from None
    compile_for(cpu)
    return f"kernels: prebuilt for {cpu}; STREAM_KNN_KERNELS=native compiles for this very CPU"


def launch() -> None:
    from stream_knn.cli import main
    from stream_knn.cli.logs import set_up_logging

    set_up_logging(as_json=os.environ.get("STREAM_KNN_LOG_FORMAT") == "json")
    log = logging.getLogger("stream_knn.image")
    try:
        choice = prepare()
    except ValueError as error:
        log.error("%s", error)
        sys.exit(2)
    if sys.argv[1:2] in (["run"], ["replay"]):
        log.info("%s", choice)
    main()


if __name__ == "__main__":
    launch()
