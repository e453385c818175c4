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
    new_residual = torch.empty_like(x)
    grid = (num_tokens,)
    _norm_kernel[grid](
        x_ptr=x,
        residual_ptr=residual,
        weight_ptr=weight,
        out_ptr=out,
        new_residual_ptr=new_residual,
        eps=eps,
        SIZE=size,
        TILE=next_power_of_2(size),
        num_warps=8,
    )
    return out, new_residual


@triton.jit
def _norm_kernel(
    x_ptr: tl.tensor,  # [num_tokens, SIZE]
    residual_ptr: tl.tensor,  # [num_tokens, SIZE]
    weight_ptr: tl.tensor,  # [SIZE]
    out_ptr: tl.tensor,  # [num_tokens, SIZE]
    new_residual_ptr: tl.tensor,  # [num_tokens, SIZE]
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,  # SIZE, rounded up to a power of 2
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    in_row = columns < SIZE
    offsets = token * SIZE + columns
    row = tl.load(x_ptr + offsets, mask=in_row, other=0.0).to(tl.float32)  # [TILE]
    row += tl.load(residual_ptr + offsets, mask=in_row, other=0.0).to(tl.float32)
    tl.store(new_residual_ptr + offsets, row, mask=in_row)

    mean_square = tl.sum(row * row) / SIZE
    normed = row * tl.rsqrt(mean_square + eps)
    weight = tl.load(weight_ptr + columns, mask=in_row, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, normed * weight, mask=in_row)
