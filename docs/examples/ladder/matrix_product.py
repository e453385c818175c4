"""A matrix product of any size, a tile at a time. See docs/ladder/matrix-product.md.

Shapes
    x       [num_tokens, in_features], in fp32, with any strides
    weight  [out_features, in_features], likewise
    result  [num_tokens, out_features], contiguous
"""

import harness  # before Triton: without a GPU, it turns the interpreter on
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.sizes import cdiv

# Small, so that a picture of small matrices shows several tiles.
TILE_TOKENS = 16
TILE_OUTPUTS = 16
TILE_INPUTS = 16
NUM_WARPS = 4


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    num_tokens, in_features = x.shape
    out_features, _ = weight.shape
    out = x.new_empty(num_tokens, out_features)
    grid = (cdiv(num_tokens, TILE_TOKENS), cdiv(out_features, TILE_OUTPUTS))
    _linear_kernel[grid](
        x_ptr=x,
        weight_ptr=weight,
        out_ptr=out,
        num_tokens=num_tokens,
        in_features=in_features,
        out_features=out_features,
        x_token_stride=x.stride(0),
        x_input_stride=x.stride(1),
        w_output_stride=weight.stride(0),
        w_input_stride=weight.stride(1),
        TOKENS=TILE_TOKENS,
        OUTPUTS=TILE_OUTPUTS,
        INPUTS=TILE_INPUTS,
        num_warps=NUM_WARPS,
    )
    return out


@triton.jit
def _linear_kernel(
    x_ptr: tl.tensor,  # [num_tokens, in_features]
    weight_ptr: tl.tensor,  # [out_features, in_features]
    out_ptr: tl.tensor,  # [num_tokens, out_features]
    num_tokens: int,
    in_features: int,
    out_features: int,
    x_token_stride: int,
    x_input_stride: int,
    w_output_stride: int,
    w_input_stride: int,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Store one [TOKENS, OUTPUTS] tile of x @ weight.T, cut short where the result ends.

    The grid's first axis counts tiles of tokens, and its second tiles of outputs. A load takes at
    most INPUTS inputs of each row. No tile need divide its size. x and the weight have the strides
    that are given, in elements, and the result is contiguous.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_token = tokens < num_tokens  # [TOKENS]
    is_output = outputs < out_features  # [OUTPUTS]

    acc = tl.zeros([TOKENS, OUTPUTS], tl.float32)  # the sums over the inputs so far
    for start in range(0, in_features, INPUTS):
        inputs = start + tl.arange(0, INPUTS)
        is_input = inputs < in_features  # [INPUTS]
        x_offsets = tokens[:, None] * x_token_stride + inputs * x_input_stride
        w_offsets = outputs[:, None] * w_output_stride + inputs * w_input_stride
        x_tile = tl.load(x_ptr + x_offsets, mask=is_token[:, None] & is_input, other=0.0)
        w_tile = tl.load(weight_ptr + w_offsets, mask=is_output[:, None] & is_input, other=0.0)
        acc += tl.dot(x_tile, tl.trans(w_tile), input_precision="ieee")  # [TOKENS, OUTPUTS]

    out_offsets = tokens[:, None] * out_features + outputs
    tl.store(out_ptr + out_offsets, acc, mask=is_token[:, None] & is_output)


def main() -> None:
    x = harness.random_tensor(40, 70)[:, :50]  # a view, with a gap after each row
    weight = harness.random_tensor(50, 24, seed=1).T  # a view, in which columns are contiguous
    harness.check(linear(x, weight), reference.linear(x, weight))


if __name__ == "__main__":
    harness.run(main)
