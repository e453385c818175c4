"""The PyTorch twins of norm.py, rope.py and activation.py, where the shapes are given.

With one token in a step, a PyTorch call costs more than its arithmetic, so these make few.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.rms_norm(total, weight.shape, weight, eps), total


def rope_and_write_kv(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor,
    norm: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    """No slot may be -1 here: only CUDA graphs pad, and they use the Triton kernels."""
    _, block_size, num_kv_heads, head_dim = keys.shape
    qk, v = qkv[:, :-num_kv_heads], qkv[:, -num_kv_heads:]
    if norm is not None:
        qk = torch.rms_norm(qk, (head_dim,), None, eps)
        qk[:, :-num_kv_heads] *= norm[0]
        qk[:, -num_kv_heads:] *= norm[1]
    qk = (qk * cos).addcmul_(qk.roll(head_dim // 2, dims=2), sin).to(qkv.dtype)
    where = slots // block_size, slots % block_size
    keys.index_put_(where, qk[:, -num_kv_heads:])
    values.index_put_(where, v)
    return qk[:, :-num_kv_heads].contiguous()


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)
