"""Runs a kernel on as many threads as PyTorch uses.

A job is a number of tasks, as a Triton launch is a grid of programs. A threaded kernel does the
tasks from `start` up to `end`, which are its first two arguments. Each thread begins with an equal
share, and then helps with the others' (work stealing). So a slow core, such as a laptop's
efficiency core, holds nobody up.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.core import cgutils, sigutils
from numba.extending import intrinsic

from nanoserve.kernels.cpu.compiler import helper, kernel
from nanoserve.kernels.cpu.tensors import CPU, Array, TensorType

NEXT, END, AT_ONCE = 0, 1, 2  # what a share holds: its next task, its end, and how many to take
FAILED = 3  # the first share also says whether any task raised an error
Kernel = Callable[..., None]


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
        # The rows are wide, so that no two lie in one cache line.
        self.shares = torch.empty(self.size, 16, dtype=torch.int64, device=CPU)
        self.lock = threading.Lock()  # Numba's `workqueue` layer aborts if two callers enter it
        self.caller = threading.local()  # Numba keeps a thread count for each calling thread

    def abandon(self) -> None:
        """A forked child has none of its parent's threads, so it does all its work itself."""
        self.size = 1


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.abandon)


def threaded(types: str, fewest_tasks: int = 2) -> Callable[[Kernel], Kernel]:
    """Make a threaded kernel. `types` leaves out `start` and `end`, and a call gives `num_tasks`.

    A call gives a tensor for each array. For a job below `fewest_tasks`, waking a second thread
    would take longer than the work.
    """

    def decorate(function: Kernel) -> Kernel:
        def launch(num_tasks: int, *arguments: Any) -> None:
            on_one_thread, on_all_threads, address = _compile(function, types)
            num_threads = 1 if num_tasks < fewest_tasks else min(torch.get_num_threads(), POOL.size)
            if num_threads == 1:
                on_one_thread(0, num_tasks, *arguments)
                return
            if getattr(POOL.caller, "num_threads", None) != num_threads:
                numba.set_num_threads(num_threads)
                POOL.caller.num_threads = num_threads
            with POOL.lock:
                is_done = on_all_threads(address, POOL.shares, num_threads, num_tasks, arguments)
            if not is_done:  # an error cannot leave its thread, so meet it again on this one
                on_one_thread(0, num_tasks, *arguments)

        return launch

    return decorate


@cache
def _compile(function: Kernel, types: str) -> tuple[Kernel, Callable[..., bool], int]:
    """At the first call, which is warm-up's. So an engine without LoRA never waits for LoRA's."""
    i8 = numba.int64
    listed, _ = sigutils.normalize_signature(f"({types},)")
    own = [TensorType(kind) if isinstance(kind, numba.types.Array) else kind for kind in listed]
    (on_one_thread,) = kernel((i8, i8, *own))(function).overloads.values()
    spread_types = i8, TensorType(i8[:, ::1]), i8, i8, numba.types.Tuple(own)
    spread = kernel(spread_types, parallel=True)(_on_each_thread)
    (on_all_threads,) = spread.overloads.values()
    address = on_one_thread.library.get_pointer_to_function(on_one_thread.fndesc.llvm_func_name)
    return on_one_thread.entry_point, on_all_threads.entry_point, address


def _on_each_thread(
    address: int, all_shares: Array, num_threads: int, num_tasks: int, arguments: tuple
) -> bool:
    """False if the kernel raised an error."""
    shares = all_shares[:num_threads]
    _share_out(shares, num_tasks)
    for thread in numba.prange(num_threads):
        while True:
            start, end = _take_tasks(shares, np.int64(thread))
            if start == end:
                break
            if not _call(address, start, end, arguments):
                shares[0, FAILED] = 1
    return shares[0, FAILED] == 0


@helper
def _share_out(shares: Array, num_tasks: int) -> None:
    num_threads = len(shares)
    shares[0, FAILED] = 0
    for owner in range(num_threads):
        shares[owner, NEXT] = num_tasks * owner // num_threads
        shares[owner, END] = num_tasks * (owner + 1) // num_threads
        shares[owner, AT_ONCE] = num_tasks // (32 * num_threads) + 1  # in up to 32 pieces


@helper
def _take_tasks(shares: Array, thread: int) -> tuple[int, int]:
    """The next few tasks of this thread's own share, or else of another's, or else none."""
    for turn in range(len(shares)):
        share = shares[(thread + turn) % len(shares)]
        if share[NEXT] < share[END]:
            start = _fetch_and_add(share[NEXT:], share[AT_ONCE])
            if start < share[END]:  # another thread may have been quicker
                return start, min(start + share[AT_ONCE], share[END])
    return 0, 0


@intrinsic
def _fetch_and_add(typing: Any, counter: Any, amount: Any) -> Any:
    """Return counter[0] and add to it, as one step: no two threads get the same number."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        address = context.make_array(counter)(context, builder, given[0]).data
        return builder.atomic_rmw("add", address, given[1], "monotonic")

    return numba.int64(counter, amount), emit


@intrinsic
def _call(typing: Any, address: Any, start: Any, end: Any, arguments: Any) -> Any:
    """Call the kernel at an address, as by its name it would be compiled again. False on error."""
    types = start, end, *arguments

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        function_type = context.call_conv.get_function_type(numba.void, types)
        function = builder.inttoptr(given[0], function_type.as_pointer())
        values = given[1], given[2], *cgutils.unpack_tuple(builder, given[3])
        status, _ = context.call_conv.call_function(builder, function, numba.void, types, values)
        return status.is_ok

    return numba.boolean(address, start, end, arguments), emit
