"""Moves a ForwardBatch to the device in one copy, which the host need not wait for.

A copy costs about the same for ten bytes as for ten thousand, and a batch has a dozen tensors or
more. So they are laid end to end in one buffer, and become views of its copy on the device.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoserve.runner.forward_batch import ForwardBatch

ALIGNMENT = 16  # bytes; Triton compiles a new variant of a kernel for a tensor that is off this


def upload(batch: ForwardBatch, device: torch.device) -> ForwardBatch:
    tensors = list(_tensors_in(batch))
    starts = []
    size = 0
    for tensor in tensors:
        starts.append(size)
        size += tensor.nbytes
        size += -size % ALIGNMENT

    on_host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host_bytes = on_host.numpy()  # NumPy's small copies are quicker than PyTorch's
    for start, tensor in zip(starts, tensors):
        host_bytes[start : start + tensor.nbytes] = tensor.numpy().ravel().view(np.uint8)
    on_device = on_host.to(device, non_blocking=True)

    views = []
    for start, tensor in zip(starts, tensors):
        own_bytes = on_device[start : start + tensor.nbytes]
        views.append(own_bytes.view(tensor.dtype).view(tensor.shape))
    return _with_tensors(batch, iter(views))


def _tensors_in(part: Any) -> Iterator[Tensor]:
    for value in vars(part).values():
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors_in(value)


def _with_tensors(part: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of `part` that has these tensors, in the order of `_tensors_in`."""
    fields = dict(vars(part))
    for name, value in fields.items():
        if isinstance(value, Tensor):
            fields[name] = next(tensors)
        elif is_dataclass(value):
            fields[name] = _with_tensors(value, tensors)
    return type(part)(**fields)
