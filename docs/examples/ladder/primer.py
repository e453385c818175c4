"""Two first Triton kernels: a norm, and a matrix product. docs/ladder/primer.md explains them.

python docs/examples/ladder/primer.py
"""

import harness  # before Triton: without a GPU, it turns the interpreter on
import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.sizes import cdiv, next_power_of_2


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row of x, which is [num_tokens, size], to a root mean square of 1."""
    num_tokens, size = x.shape
    out = torch.empty_like(x)
    grid = (num_tokens,)  # one program for each row
    _norm_kernel[grid](
        x_ptr=x,
        weight_ptr=weight,
        out_ptr=out,
        eps=eps,
        SIZE=size,
        TILE=next_power_of_2(size),
    )
    return out


@triton.jit
def _norm_kernel(
    x_ptr: tl.tensor,  # [num_tokens, SIZE]
    weight_ptr: tl.tensor,  # [SIZE]
    out_ptr: tl.tensor,  # [num_tokens, SIZE]
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,  # SIZE, rounded up to a power of 2
) -> None:
    """Store one row of the result: that row of x, over its root mean square, times the weight.

    The grid is (num_tokens,). `eps` is added to the mean square before its root is taken.
    """
    token = tl.program_id(0)
    columns = tl.arange(0, TILE)  # [TILE]
    in_row = columns < SIZE
    offsets = token * SIZE + columns
    row = tl.load(x_ptr + offsets, mask=in_row, other=0.0)  # [TILE]
    weight = tl.load(weight_ptr + columns, mask=in_row, other=0.0)

    mean_square = tl.sum(row * row) / SIZE  # one number
    normed = row / tl.sqrt(mean_square + eps)
    tl.store(out_ptr + offsets, normed * weight, mask=in_row)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for a small weight whose two sizes are powers of 2, and at least 16."""
    num_tokens, in_features = x.shape
    out_features, _ = weight.shape
    out = x.new_empty(num_tokens, out_features)
    tile_rows = 16
    grid = (cdiv(num_tokens, tile_rows),)  # one program for each 16 rows
    _linear_kernel[grid](
        x_ptr=x,
        weight_ptr=weight,
        out_ptr=out,
        num_tokens=num_tokens,
        INPUTS=in_features,
        OUTPUTS=out_features,
        ROWS=tile_rows,
    )
    return out


@triton.jit
def _linear_kernel(
    x_ptr: tl.tensor,  # [num_tokens, INPUTS]
    weight_ptr: tl.tensor,  # [OUTPUTS, INPUTS]
    out_ptr: tl.tensor,  # [num_tokens, OUTPUTS]
    num_tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,  # tokens in a tile
) -> None:
    """Store ROWS rows of x @ weight.T, or fewer where the tokens end.

    The grid has a program for each ROWS tokens. All three constants are powers of 2.
    """
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # [ROWS]
    inputs = tl.arange(0, INPUTS)
    outputs = tl.arange(0, OUTPUTS)
    in_tile = (tokens < num_tokens)[:, None]  # [ROWS, 1]
    x_offsets = tokens[:, None] * INPUTS + inputs
    x_tile = tl.load(x_ptr + x_offsets, mask=in_tile, other=0.0)  # [ROWS, INPUTS]
    w_offsets = outputs[:, None] * INPUTS + inputs
    w_tile = tl.load(weight_ptr + w_offsets)  # [OUTPUTS, INPUTS]

    product = tl.dot(x_tile, tl.trans(w_tile), input_precision="ieee")  # [ROWS, OUTPUTS]
    tl.store(out_ptr + tokens[:, None] * OUTPUTS + outputs, product, mask=in_tile)


def main() -> None:
    x = harness.random_tensor(3, 6)
    weight = harness.random_tensor(6, seed=1)
    harness.check(rms_norm(x, weight, eps=1e-6), reference.rms_norm(x, weight, eps=1e-6))

    x = harness.random_tensor(40, 32)
    weight = harness.random_tensor(16, 32, seed=1)
    harness.check(linear(x, weight), reference.linear(x, weight))


if __name__ == "__main__":
    harness.run(main)
