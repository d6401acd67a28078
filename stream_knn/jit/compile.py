"""How kernels are compiled and cached.

A kernel allocates nothing, so Numba's reference counting is turned off with its private `_nrt`
option. That makes passing arrays between compiled functions nearly free. Callers own every array.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from xxhash import xxh3_64_hexdigest

type Plain[T] = tuple[Any, ...]
"""The named tuple `T` as a plain one, `value[:]`, which the kernel then names again.

Numba reads the names of a named tuple on every call, which takes longer than the work for a few
rows. So the kernels that run in every round take their named tuples this way.
"""

_PACKAGE = Path(__file__).parents[1]
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    root = numba.config.CACHE_DIR
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Numba notices only a change to the kernel's own file, not to the files that it draws on.
    digest = source_digest(_PACKAGE, function.__module__.removeprefix("stream_knn.").split(".")[0])
    digest += "-boundscheck" if numba.config.BOUNDSCHECK else ""
    numba.config.CACHE_DIR = os.path.join(root or os.path.join(home, "stream_knn"), digest)
    try:
        return cast(F, numba.njit(function, cache=True, nogil=True, **_OPTIONS))
    except RuntimeError:  # nowhere to write: compile in every process
        return cast(F, numba.njit(function, nogil=True, **_OPTIONS))
    finally:
        numba.config.CACHE_DIR = root


def is_cached(compiled: Any) -> bool:
    """Whether a kernel has a folder in which to keep its machine code."""
    return compiled.stats.cache_path is not None


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. Python cannot."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Like `helper`, for a function too hot to pay for a call."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))


def spliced[F: Callable[..., Any]](function: F) -> F:
    """Like `helper`, but Numba compiles it as part of its caller.

    Each level of calls optimizes all the code below it again, so this shortens the first run. It is
    for a function with one caller. If that is a loop, the function must not take `scratch`.
    """
    return cast(F, numba.njit(function, inline="always", **_OPTIONS))


def source_digest(package: Path, layer: str) -> str:
    """A hash of a layer's source, and of every layer that it imports, directly or not.

    A layer is a file or a folder directly in `package`. Going by whole layers leaves nothing out,
    however a module is imported.
    """
    layers, texts = [layer], []
    for name in layers:  # grows as imports are found
        text, mentioned = _read_layer(package, name)
        texts.append(text)
        layers += [each for each in mentioned if each not in layers]
    return xxh3_64_hexdigest(b"".join(texts))


@functools.cache
def _read_layer(package: Path, layer: str) -> tuple[bytes, list[str]]:
    paths = [*package.glob(f"{layer}.py"), *sorted(package.glob(f"{layer}/**/*.py"))]
    text = b"".join(path.read_bytes() for path in paths)
    imports = re.findall(rf"{package.name}(\.\w+| import \([^)]*| import .*)", text.decode())
    return text, sorted(set(re.findall(r"\w+", " ".join(imports))))
