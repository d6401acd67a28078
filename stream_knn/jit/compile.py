"""How kernels are compiled and cached.

Kernels allocate nothing and count no references, which makes passing tuples of arrays between
them nearly free. Callers own every array.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic
from xxhash import xxh3_64_hexdigest

from stream_knn.gc_pause import gc_paused

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

types: Any = numba.types  # Numba annotates only part of it

# Offsets in bytes, fixed by the ABIs of CPython and NumPy.
_WORD: Final = np.dtype(np.intp).itemsize
_HEADER: Final = object.__basicsize__
_CLASS: Final = _HEADER - _WORD
_LENGTH: Final = _HEADER  # of a tuple
_ITEMS: Final = tuple.__basicsize__
_DIMENSIONS: Final = _HEADER + _WORD  # of an array
_DTYPE: Final = _HEADER + 5 * _WORD
_FLAGS: Final = _HEADER + 6 * _WORD
_CODE: Final = _HEADER + _WORD  # of a dtype: its kind, its character and its byte order

_TYPED_FLAGS: Final = 0x503  # writeable, aligned, and contiguous in either order
_ODD: Final = 0x5851F42D4C957F2D

_class_flags = types.ExternalFunction("PyType_GetFlags", types.uint32(types.intp))
_IS_TUPLE: Final = 1 << 26


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk.

    Numba spells out the name and fields of every named tuple on every call, which takes longer
    than a kernel needs for a few rows. So the machine code is looked up by a digest of the types.
    """
    compiled, ndarray, digest_of = _cached(function, nogil=True), id(np.ndarray), _digest
    entries: dict[int, Callable[..., Any]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal digest_of
        entry = entries.get(digest := digest_of(id(arguments), ndarray))
        if entry is None:
            with gc_paused():
                entry = compiled.compile(tuple(map(compiled.typeof_pyval, arguments)))
            entries[digest] = entry if _is_plain(arguments) else compiled
            digest_of = _digest.compile((types.intp, types.intp))
        return entry(*arguments)

    vars(call)["_numba_type_"] = numba.typeof(compiled)  # so that kernels can call it too
    return cast(F, call)


def _is_plain(value: object) -> bool:
    """Whether its digest tells all that its type depends on, as it would not for a list."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | np.floating | np.bool_ | np.int64 | np.uint64)


def _cached(function: Callable[..., Any], nogil: bool = False) -> Any:
    root = numba.config.CACHE_DIR
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Numba notices only a change to the kernel's own file, not to the files that it draws on.
    digest = source_digest(_PACKAGE, function.__module__.removeprefix("stream_knn.").split(".")[0])
    numba.config.CACHE_DIR = os.path.join(root or os.path.join(home, "stream_knn"), digest)
    try:
        return numba.njit(function, cache=True, nogil=nogil, **_OPTIONS)
    except RuntimeError:  # nowhere to write: compile in every process
        return numba.njit(function, nogil=nogil, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = root


def has_cache() -> bool:
    """Whether compiled kernels have somewhere to be kept."""
    return _digest.stats.cache_path is not None


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return _helper(function)


def inline(function: F) -> F:
    """Like `helper`, for a function too hot to pay for a call."""
    return _helper(function, forceinline=True)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A helper's code runs only as linked into kernels, and is optimized and translated there."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        """Done here as well, it would be repeated for each caller."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _HelperLibrary(codegen, self.state.func_id.func_qualname)
        return super().define_pipelines()


def _helper(function: F, **options: object) -> F:
    compiled = numba.njit(
        function, no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **options, **_OPTIONS
    )
    # Left alone, Numba compiles the function again for each constant that it is called with.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda types, named: resolve(
        tuple(map(numba.types.unliteral, types)), named
    )
    return cast(F, compiled)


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


@intrinsic  # type: ignore[untyped-decorator]
def _read(_: object, address: Any, kind: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(values[0], pointer))

    return kind.instance_type(types.intp, kind), build


@_cached
def _digest(arguments: int, ndarray: int) -> int:
    """A hash of the classes, dtypes and layouts in a tuple. Both arguments are an `id`."""
    total = 1
    for at in range(_read(arguments + _LENGTH, np.intp)):
        item = _read(arguments + _ITEMS + at * _WORD, np.intp)
        part = _read(item + _CLASS, np.intp)
        if part == ndarray:
            part = _read(_read(item + _DTYPE, np.intp) + _CODE, np.uint32) << 32
            part += _read(item + _DIMENSIONS, np.int32) << 16
            part += _read(item + _FLAGS, np.int32) & _TYPED_FLAGS
        elif _class_flags(part) & _IS_TUPLE:
            part += _digest(item, ndarray)
        total = (total ^ part ^ total >> 29) * _ODD
    return total
