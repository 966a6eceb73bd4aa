"""Loads the compiled CPU kernels, whose source is in the checkout's `native` folder."""

import ctypes
import functools
import pathlib
from typing import NamedTuple

import jax

TARGET = "jaxq_product"
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_vnni", "neon")
_PATH = pathlib.Path(__file__).with_name("native_kernels.so")


class Library(NamedTuple):
    """This machine's instruction sets, with the best last, or why there are none."""

    instruction_sets: tuple[str, ...] = ()
    missing: str | None = None


@functools.cache
def library() -> Library:
    fix = "install a C++17 compiler (g++ or clang++), then jaxq again with --no-cache-dir"
    if not _PATH.exists():
        return Library(missing=f"jaxq was built without its native kernels; {fix}")
    try:
        compiled = ctypes.CDLL(str(_PATH))
        # Before the back end starts, a handler that XLA rejects would keep it from starting.
        jax.local_devices(backend="cpu")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(compiled.jaxq_product), "cpu")
    except (OSError, RuntimeError) as error:
        return Library(missing=f"its library does not load ({error}); {fix}")
    return Library(tuple(n for i, n in enumerate(INSTRUCTION_SETS) if compiled.jaxq_supports(i)))
