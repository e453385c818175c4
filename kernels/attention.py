"""Paged grouped-query attention: one Triton kernel for prefill, chunks, drafts and decode.

Shapes
    query, result  [num_tokens, num_heads, head_dim], the step's sequences laid end to end
    keys, values   [num_blocks, block_size, num_kv_heads, head_dim], one layer of the cache

Memory traffic
    The naive version copies a sequence's pages out, repeats them for each of the `group` query
    heads that share them, and stores the scores: K and V move more than 2 * group times. Here
    they are read in place, once per tile, and the scores never leave registers. A decode's tiles
    walk different parts of its context, so it moves the least that is possible.

Tiling
    One program per tile and KV head. Its rows are (query token, query head) pairs of one sequence.
    It walks the context in steps of COLUMNS positions, whatever the block size, with an online
    softmax. A prompt's tiles have different queries. A decode's tiles all have the same ones and
    share the walk (split-KV), and a second kernel merges their results. attention_plan.py says
    how many tiles each sequence gets.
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
    query, keys, values = plan.fit(query, keys, values)
    _, num_heads, head_dim = query.shape
    _, block_size, num_kv_heads, _ = keys.shape
    group = num_heads // num_kv_heads
    dims = max(16, next_power_of_2(head_dim))
    scale = math.log2(math.e) / math.sqrt(head_dim)  # in base 2: exp2 is one instruction
    out = torch.empty_like(query)
    for tile_seqs, tile_starts, tile_rows, num_stages, is_decode in plan.launches:
        num_tiles = tile_seqs.shape[0]
        parts = None
        log_sums = None
        if is_decode:
            shape = num_tiles, plan.longest_decode, num_heads
            log_sums = query.new_empty(shape, dtype=torch.float32)
            parts = log_sums.new_empty((*shape, head_dim))
        _attention_kernel[(num_tiles * num_kv_heads,)](
            query, keys, values, out, parts, log_sums,
            tile_seqs, tile_starts, plan.query_starts, plan.seq_lens,
            plan.block_table, plan.block_table.stride(0), plan.longest_decode, scale,
            KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=head_dim, BLOCK_SIZE=block_size,
            ROWS=tile_rows, COLUMNS=plan.tile_columns, DIMS=dims,
            num_warps=8 if tile_rows * dims > 8192 else 4, num_stages=num_stages,
        )  # fmt: skip
        if is_decode:
            _merge_kernel[plan.seq_lens.shape[0], num_heads](
                parts, log_sums, out, tile_starts, plan.query_starts, plan.longest_decode,
                HEADS=num_heads, HEAD_DIM=head_dim, SPLITS=MAX_SPLITS, DIMS=dims,
            )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_width", "longest_decode"])
def _attention_kernel(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    out: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    tile_seqs: tl.tensor, tile_starts: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor,
    block_table: tl.tensor, table_width: int, longest_decode: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that start together take one tile's KV heads, which are neighbours in memory.
    tile = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    seq = tl.load(tile_seqs + tile)
    if seq < 0:  # the grid is an upper bound
        return
    tile_start = tl.load(tile_starts + seq)
    tile_stop = tl.load(tile_starts + seq + 1)
    if parts is None:  # a prompt, backwards: its last queries have the longest walk, so start first
        first = (tile_stop - 1 - tile) * (ROWS // GROUP)  # the tile's first query
        split = 0
        num_splits = 1
    else:  # a decode
        first = 0
        split = tile - tile_start
        num_splits = tile_stop - tile_start
    query_start = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - query_start
    last = tl.minimum(first + ROWS // GROUP, query_len)  # one past the tile's last query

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
    else:
        own = ((tile * longest_decode + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP
        tl.store(parts + own[:, None] * HEAD_DIM + dims, acc / total[:, None], mask=in_tile)
        tl.store(log_sums + own, peak + tl.log2(total), mask=tokens < last)


@triton.jit(do_not_specialize=["longest_decode"])
def _merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    tile_starts: tl.tensor, query_starts: tl.tensor, longest_decode: int,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """Average one head's partial results, each weighted by its share of the softmax's sum."""
    seq = tl.program_id(0)
    head = tl.program_id(1)
    tile_start = tl.load(tile_starts + seq)
    tile_stop = tl.load(tile_starts + seq + 1)
    if tile_start == tile_stop:  # a prompt, or a graph's padding
        return
    query_start = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - query_start

    tiles = tile_start + tl.arange(0, SPLITS)
    dims = tl.arange(0, DIMS)
    used = tiles < tile_stop
    in_head = dims < HEAD_DIM
    in_parts = used[:, None] & in_head[None, :]  # [SPLITS, DIMS]
    for token in range(query_len):
        own = (tiles * longest_decode + token) * HEADS + head  # [SPLITS]
        log_sum = tl.load(log_sums + own, mask=used, other=-float("inf"))
        weights = tl.exp2(log_sum - tl.max(log_sum))
        part = tl.load(parts + own[:, None] * HEAD_DIM + dims, mask=in_parts, other=0.0)
        merged = tl.sum(part * weights[:, None], axis=0) / tl.sum(weights)
        token_head = (query_start + token) * HEADS + head
        tl.store(out + token_head * HEAD_DIM + dims, merged, mask=in_head)
