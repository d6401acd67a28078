"""How kernels are compiled and cached.

Kernels allocate nothing and count no references, which makes passing tuples of arrays between
them nearly free. Callers own every array.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from xxhash import xxh3_64_hexdigest

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    root = numba.config.CACHE_DIR
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Numba notices only a change to the kernel's own file, not to the files that it draws on.
    sources = sorted(_sources(function.__module__) | _sources(__name__))
    digest = xxh3_64_hexdigest("".join(sources).encode())
    numba.config.CACHE_DIR = os.path.join(root or os.path.join(home, "stream_knn"), digest)
    try:
        return cast(F, numba.njit(function, cache=True, nogil=True, **_OPTIONS))
    except RuntimeError:  # nowhere to write: compile in every process
        return cast(F, numba.njit(function, nogil=True, **_OPTIONS))
    finally:
        numba.config.CACHE_DIR = root


def inner(function: F) -> F:
    """Compile a function that only kernels call."""
    return _helper(function)


def inline(function: F) -> F:
    """Like `inner`, for a function too hot to pay for a call."""
    return _helper(function, forceinline=True)


def _helper(function: F, **options: object) -> F:
    compiled = numba.njit(function, no_cpython_wrapper=True, **options, **_OPTIONS)
    # Left alone, Numba compiles the function again for each constant that it is called with.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda types, named: resolve(
        tuple(map(numba.types.unliteral, types)), named
    )
    return cast(F, compiled)


@functools.cache
def _sources(module: str) -> frozenset[str]:
    """The text of a module, and of the package's modules that it imports in turn."""
    path = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    if not path.is_file():
        return frozenset()
    text = path.read_text(encoding="utf-8")
    imports = re.findall(r"^from (stream_knn\.[\w.]+) import", text, flags=re.MULTILINE)
    return frozenset([text]).union(*map(_sources, imports))
