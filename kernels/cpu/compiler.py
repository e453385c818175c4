"""How a loop becomes machine code, is kept on disk, and is shared out among threads.

A kernel lists its argument types, and is compiled for those alone when its file is imported. So
nothing can compile in the middle of a step. In a signature, `f4[:, ::1]` is a contiguous matrix of
4-byte floats, and `i8` is an 8-byte integer.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from nanoserve.kernels import noise
from nanoserve.kernels.interrupts import deferred_interrupt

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
    raise ValueError("NUMBA_DISABLE_JIT is set. To debug in plain Python, use backend='torch'.")


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It is compiled as a part of them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(
        function
    )


def kernel(signature: str, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function now, or read it from Numba's cache."""

    def compile_now(function: Callable[..., Any]) -> Any:
        variant = f"{signature} {numba.config.BOUNDSCHECK}".encode()
        digest = hashlib.sha256(_SOURCE_TEXT + variant).hexdigest()[:8]
        function.__qualname__ = f"{function.__name__}_{digest}"  # Numba's name for its cache file
        jit = numba.njit(parallel=parallel, nogil=True, **OPTIONS)
        with deferred_interrupt():  # in LLVM's callbacks it would be lost, and corrupt the result
            try:
                compiled = jit(function)
                compiled.enable_caching()
                compiled.compile(signature)
            except (RuntimeError, OSError):  # there is no folder to write to, or the disk is full
                compiled = jit(function)
                compiled.compile(signature)
        compiled.disable_compile()
        return compiled

    return compile_now


class _Notice(event.Listener):
    shown = False

    def on_start(self, _: event.Event) -> None:
        if not self.shown:
            print(NOTICE, file=sys.stderr, flush=True)
            self.shown = True

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def notice_if_compiling() -> Iterator[None]:
    with event.install_listener("numba:compile", _Notice()):
        yield
