"""The threads that an engine keeps for its kernels. Only `numba` has any: cpu/thread_pool.py."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    """None at all, as for PyTorch and Triton."""

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """function(*args), with its kernels on these threads."""
        return function(*args)

    def close(self) -> None:
        """End them."""


def load_threads(backend: str, num_ranks: int = 1) -> Threads:
    if backend == "numba":
        from nanoserve.kernels.cpu.thread_pool import Pool

        return Pool(num_ranks)
    return Threads()
