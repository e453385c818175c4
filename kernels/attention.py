"""Paged grouped-query attention: one Triton kernel for prefill, chunks, drafts and decode.

Shapes
    query, result  [num_tokens, num_heads, head_dim], the step's sequences laid end to end
    keys, values   [num_blocks, block_size, num_kv_heads, head_dim], one layer of the cache

Memory traffic
    The naive version copies a sequence's pages out, repeats them for each of the `group` query
    heads that share them, and stores the scores: K and V move more than 2 * group times. Here
    they are read in place, once per tile, and the scores never leave registers. A decoding
    sequence is one tile per KV head, so it moves the least that is possible.

Tiling
    A tile's rows are (query token, query head) pairs of one sequence and one KV head. It walks
    the context in steps of COLUMNS positions, whatever the block size, with an online softmax.
    When too few tiles exist to fill the GPU, several programs share each walk (split-KV), and a
    second kernel merges their results. attention_plan.py chooses the tiles.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.attention_plan import MAX_SPLITS, Plan
from nanoserve.kernels.sizes import next_power_of_2


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> Tensor:
    """Causal attention of each query over its sequence, whose K and V are already in the cache."""
    _, num_heads, head_dim = query.shape
    _, block_size, num_kv_heads, _ = keys.shape
    group = num_heads // num_kv_heads
    dims = max(16, next_power_of_2(head_dim))
    scale = math.log2(math.e) / math.sqrt(head_dim)  # in base 2: exp2 is one instruction
    out = torch.empty_like(query)
    for tile_seqs, tile_numbers, tile_rows, num_splits, num_stages in plan.launches:
        num_tiles = tile_seqs.shape[0]
        tile_tokens = tile_rows // group
        parts = None
        log_sums = None
        if num_splits > 1:
            shape = num_tiles, tile_tokens, num_heads, num_splits
            log_sums = query.new_empty(shape, dtype=torch.float32)
            parts = log_sums.new_empty((*shape, head_dim))
        _attention_kernel[num_tiles * num_kv_heads, num_splits](
            query, keys, values, out, parts, log_sums,
            tile_seqs, tile_numbers, plan.query_starts, plan.seq_lens,
            plan.block_table, plan.block_table.stride(0), scale,
            KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=head_dim, BLOCK_SIZE=block_size,
            ROWS=tile_rows, COLUMNS=plan.tile_columns, DIMS=dims,
            num_warps=8 if tile_rows * dims > 8192 else 4, num_stages=num_stages,
        )  # fmt: skip
        if num_splits > 1:
            _merge_kernel[num_tiles, min(tile_tokens, plan.max_query_len), num_heads](
                parts, log_sums, out, tile_seqs, plan.query_starts, num_splits,
                TOKENS=tile_tokens, HEADS=num_heads, HEAD_DIM=head_dim,
                SPLITS=MAX_SPLITS, DIMS=dims,
            )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_width"])
def _attention_kernel(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    out: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    tile_seqs: tl.tensor, tile_numbers: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor,
    block_table: tl.tensor, table_width: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that start together take one tile's KV heads, which are neighbours in memory.
    tile = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    seq = tl.load(tile_seqs + tile)
    if seq < 0:  # the grid is an upper bound
        return
    query_start = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - query_start
    first = tl.load(tile_numbers + tile) * (ROWS // GROUP)  # the tile's first query
    last = tl.minimum(first + ROWS // GROUP, query_len)  # one past its last

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    tokens = first + rows // GROUP  # [ROWS]
    token_heads = ((query_start + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    in_head = (dims < HEAD_DIM)[None, :]
    in_tile = (tokens < last)[:, None] & in_head  # [ROWS, DIMS], as is q
    q = tl.load(query + token_heads[:, None] * HEAD_DIM + dims, mask=in_tile, other=0.0)

    num_cached = tl.load(seq_lens + seq) - query_len
    per_split = tl.cdiv(num_cached + last, num_splits * COLUMNS) * COLUMNS
    stop = tl.minimum((split + 1) * per_split, num_cached + last)

    # The online softmax. `peak` starts finite so that a row that sees nothing gives 0, not NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DIMS], tl.float32)
    for start in range(split * per_split, stop, COLUMNS):
        positions = start + tl.arange(0, COLUMNS)
        written = positions < stop  # later slots may hold anything, NaN too
        entries = block_table + seq * table_width + positions // BLOCK_SIZE
        blocks = tl.load(entries, mask=written, other=0).to(tl.int64)  # a layer can exceed 2**31
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE  # [COLUMNS]
        offsets = (slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims
        k = tl.load(keys + offsets, mask=written[:, None] & in_head, other=0.0)  # [COLUMNS, DIMS]
        v = tl.load(values + offsets, mask=written[:, None] & in_head, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale  # [ROWS, COLUMNS]
        visible = positions[None, :] <= (num_cached + tokens)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)  # earlier sums were relative to the old peak
        total = total * shrink + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    if parts is None:
        tl.store(out + token_heads[:, None] * HEAD_DIM + dims, acc / total[:, None], mask=in_tile)
    else:  # only a decode is split, and it has one tile
        tile_heads = ((tile * (ROWS // GROUP) + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP
        own = tile_heads * num_splits + split
        tl.store(parts + own[:, None] * HEAD_DIM + dims, acc / total[:, None], mask=in_tile)
        tl.store(log_sums + own, peak + tl.log2(total), mask=tokens < last)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    tile_seqs: tl.tensor, query_starts: tl.tensor, num_splits: int,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """Average one head's partial results, each weighted by its share of the softmax's sum."""
    tile = tl.program_id(0)
    tile_token = tl.program_id(1)
    head = tl.program_id(2)
    seq = tl.load(tile_seqs + tile)
    if seq < 0:
        return
    token = tl.load(query_starts + seq) + tile_token
    if token >= tl.load(query_starts + seq + 1):  # this sequence has fewer drafts than others
        return

    splits = tl.arange(0, SPLITS)
    dims = tl.arange(0, DIMS)
    used = splits < num_splits
    own = ((tile * TOKENS + tile_token) * HEADS + head) * num_splits + splits  # [SPLITS]
    log_sum = tl.load(log_sums + own, mask=used, other=-float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    mask = used[:, None] & (dims < HEAD_DIM)[None, :]
    part = tl.load(parts + own[:, None] * HEAD_DIM + dims, mask=mask, other=0.0)  # [SPLITS, DIMS]
    merged = tl.sum(part * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)
