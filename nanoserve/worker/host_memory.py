"""How much more of the machine's memory this process may take, in a container or outside one."""

import math
import os
import re
import sys

import torch

from nanoserve import control_groups


def free_bytes(weight_bytes: int) -> float:
    """For this rank. Windows is not asked, and counts as having no limit."""
    if sys.platform == "win32":
        return math.inf
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = min([installed, *container_limits()])
    held = size_in("proc/self/status", "VmRSS", default=weight_bytes)  # macOS has no /proc
    unclaimed = size_in("proc/meminfo", "MemAvailable", default=installed)  # by any process
    num_ranks = ranks_on_this_machine()
    return max(0, min(limit / num_ranks - held, unclaimed / num_ranks))


def container_limits() -> list[int]:
    """Linux kills a process whose control group, or any group above that, goes over its limit."""
    limits = control_groups.limits(control_groups.V2, "memory.max")
    limits += control_groups.limits("memory", "memory.limit_in_bytes")
    return [num_bytes for (num_bytes,) in limits]


def ranks_on_this_machine() -> int:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", torch.distributed.get_world_size()))


def size_in(file: str, field: str, default: int) -> int:
    """The bytes in a line such as "VmRSS:  2048 kB"."""
    match = re.search(rf"{field}:\s*(\d+) kB", control_groups.read(file))
    return 1024 * int(match[1]) if match else default
