"""Moves a ForwardBatch to the device in one copy.

A copy costs about the same for ten bytes as for ten thousand, and a batch has a dozen tensors or
more. So they are laid end to end in one buffer, and become views of its copy on the device.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # bytes; Triton compiles a new variant of a kernel for a tensor that is off this
Batch = TypeVar("Batch")  # a ForwardBatch, or one of its parts


def upload(batch: Batch, device: torch.device) -> Batch:
    """The host does not wait for this copy."""
    if batch is None:
        return batch
    on_host = pack(batch, pinned=device.type == "cuda")
    return unpack(on_host.to(device, non_blocking=True), like=batch)


def pack(batch: Any, pinned: bool) -> Tensor:
    """The bytes of all the batch's tensors. A GPU can fetch pinned memory by itself."""
    tensors = list(_tensors_in(batch))
    size = sum(map(_room_for, tensors))
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    array = buffer.numpy()  # NumPy's small copies are quicker than PyTorch's
    start = 0
    for tensor in tensors:
        array[start : start + tensor.nbytes] = tensor.cpu().numpy().ravel().view(np.uint8)
        start += _room_for(tensor)
    return buffer


def unpack(buffer: Tensor, like: Batch) -> Batch:
    """A batch whose tensors are views of a buffer that `pack` has laid out."""
    views = []
    start = 0
    for tensor in _tensors_in(like):
        own_bytes = buffer[start : start + tensor.nbytes]
        views.append(own_bytes.view(tensor.dtype).view(tensor.shape))
        start += _room_for(tensor)
    return _with_tensors(like, iter(views))


def _room_for(tensor: Tensor) -> int:
    padding = -tensor.nbytes % ALIGNMENT
    return tensor.nbytes + padding


def _tensors_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif is_dataclass(part):
        for value in vars(part).values():
            yield from _tensors_in(value)


def _with_tensors(part: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of `part` that has these tensors, in the order of `_tensors_in`."""
    if isinstance(part, Tensor):
        return next(tensors)
    if is_dataclass(part):
        fields = {name: _with_tensors(value, tensors) for name, value in vars(part).items()}
        return replace(part, **fields)  # type: ignore[type-var]
    return part
