"""The PyTorch twins of norm.py, rope.py and activation.py, where the shapes are given.

With one token in a step, a PyTorch call costs more than its arithmetic, so these make few.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """rms(total) is hypot(|total|, sqrt(size * eps)) / sqrt(size). torch.rms_norm takes longer."""
    total, size = x + residual, x.shape[1]
    zero, floor = _scalars(x.device, 0.0, (size * eps) ** 0.5)
    length = torch.linalg.vector_norm(total, 2, 1, True, dtype=torch.float32).hypot_(floor)
    return zero.addcmul(total / length, weight, value=size**0.5).type_as(x), total


@functools.cache
def _scalars(device: torch.device, *values: float) -> tuple[Tensor, ...]:
    return torch.tensor(values, device=device).unbind()


def rope_and_write_kv(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor,
    norm: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    """No slot may be -1 here: only CUDA graphs pad, and they use the Triton kernels."""
    _, block_size, num_kv_heads, head_dim = keys.shape
    heads = qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads
    if norm is not None:
        q, k, v = qkv.split_with_sizes(heads, 1)
        q, k = (torch.rms_norm(x, (head_dim,), weight, eps) for x, weight in zip((q, k), norm))
        qkv = torch.cat([q, k, v], dim=1)
    # V is turned too, and that is thrown away: it is cheaper than cutting it off first.
    turned = (qkv * cos).addcmul_(qkv.roll(head_dim // 2, 2), sin).type_as(qkv)
    q, k, _ = turned.split_with_sizes(heads, 1)
    places = slots.floor_divide(block_size), slots.remainder(block_size)
    keys.index_put_(places, k)
    values.index_put_(places, qkv.narrow(1, -num_kv_heads, num_kv_heads))
    return q.contiguous()


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.split_with_sizes([gate_up.shape[1] // 2] * 2, 1)
    return F.silu(gate).mul_(up)
