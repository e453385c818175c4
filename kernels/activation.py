"""The MLP's gate, silu(gate) * up, in one Triton kernel.

Shapes
    gate_up [num_tokens, 2 * size], as the fused projection leaves it; result [num_tokens, size]

Memory traffic
    Two reads and one write of the result's size. The naive version also writes silu(gate) and
    reads it back: five in place of three.

Tiling
    One program per 1,024 columns of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.sizes import cdiv

TILE = 1024


def silu_and_mul(gate_up: Tensor) -> Tensor:
    if gate_up.ndim != 2 or gate_up.shape[1] % 2 or not gate_up.is_floating_point():
        return reference.silu_and_mul(gate_up)  # PyTorch takes it, or says why not
    gate_up = gate_up.contiguous()
    num_tokens = gate_up.shape[0]
    size = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, size)
    grid = (num_tokens, cdiv(size, TILE))
    _silu_kernel[grid](
        gate_up_ptr=gate_up,
        out_ptr=out,
        SIZE=size,
        TILE=TILE,
    )
    return out


@triton.jit
def _silu_kernel(
    gate_up_ptr: tl.tensor,  # [num_tokens, 2 * SIZE]
    out_ptr: tl.tensor,  # [num_tokens, SIZE]
    SIZE: tl.constexpr,
    TILE: tl.constexpr,  # columns for one program
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    in_row = columns < SIZE
    gate_offsets = token * 2 * SIZE + columns
    gate = tl.load(gate_up_ptr + gate_offsets, mask=in_row, other=0.0).to(tl.float32)  # [TILE]
    up = tl.load(gate_up_ptr + gate_offsets + SIZE, mask=in_row, other=0.0).to(tl.float32)
    silu = gate * tl.sigmoid(gate)
    tl.store(out_ptr + token * SIZE + columns, silu * up, mask=in_row)
