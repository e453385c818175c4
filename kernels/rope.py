"""All that lies between the QKV projection and attention, in one Triton kernel: Qwen3's norm of
each head, the rotary embedding, and the write of K and V into the paged cache.

Shapes
    qkv           [num_tokens, num_heads + 2 * num_kv_heads, head_dim]
    cos, sin      [num_tokens, 1, head_dim], fp32; the first half of sin is negated
    slot_mapping  [num_tokens]: block * block_size + offset, or -1 for a graph's padding
    keys, values  [num_blocks, block_size, num_kv_heads, head_dim]
    norm          [2, head_dim], the weights for q and for k; or None
    result        [num_tokens, num_heads, head_dim], the rotated queries

Memory traffic
    qkv is read once and written once. The naive version makes a tensor each for the swapped
    halves, two products and their sum, and then copies k again: about five times as much.

Tiling
    One program per token and KV head takes that head's group of queries, its key and its value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.arguments import dense
from nanoserve.kernels.sizes import next_power_of_2


def rope_and_write_kv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slot_mapping: Tensor,
    keys: Tensor,
    values: Tensor,
    norm: Tensor | None,
    eps: float,
) -> Tensor:
    dtype, device = keys.dtype, keys.device
    num_blocks, block_size, num_kv_heads, head_dim = keys.shape
    num_tokens, num_all_heads, _ = qkv.shape
    group, left_over = divmod(num_all_heads - 2 * num_kv_heads, num_kv_heads)
    if group < 1 or left_over or qkv.shape[2] != head_dim or values.shape != keys.shape:
        raise ValueError(f"qkv {qkv.shape} does not fit keys {keys.shape}, values {values.shape}.")
    qkv = dense(qkv, dtype, device)
    cos = dense(cos, torch.float32, device, shape=(num_tokens, 1, head_dim))
    sin = dense(sin, torch.float32, device, shape=(num_tokens, 1, head_dim))
    slot_mapping = dense(slot_mapping, torch.int64, device, shape=(num_tokens,))
    if norm is not None:
        norm = dense(norm, dtype, device, shape=(2, head_dim))
    dense_keys = dense(keys, dtype, device)
    dense_values = dense(values, dtype, device)

    query = qkv.new_empty(num_tokens, group * num_kv_heads, head_dim)
    _rope_kernel[num_tokens, num_kv_heads](
        qkv, cos, sin, slot_mapping, query, dense_keys, dense_values, norm, eps,
        num_blocks * block_size, KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=head_dim,
        ROWS=next_power_of_2(group + 2), DIMS=next_power_of_2(head_dim), num_warps=2,
    )  # fmt: skip
    if dense_keys is not keys or dense_values is not values:  # the kernel wrote into copies
        keys.copy_(dense_keys)
        values.copy_(dense_values)
    return query


@triton.jit(do_not_specialize=["num_slots"])
def _rope_kernel(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, slot_mapping: tl.tensor,
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, norm: tl.tensor, eps: float,
    num_slots: int, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    # The tile is [ROWS, DIMS]. Its rows are the group's queries, then the key, then the value.
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    # In qkv, GROUP * KV_HEADS queries come first. So row GROUP lands on this head's key, and the
    # next row on its value.
    heads = tl.where(rows < GROUP, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    source = qkv + (token * KV_HEADS * (GROUP + 2) + heads) * HEAD_DIM
    in_head = dims < HEAD_DIM
    mask = in_head & (rows < GROUP + 2)
    partners = (dims + HEAD_DIM // 2) % HEAD_DIM  # dimension d turns in a plane with its partner
    raw = tl.load(source + dims, mask=mask, other=0.0)
    x = raw.to(tl.float32)
    y = tl.load(source + partners, mask=mask, other=0.0).to(tl.float32)

    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / HEAD_DIM + eps)
        weight = norm + tl.where(rows < GROUP, 0, HEAD_DIM)
        x *= scale * tl.load(weight + dims, mask=mask, other=0.0).to(tl.float32)
        y *= scale * tl.load(weight + partners, mask=mask, other=0.0).to(tl.float32)
    x *= tl.load(cos + token * HEAD_DIM + dims, mask=in_head, other=0.0)
    x += y * tl.load(sin + token * HEAD_DIM + dims, mask=in_head, other=0.0)

    target = query + (token * KV_HEADS * GROUP + heads) * HEAD_DIM + dims
    tl.store(target, x, mask=in_head & (rows < GROUP))
    slot = tl.load(slot_mapping + token).to(tl.int64)
    if (slot >= 0) & (slot < num_slots):
        offsets = tl.broadcast_to((slot * KV_HEADS + kv_head) * HEAD_DIM + dims, ROWS, DIMS)
        tl.store(keys + offsets, x, mask=in_head & (rows == GROUP))
        tl.store(values + offsets, raw, mask=in_head & (rows == GROUP + 1))
