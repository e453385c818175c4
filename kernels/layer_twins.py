"""The PyTorch twins of norm.py, rope.py and activation.py, where the shapes are given.

With one token in a step, a PyTorch call costs more than its arithmetic, so these make few.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    # On a CPU, torch.rms_norm is a longer chain of calls than this one.
    length = torch.linalg.vector_norm(total, dim=1, keepdim=True, dtype=torch.float32)
    scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[1]).rsqrt_()
    return (total * scale).mul_(weight).to(x.dtype), total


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
    turned = (qkv * cos).addcmul_(qkv.roll(head_dim // 2, 2), sin).to(qkv.dtype)
    q, k, _ = turned.split_with_sizes(heads, 1)
    keys.index_put_((slots // block_size, slots % block_size), k)
    values.flatten(0, 1).index_copy_(0, slots, qkv[:, -num_kv_heads:])
    return q.contiguous()


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)
