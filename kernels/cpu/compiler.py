"""How a loop becomes machine code, and is kept on disk.

A kernel lists its argument types, and is compiled for those alone, before the first step. So
nothing can compile in the middle of a run. In a signature, `f4[:, ::1]` is a contiguous matrix of
4-byte floats, and `i8` is an 8-byte integer.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from nanoserve.interrupts import deferred_interrupt
from nanoserve.kernels import noise
from nanoserve.refusals import BadValue

# Sums may be reordered, which lets loops use vector instructions. Infinity and NaN keep their
# meaning, unlike with fastmath=True. And a division does not stop to check for zero.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
}
NOTICE = "Compiling the CPU kernels. This takes some seconds, and later runs skip it."


# Numba's cache notices a change to a kernel's own file, but not to what that imports.
_SOURCES = [*sorted(Path(__file__).parent.glob("[!.]*.py")), Path(noise.__file__)]
_SOURCE_TEXT = b"".join(path.read_bytes() for path in _SOURCES)

if numba.config.DISABLE_JIT:
    raise BadValue("NUMBA_DISABLE_JIT is set. To debug in plain Python, use backend='torch'.")

# Marks a function that only kernels call. It is compiled afresh for each constant that it is given.
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


def kernel(signature: str | tuple) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function now, or read it from Numba's cache."""

    def compile_now(function: Callable[..., Any]) -> Any:
        variant = f"{signature} {numba.config.BOUNDSCHECK}".encode()
        digest = hashlib.sha256(_SOURCE_TEXT + variant).hexdigest()[:8]
        function.__qualname__ = f"{function.__name__}_{digest}"  # Numba's name for its cache file
        jit = numba.njit(nogil=True, **OPTIONS)
        with deferred_interrupt():  # in LLVM's callbacks it would be lost, and corrupt the result
            try:
                compiled = jit(function)
                compiled.enable_caching()
                compiled.compile(signature)
            except (RuntimeError, OSError):  # there is no folder to write to, or the disk is full
                compiled = jit(function)
                compiled.compile(signature)
            except (EOFError, pickle.UnpicklingError):
                folder = compiled.stats.cache_path
                raise BadValue(f"Numba's cache is damaged. Delete the folder {folder}") from None
        if compiled.stats.cache_misses:
            _say_once(NOTICE)
        compiled.disable_compile()
        return compiled

    return compile_now


@cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
