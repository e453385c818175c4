"""A kernel with lab 5's contract, for test_drawings.py. It takes only sizes that fit one tile."""

import triton
import triton.language as tl


def add_lora(y, x, a, b, lora_slots):
    _, rank, in_features = a.shape
    grid = (len(x),)
    _kernel[grid](
        y_ptr=y,
        x_ptr=x,
        a_ptr=a,
        b_ptr=b,
        lora_slots_ptr=lora_slots,
        RANK=rank,
        INPUTS=in_features,
        OUTPUTS=y.shape[1],
    )


@triton.jit
def _kernel(
    y_ptr,  # [num_tokens, OUTPUTS]
    x_ptr,  # [num_tokens, INPUTS]
    a_ptr,  # [max_loras, RANK, INPUTS]
    b_ptr,  # [max_loras, RANK, OUTPUTS]
    lora_slots_ptr,  # [num_tokens]
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    token = tl.program_id(0)
    slot = tl.load(lora_slots_ptr + token)
    if slot < 0:
        return
    rows = slot * RANK + tl.arange(0, RANK)[:, None]
    inputs = tl.arange(0, INPUTS)
    outputs = tl.arange(0, OUTPUTS)
    products = tl.load(a_ptr + rows * INPUTS + inputs) * tl.load(x_ptr + token * INPUTS + inputs)
    low_rank = tl.sum(products, axis=1, keep_dims=True)
    change = tl.sum(low_rank * tl.load(b_ptr + rows * OUTPUTS + outputs), axis=0)
    y_offsets = token * OUTPUTS + outputs
    tl.store(y_ptr + y_offsets, tl.load(y_ptr + y_offsets) + change)
