"""An engine's helper threads: how many there are, and when they start, sleep and end.

The thread that runs a step does tasks too, so a pool of four threads has three helpers. They are
ordinary Python threads, which spend their waking time in jobs.py, without the GIL.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch

from nanoserve import control_groups
from nanoserve.interrupts import deferred_interrupt
from nanoserve.kernels.backend_threads import Result, Threads
from nanoserve.kernels.cpu import jobs
from nanoserve.kernels.cpu.tensors import CPU

# PyTorch's threads come from two libraries, OpenMP and MKL, though not every build has both. These
# functions act on the calling thread. `torch.set_num_threads` would act on new threads as well.
_TORCH = ctypes.CDLL(torch._C.__file__)
if sys.platform == "win32":  # which does not look for a name in the libraries that a library uses
    with suppress(OSError):
        _TORCH = ctypes.CDLL("libiomp5md")
_set_openmp_threads = getattr(_TORCH, "omp_set_num_threads", lambda count: 0)
_set_mkl_threads = getattr(_TORCH, "MKL_Set_Num_Threads_Local", lambda count: 0)


class Pool(Threads):
    def __init__(self, num_ranks: int = 1) -> None:
        self.quotas = [max(1, quota // num_ranks) for quota in container_quotas()]
        self.helpers: list[threading.Thread] = []
        self.started_for: tuple | None = None

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """function(*args), with its kernels on the pool and its PyTorch on this thread alone.

        PyTorch's threads keep their cores for milliseconds after any work, which would leave our
        helpers none. This is no context manager, as Ctrl-C can make one of those skip its exit.
        """
        torch_threads = torch.get_num_threads()
        self._start(num_wanted=torch_threads)
        outer_pool = CURRENT.pool
        mkl_threads = 0  # its default
        try:
            CURRENT.pool = self
            mkl_threads = _set_mkl_threads(1)
            _set_openmp_threads(1)
            return function(*args)
        finally:
            CURRENT.pool = outer_pool
            try:
                _set_openmp_threads(torch_threads)
            finally:  # Ctrl-C can come after any call
                _set_mkl_threads(mkl_threads)

    def _start(self, num_wanted: int) -> None:
        """Start the helpers, unless the right ones are running.

        They are not after a fork, which leaves the child none, or once the cores have changed.
        """
        cores = allowed_cores()
        num_threads = min(num_wanted, len(cores), *self.quotas)
        needs = os.getpid(), cores, num_threads
        if needs == self.started_for:
            return
        with deferred_interrupt():
            self.close()
            shape = num_threads + 1, jobs.ROW_LENGTH
            self.board = torch.zeros(shape, dtype=torch.int64, device=CPU)
            self.sleepers: list[int] = []
            self.alarm: SimpleQueue[bool] = SimpleQueue()  # True wakes a helper, and False ends one
            for thread in range(1, num_threads):
                helper = threading.Thread(target=self._help, args=[thread], daemon=True)
                helper.start()
                self.helpers.append(helper)
            self.started_for = needs

    def _help(self, thread: int) -> None:
        is_needed = True
        while is_needed:
            jobs.help_until_idle(self.board.numpy(), thread)
            self.sleepers.append(thread)
            is_needed = self.alarm.get()

    def wake(self) -> None:
        """It does not wait for them. One that falls asleep just now is woken by the next launch."""
        while self.sleepers:
            self.alarm.put(True)  # first, so that Ctrl-C cannot leave one asleep and unlisted
            self.sleepers.pop()

    def close(self) -> None:
        self.started_for = None
        for _ in self.helpers:
            self.board.numpy()[: jobs.JOB, jobs.IS_DISMISSED] = True
            self.alarm.put(False)
        # The collector may close an engine anywhere: on a helper, or under a lock that one needs.
        for helper in self.helpers:
            if helper is not threading.current_thread():
                helper.join(timeout=5)
        self.helpers = []


class Current(threading.local):
    pool: Pool | None = None  # with none, a kernel runs on the calling thread alone


CURRENT = Current()


def allowed_cores() -> set[int]:
    """The calling thread's affinity, which `taskset` sets. macOS and Windows do not tell it."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def container_quotas() -> list[int]:
    """In whole cores. Linux stops all the threads of a group that has used up its time."""
    limits = control_groups.limits(control_groups.V2, "cpu.max")
    limits += control_groups.limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [quota // period for quota, period in limits]
