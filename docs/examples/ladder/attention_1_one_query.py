"""Attention, rung 1: one query over contiguous keys. See docs/ladder/attention-1-one-query.md.

Shapes
    query, result  [num_heads, head_dim], in fp32; head_dim is a power of 2, and at least 16
    keys, values   [seq_len, num_kv_heads, head_dim]
"""

import math

import harness  # before Triton: without a GPU, it turns the interpreter on
import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.sizes import next_power_of_2


def attention(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    num_heads, head_dim = query.shape
    seq_len, num_kv_heads, _ = keys.shape
    group = num_heads // num_kv_heads
    scale = 1 / math.sqrt(head_dim)
    out = torch.empty_like(query)
    grid = (num_heads,)
    _attention_kernel[grid](
        query_ptr=query,
        keys_ptr=keys,
        values_ptr=values,
        out_ptr=out,
        seq_len=seq_len,
        scale=scale,
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        COLUMNS=next_power_of_2(seq_len),
    )
    return out


@triton.jit
def _attention_kernel(
    query_ptr: tl.tensor,  # [num_heads, HEAD_DIM]
    keys_ptr: tl.tensor,  # [seq_len, KV_HEADS, HEAD_DIM]
    values_ptr: tl.tensor,  # [seq_len, KV_HEADS, HEAD_DIM]
    out_ptr: tl.tensor,  # [num_heads, HEAD_DIM]
    seq_len: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,  # seq_len, rounded up to a power of 2
) -> None:
    """Store one head's result: softmax(scale * its query's dot with each key) @ values.

    The grid is (num_heads,), and each GROUP heads in a row share a KV head. One tile holds the
    whole sequence.
    """
    head = tl.program_id(0)
    kv_head = head // GROUP
    dims = tl.arange(0, HEAD_DIM)
    q = tl.load(query_ptr + head * HEAD_DIM + dims)  # [HEAD_DIM]

    positions = tl.arange(0, COLUMNS)
    in_range = positions < seq_len  # [COLUMNS]
    kv_offsets = (positions[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims
    kv_mask = in_range[:, None]
    k = tl.load(keys_ptr + kv_offsets, mask=kv_mask, other=0.0)  # [COLUMNS, HEAD_DIM]
    v = tl.load(values_ptr + kv_offsets, mask=kv_mask, other=0.0)

    scores = tl.sum(q * k, axis=1) * scale  # [COLUMNS]
    scores = tl.where(in_range, scores, -float("inf"))
    max_score = tl.max(scores)
    weights = tl.exp(scores - max_score)
    total_weight = tl.sum(weights)
    acc = tl.sum(weights[:, None] * v, axis=0)

    result = acc / total_weight  # [HEAD_DIM]
    tl.store(out_ptr + head * HEAD_DIM + dims, result)


def main() -> None:
    query, keys, values = harness.random_sequence(seq_len=100)
    expected = reference.attention(query[None], keys, values)[0]
    harness.check(attention(query, keys, values), expected)


if __name__ == "__main__":
    harness.run(main)
