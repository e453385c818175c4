"""Makes a tensor fit for a kernel, which gets only its address and trusts what lies there.

A line of PyTorch in the decoder may leave a tensor strided, transposed or expanded, or in another
shape. PyTorch's own functions take all of those, so the Triton and Numba kernels must too.
"""

import torch
from torch import Tensor


def check_type(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.dtype is not dtype or tensor.device != device:
        raise TypeError(
            f"A kernel was given a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}, "
            f"to go with {dtype} on {device}. Convert what you changed back, with .to()."
        )


def dense(
    tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: tuple[int, ...] | None = None
) -> Tensor:
    """The same values, broadcast to `shape`, with no gaps in memory. Usually the tensor itself."""
    check_type(tensor, dtype, device)
    if shape is not None and tensor.shape != shape:
        tensor = tensor.expand(shape)  # raises if it does not fit
    return tensor.contiguous()


def any_given(more: tuple, named: dict) -> bool:
    """Is a further argument in use, such as a lab adds? Numba leaves that call to the reference."""
    return any(argument is not None for argument in (*more, *named.values()))
