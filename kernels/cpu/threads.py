"""Makes a loop into a kernel that several threads run.

A launch is a number of tasks, as a Triton launch is a grid of programs. A threaded kernel does the
tasks from `start` up to `end`, which are its first two arguments. thread_pool.py has the threads,
and jobs.py shares the tasks out among them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import int64, types
from numba.core import sigutils

from nanoserve.kernels.cpu import jobs
from nanoserve.kernels.cpu.compiler import kernel
from nanoserve.kernels.cpu.machine_code import address_of, call_at
from nanoserve.kernels.cpu.tensors import Array, TensorType
from nanoserve.kernels.cpu.thread_pool import CURRENT

Kernel = Callable[..., None]


def threaded(signature: str, fewest_tasks: int = 2) -> Callable[[Kernel], Kernel]:
    """`signature` leaves out `start` and `end`, and a call gives `num_tasks` in their place.

    A call gives a tensor for each array. For a job below `fewest_tasks`, handing a share to a
    second thread would take longer than the work. After an error the whole job is run again. So a
    kernel that adds to its output may raise only where every task does, and before it writes.
    """

    def decorate(function: Kernel) -> Kernel:
        def launch(num_tasks: int, *arguments: Any) -> None:
            alone, together, addresses = _compile(function, signature)
            pool = CURRENT.pool
            if pool is not None and num_tasks >= fewest_tasks:
                pool.wake()
                if together(pool.board, *addresses, num_tasks, arguments):
                    return
            # An error cannot leave a helper, so a job that had one is run again here, to meet it.
            alone(0, num_tasks, *arguments)

        return launch

    return decorate


@cache
def _compile(function: Kernel, signature: str) -> tuple[Kernel, Callable[..., bool], list[int]]:
    """At the first call, which is warm-up's. So an engine without LoRA never waits for LoRA's."""
    listed, _ = sigutils.normalize_signature(f"({signature},)")
    own = [TensorType(kind) if isinstance(kind, types.Array) else kind for kind in listed]
    bundle = types.Tuple(own)
    alone = _compiled(function, int64, int64, *own)
    entry = _compiled(_enter, int64, types.CPointer(bundle), int64, int64)
    together = _compiled(_post, TensorType(int64[:, ::1]), int64, int64, int64, bundle)
    return alone.entry_point, together.entry_point, [_address(entry), _address(alone)]


def _compiled(function: Callable[..., Any], *argument_types: Any) -> Any:
    (compiled,) = kernel(argument_types)(function).overloads.values()
    return compiled


def _address(compiled: Any) -> int:
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _post(board: Array, entry: int, address: int, num_tasks: int, arguments: tuple) -> bool:
    """The way from Python to the board."""
    board[jobs.JOB, jobs.ENTRY] = entry
    board[jobs.JOB, jobs.KERNEL] = address
    board[jobs.JOB, jobs.ARGUMENTS] = address_of(arguments)
    return jobs.run_job(board, num_tasks)


def _enter(address: int, arguments: Any, start: int, end: int) -> None:
    """The way from the board to a kernel. The board holds only numbers, and this has the types."""
    if not call_at(address, (start, end, *arguments[0])):
        raise RuntimeError
