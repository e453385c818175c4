"""The residual addition and the RMSNorm that follows it, in one Triton kernel.

Shapes
    x, residual and both results  [num_tokens, hidden_size]; weight [hidden_size]

Memory traffic
    Two reads and two writes of that shape. The naive add, square, mean, scale and weight make
    six reads and four writes, in five launches or more.

Tiling
    One program per token keeps the whole row in registers, in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.arguments import dense
from nanoserve.kernels.sizes import next_power_of_2


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return norm(x + residual) and x + residual. The arguments are left as they were."""
    x = dense(x, weight.dtype, weight.device)
    residual = dense(residual, weight.dtype, weight.device)
    if x.ndim != 2 or residual.shape != x.shape or weight.shape != x.shape[1:]:
        return reference.add_rms_norm(x, residual, weight, eps)  # it broadcasts, or says why not
    weight = weight.contiguous()
    num_tokens, size = x.shape
    out = torch.empty_like(x)
    total = torch.empty_like(x)
    tile = next_power_of_2(size)
    grid = (num_tokens,)
    _norm_kernel[grid](x, residual, weight, out, total, eps, SIZE=size, TILE=tile, num_warps=8)
    return out, total


@triton.jit
def _norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    eps: float, SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, TILE)
    mask = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    row += tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(total + offsets, row, mask=mask)
    row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    row *= tl.load(weight + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, row, mask=mask)
