"""A plan and a kernel with lab 4's contract, for test_drawings.py. They take one sequence."""

import triton
import triton.language as tl


def plan_attention(
    query_starts, seq_lens, block_table, max_query_len, num_prompts, query_shape, keys, width=None
):
    return block_table, int(seq_lens[0]), width


def paged_attention(query, keys, values, plan):
    num_tokens, num_heads, head_dim = query.shape
    _, block_size, num_kv_heads, _ = keys.shape
    block_table, seq_len, width = plan
    out = query.new_empty(query.shape)
    grid = (num_tokens, num_heads)
    _kernel[grid](
        query_ptr=query,
        keys_ptr=keys,
        values_ptr=values,
        out_ptr=out,
        block_table_ptr=block_table,
        num_cached=seq_len - num_tokens,
        width=width,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
    )
    return out


@triton.jit
def _kernel(
    query_ptr,  # [num_tokens, HEADS, HEAD_DIM]
    keys_ptr,  # [num_blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM]
    values_ptr,  # [num_blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM]
    out_ptr,  # [num_tokens, HEADS, HEAD_DIM]
    block_table_ptr,  # [1, the sequence's number of blocks]
    num_cached,
    width,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    token = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, HEAD_DIM)
    query_offsets = (token * HEADS + head) * HEAD_DIM + dims
    distances = tl.arange(0, 64)
    positions = num_cached + token - distances
    visible = (positions >= 0) & (distances < width)
    loaded = visible
    blocks = tl.load(block_table_ptr + positions // BLOCK_SIZE, mask=loaded, other=0)
    slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
    kv_offsets = (slots[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM + dims
    k = tl.load(keys_ptr + kv_offsets, mask=loaded[:, None], other=0.0)
    v = tl.load(values_ptr + kv_offsets, mask=loaded[:, None], other=0.0)
    scores = tl.sum(tl.load(query_ptr + query_offsets) * k, axis=1) / HEAD_DIM**0.5
    weights = tl.where(visible, tl.exp(scores), 0.0)
    result = tl.sum(weights[:, None] * v, axis=0) / tl.sum(weights)
    tl.store(out_ptr + query_offsets, result)
