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
    grid = num_tokens, cdiv(size, TILE)
    _silu_kernel[grid](gate_up, out, SIZE=size, TILE=TILE)
    return out


@triton.jit
def _silu_kernel(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    gates = x + token * 2 * SIZE + columns
    gate = tl.load(gates, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gates + SIZE, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, gate * tl.sigmoid(gate) * up, mask=mask)
