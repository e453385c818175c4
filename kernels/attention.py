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
    second kernel merges their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 16


class Plan(NamedTuple):
    """How a step is cut into tiles. Made once, used by every layer."""

    tile_seqs: Tensor  # [num_tiles]: each tile's sequence
    tile_numbers: Tensor  # [num_tiles]: each tile's place among that sequence's tiles
    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor
    tile_rows: int
    tile_columns: int
    num_splits: int


def describe_chip(device: torch.device) -> tuple[int, int]:
    """Major compute capability and number of multiprocessors. The interpreter counts as one."""
    if device.type != "cuda":
        return 9, 1
    chip = torch.cuda.get_device_properties(device)
    return chip.major, chip.multi_processor_count


def plan_attention(
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_query_len: int,
    query_shape: tuple[int, int, int],
    keys: Tensor,
) -> Plan:
    """Choose the tiles from shapes alone: to read a length on the host is to wait for the GPU."""
    num_tokens, num_heads, head_dim = query_shape
    num_kv_heads = keys.shape[2]
    num_seqs = len(seq_lens)
    group = num_heads // num_kv_heads
    capability, processors = describe_chip(keys.device)

    # A fixed table, because autotuning would stall in mid-run. Tensor cores need 16 rows, and
    # Hopper's faster ones 64. Without them (fp32, a T4), operands crowd shared memory.
    prompt_rows = 128 if head_dim <= 128 else 64
    tile_columns = 64 if head_dim <= 128 else 32
    if capability < 8 or keys.dtype == torch.float32:
        prompt_rows = 32
        tile_columns //= 2
    tile_rows = max(16, triton.next_power_of_2(group))
    if max_query_len * group <= tile_rows:  # decode: one tile holds a whole sequence's queries
        num_tiles = num_seqs
        splits_to_fill_the_chip = 4 * processors // (num_tiles * num_kv_heads)
        num_splits = max(1, min(MAX_SPLITS, splits_to_fill_the_chip))
    else:
        tile_rows = max(tile_rows, prompt_rows)
        num_tiles = (num_tokens - num_seqs) // (tile_rows // group) + num_seqs  # an upper bound
        num_splits = 1

    tokens_per_tile = tile_rows // group
    counts = (query_starts.diff() - 1) // tokens_per_tile + 1  # [num_seqs]: tiles in each
    ends = counts.cumsum(0)
    # Backwards, because a prompt's last tile has the longest walk and should start first.
    tiles = torch.arange(num_tiles - 1, -1, -1, device=keys.device)
    tile_seqs = torch.searchsorted(ends, tiles, right=True).clamp(max=num_seqs - 1)
    tile_numbers = tiles - (ends - counts)[tile_seqs]
    return Plan(
        tile_seqs=tile_seqs.int(),
        tile_numbers=tile_numbers.int(),
        query_starts=query_starts,
        seq_lens=seq_lens,
        block_table=block_table,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        num_splits=num_splits,
    )


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> Tensor:
    """Causal attention of each query over its sequence, whose K and V are already in the cache."""
    num_tokens, num_heads, head_dim = query.shape
    _, block_size, num_kv_heads, _ = keys.shape
    dims = max(16, triton.next_power_of_2(head_dim))
    scale = math.log2(math.e) / math.sqrt(head_dim)  # in base 2: exp2 is one instruction
    out = torch.empty_like(query)
    parts = out  # with one split, its part is the whole result
    log_sums = None
    if plan.num_splits > 1:
        log_sums = query.new_empty(num_tokens, num_heads, plan.num_splits, dtype=torch.float32)
        parts = log_sums.new_empty(num_tokens, num_heads, plan.num_splits, head_dim)
    grid = len(plan.tile_seqs) * num_kv_heads, plan.num_splits
    _attention_kernel[grid](
        query, keys, values, parts, log_sums,
        plan.tile_seqs, plan.tile_numbers, plan.query_starts, plan.seq_lens,
        plan.block_table, plan.block_table.stride(0), scale,
        KV_HEADS=num_kv_heads, GROUP=num_heads // num_kv_heads, HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size, ROWS=plan.tile_rows, COLUMNS=plan.tile_columns, DIMS=dims,
        num_warps=8 if plan.tile_rows * dims > 8192 else 4, num_stages=3,
    )  # fmt: skip
    if log_sums is not None:
        _merge_kernel[(num_tokens * num_heads,)](
            parts, log_sums, out, plan.num_splits, HEAD_DIM=head_dim, SPLITS=MAX_SPLITS, DIMS=dims
        )
    return out


@triton.jit(do_not_specialize=["table_width"])
def _attention_kernel(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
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
    query_start = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - query_start
    first = tl.load(tile_numbers + tile) * (ROWS // GROUP)  # the tile's first query
    last = tl.minimum(first + ROWS // GROUP, query_len)  # one past its last
    if first >= query_len:  # the grid is an upper bound
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    tokens = first + rows // GROUP  # [ROWS]
    heads = ((query_start + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP  # [ROWS]
    in_head = (dims < HEAD_DIM)[None, :]
    in_tile = (tokens < last)[:, None] & in_head
    q = tl.load(query + heads[:, None] * HEAD_DIM + dims, mask=in_tile, other=0.0)  # [ROWS, DIMS]

    num_cached = tl.load(seq_lens + seq) - query_len
    share = tl.cdiv(num_cached + last, num_splits * COLUMNS) * COLUMNS
    stop = tl.minimum((split + 1) * share, num_cached + last)

    # The online softmax. `peak` starts finite so that a row that sees nothing gives 0, not NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DIMS], tl.float32)
    for start in range(split * share, stop, COLUMNS):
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
    parts = heads * num_splits + split
    tl.store(out + parts[:, None] * HEAD_DIM + dims, acc / total[:, None], mask=in_tile)
    if log_sums is not None:
        tl.store(log_sums + parts, peak + tl.log2(total), mask=tokens < last)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, num_splits: int,
    HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """Average one head's partial results, each weighted by its share of the softmax's sum."""
    head = tl.program_id(0)
    splits = tl.arange(0, SPLITS)
    dims = tl.arange(0, DIMS)
    used = splits < num_splits
    own = head * num_splits + splits  # [SPLITS]
    log_sum = tl.load(log_sums + own, mask=used, other=-float("inf"))  # [SPLITS]
    weights = tl.exp2(log_sum - tl.max(log_sum))
    mask = used[:, None] & (dims < HEAD_DIM)[None, :]
    part = tl.load(parts + own[:, None] * HEAD_DIM + dims, mask=mask, other=0.0)  # [SPLITS, DIMS]
    merged = tl.sum(part * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)
