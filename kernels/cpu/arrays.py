"""NumPy arrays that share their memory with tensors.

With one token in a step, a PyTorch call costs more than the arithmetic that it does. An array is
cheaper to make, and Numba takes it as it is.
"""

import math

import numpy as np
import torch
from torch import Tensor

LARGE = 2**16  # elements


def from_tensor(tensor: Tensor) -> np.ndarray:
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def empty(*shape: int) -> np.ndarray:
    """A large array comes from PyTorch, which aligns it to a cache line and lets warm-up see it."""
    if math.prod(shape) < LARGE:
        return np.empty(shape, np.float32)
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
