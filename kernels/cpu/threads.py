"""Runs a kernel on as many threads as PyTorch uses.

A threaded kernel's first two arguments are its thread's number and the number of threads. Like a
Triton program with its `program_id`, it works out from them which part of the job is its own.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

from nanoserve.kernels.cpu.compiler import helper, kernel


class Pool:
    """Numba's threads. A process has only one set of them, which all its engines share."""

    def __init__(self) -> None:
        # Starting the threads changes two settings that are the user's, so put those back.
        torch_threads = torch.get_num_threads()
        start_method = multiprocessing.get_start_method(allow_none=True)
        numba.get_num_threads()  # starts them
        multiprocessing.set_start_method(start_method, force=True)
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        self.size = numba.config.NUMBA_NUM_THREADS
        self.lock = threading.Lock()  # Numba's `workqueue` layer aborts if two callers enter it
        self.caller = threading.local()  # Numba keeps a thread count for each calling thread

    def resize(self, num_threads: int) -> None:
        if getattr(self.caller, "num_threads", None) != num_threads:
            numba.set_num_threads(num_threads)
            self.caller.num_threads = num_threads

    def abandon(self) -> None:
        """A forked child has none of its parent's threads, so it does all its work itself."""
        self.size = 1


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.abandon)


def threaded(types: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a threaded kernel. Its types, and calls to it, leave out its first two arguments."""

    def compile_now(function: Callable[..., None]) -> Callable[..., None]:
        on_one_thread = kernel(f"void(i8, i8, {types})")(function)
        on_all_threads = kernel(f"void(i8, i8, Tuple(({types})))", parallel=True)(_on_each_thread)
        (compiled,) = on_one_thread.overloads.values()
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

        def launch(*arguments: Any, is_small: bool = False) -> None:
            num_threads = 1 if is_small else min(torch.get_num_threads(), POOL.size)
            if num_threads == 1:
                on_one_thread(0, 1, *arguments)
                return
            POOL.resize(num_threads)
            with POOL.lock:
                on_all_threads(address, num_threads, arguments)

        return launch

    return compile_now


def _on_each_thread(address: int, num_threads: int, arguments: tuple[Any, ...]) -> None:
    for thread in numba.prange(num_threads):
        _call(address, numba.int64(thread), num_threads, arguments)


@intrinsic
def _call(typing: Any, address: Any, thread: Any, num_threads: Any, arguments: Any) -> Any:
    """Call the kernel at an address. Called by its name, it would be compiled all over again."""
    types = thread, num_threads, *arguments

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        function_type = context.call_conv.get_function_type(numba.void, types)
        function = builder.inttoptr(given[0], function_type.as_pointer())
        values = given[1], given[2], *cgutils.unpack_tuple(builder, given[3])
        status, _ = context.call_conv.call_function(builder, function, numba.void, types, values)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)

    return numba.void(address, thread, num_threads, arguments), emit


@helper
def share(count: int, thread: int, num_threads: int) -> tuple[int, int]:
    """Where this thread's part of `count` items starts and ends."""
    return count * thread // num_threads, count * (thread + 1) // num_threads
