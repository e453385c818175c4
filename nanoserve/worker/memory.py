"""The device's memory: how much is free, how much a piece of work needs, and giving it back."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nanoserve.options.engine_config import EngineConfig
from nanoserve.refusals import BadValue
from nanoserve.worker import host_memory

# The most that a CPU offers beside the weights. Pages of the cache cost nothing until written.
CPU_MEMORY = 4 * 2**30
# The most that it offers of what is free. The rest is for full steps, which warm-up skips on a CPU.
CPU_SHARE = 0.75


def available(device: torch.device, share: float, used: int) -> int:
    """The bytes left of `share` of the device, of which we have taken `used` already."""
    if device.type != "cuda":
        return int(min(share * CPU_MEMORY, CPU_SHARE * host_memory.free_bytes(used)))
    free, total = torch.cuda.mem_get_info(device)
    return min(int(share * total) - used, free)  # a trainer may hold some of our share


def ways_to_a_larger_cache(config: EngineConfig, used: int) -> str:
    """For an error: why `available` gave no more, and which option gives back which memory."""
    if config.num_kv_blocks is not None:
        return "Raise num_kv_blocks."
    share = config.gpu_memory_utilization
    device = torch.device(config.device)
    held_back = available(device, share=1.0, used=used) - available(device, share, used)
    advice = "Too little is free, so free some memory, as by close() on another LLM"
    if held_back > 0:
        advice = f"Raise gpu_memory_utilization, which holds back {held_back / 2**20:,.0f} MiB"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        advice += f". CUDA and other programs hold {(total - free - used) / 2**20:,.0f} MiB"
    return (
        f"{advice}. A lower max_num_batched_tokens shrinks the activations, a lower max_num_seqs "
        "the logits and sampler, and a smaller model the weights."
    )


def peak_of(work: Callable[[], Any], device: torch.device) -> int:
    """The most bytes that `work` holds at once."""
    if device.type != "cuda":
        with Tracker() as tracker:
            work()
        return tracker.peak
    # Reserved bytes, not allocated ones: what the allocator cannot reuse is lost to the cache too.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_reserved(device) - before


def empty_cache(device: torch.device) -> None:
    """Freed memory stays with its allocator, PyTorch's or glibc's, until it is asked for."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


@contextmanager
def advice_on_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # only a GPU raises the more precise OutOfMemoryError
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise BadValue(
                "Out of memory. Lower num_kv_blocks, max_num_seqs or max_num_batched_tokens, take "
                f"a smaller model, or close() another LLM on this device. {error}"
            ) from None
        raise


class Tracker(TorchFunctionMode):
    """Counts the tensors that are made under it, as the CPU's allocator keeps no statistics."""

    def __init__(self) -> None:
        self.sizes: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # by live storage
        self.peak = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
        outputs = result if isinstance(result, tuple) else [result]
        for output in outputs:
            if not isinstance(output, torch.Tensor):
                continue
            storage = output.untyped_storage()
            if storage not in given:  # or else the output is only a view
                self.sizes[storage] = storage.nbytes()
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result
