"""A kernel with lab 6's contract, for test_drawings.py. Each token loads all the weights."""

import triton
import triton.language as tl


def linear_int8(x, values, scales):
    out_features, in_features = values.shape
    out = x.new_empty(len(x), out_features)
    grid = (len(x),)
    _kernel[grid](
        x_ptr=x,
        values_ptr=values,
        scales_ptr=scales,
        out_ptr=out,
        INPUTS=in_features,
        OUTPUTS=out_features,
    )
    return out


@triton.jit
def _kernel(
    x_ptr,  # [num_tokens, INPUTS]
    values_ptr,  # [OUTPUTS, INPUTS]
    scales_ptr,  # [OUTPUTS]
    out_ptr,  # [num_tokens, OUTPUTS]
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    token = tl.program_id(0)
    inputs = tl.arange(0, INPUTS)
    outputs = tl.arange(0, OUTPUTS)
    weight = tl.load(values_ptr + outputs[:, None] * INPUTS + inputs).to(tl.float32)
    sums = tl.sum(weight * tl.load(x_ptr + token * INPUTS + inputs), axis=1)
    tl.store(out_ptr + token * OUTPUTS + outputs, sums * tl.load(scales_ptr + outputs))
