"""Paged attention in PyTorch: the twin of attention.py, and the CPU's fast path.

A prompt's pages are copied out for SDPA, and its many queries share the cost of the copy. For
decode that copy would cost more than the rest of the model, so K and V are read where they lie.
The tool is `embedding_bag`, which sums chosen rows of a table, each times a weight:

    P @ V     the rows are the context's value vectors, and the weights are the probabilities
    q @ K.T   the rows are one dimension of a page's keys, and the weights are q's components

The second needs keys stored as [num_blocks, num_kv_heads, head_dim, block_size], which
`Backend.new_cache` arranges. Contexts are laid end to end, so none is padded to the longest.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_IN_PLACE = 8  # up to this many queries, a sequence (decode, drafts) is not worth copying


class Bags(NamedTuple):
    """Indices for the queries that read in place. A page here is one head's look at one block."""

    page_heads: Tensor  # [num_pages]: rows of the query, seen as [num_tokens * num_heads, head_dim]
    result_rows: Tensor  # [num_tokens, num_heads]: which value bag each is; for a prompt's, any
    scale: Tensor  # []: as a Python number it would be converted in every layer
    key_bags: tuple[Tensor, Tensor]  # rows [num_pages * head_dim], and where each bag starts
    value_bags: tuple[Tensor, Tensor]  # rows [num_pages * block_size], and where each bag starts
    unwritten: Tensor  # [num_pages, block_size]
    runs: list[tuple[int, int]]  # heads with equally many pages share a softmax: (heads, width)


class Plan(NamedTuple):
    """Made once a step, used by every layer."""

    bags: Bags | None
    prompts: list[tuple[slice, Tensor, int, Tensor | None]]  # queries, blocks, length and mask


def plan_attention(
    query_starts: Tensor, seq_lens: Tensor, block_table: Tensor,
    max_query_len: int, query: Tensor, keys: Tensor,
) -> Plan:  # fmt: skip
    (_, num_heads, head_dim), (_, block_size, num_kv_heads, _) = query.shape, keys.shape
    query_lens = query_starts.diff()
    prompts = []
    for seq in (query_lens > MAX_IN_PLACE).nonzero().flatten().tolist():
        start, count, length = int(query_starts[seq]), int(query_lens[seq]), int(seq_lens[seq])
        blocks, mask = block_table[seq, : -(-length // block_size)], None
        if count < length:  # SDPA's `is_causal` is right only for queries that start at position 0
            mask = query.new_full((count, length), -torch.inf).triu_(length - count + 1)
        prompts.append((slice(start, start + count), blocks, length, mask))
    if len(prompts) == len(seq_lens):
        return Plan(None, prompts)

    seqs, places, _ = _spread(query_lens * (query_lens <= MAX_IN_PLACE) * num_heads)
    lengths, order = ((seq_lens - query_lens)[seqs] + places // num_heads + 1).sort(stable=True)
    seqs, heads = seqs[order], (query_starts[seqs] * num_heads + places)[order]
    counts = (lengths - 1) // block_size + 1
    owners, pages, starts = _spread(counts)  # [num_pages]
    blocks = block_table[seqs[owners], pages][:, None]
    kv_heads = (heads % num_heads // (num_heads // num_kv_heads))[owners, None]
    dims, offsets = (torch.arange(n, device=keys.device) for n in (head_dim, block_size))
    key_rows = ((blocks * num_kv_heads + kv_heads) * head_dim + dims).flatten()
    key_bags = key_rows, torch.arange(0, len(key_rows), head_dim, device=keys.device)
    unwritten = offsets >= (lengths[owners] - pages * block_size)[:, None]
    # An unwritten slot may hold NaN, and 0 * NaN is NaN. So point it at its page's first slot.
    value_rows = (blocks * block_size + offsets * ~unwritten) * num_kv_heads + kv_heads
    value_bags = value_rows.flatten(), starts * block_size
    widths, sizes = (counts * block_size).unique_consecutive(return_counts=True)
    runs = list(zip(sizes.tolist(), widths.tolist()))
    result_rows = heads.new_zeros(len(query), num_heads)
    result_rows.view(-1)[heads] = torch.arange(len(heads), device=keys.device)
    scale = query.new_tensor(head_dim**-0.5)
    bags = Bags(heads[owners], result_rows, scale, key_bags, value_bags, unwritten, runs)
    return Plan(bags, prompts)


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> Tensor:
    out = _attend_in_place(query, keys, values, plan.bags) if plan.bags else torch.empty_like(query)
    for queries, blocks, length, mask in plan.prompts:
        q = query[queries].transpose(0, 1)[None]  # q, k and v are [1, heads, tokens, head_dim]
        pages = (cache.index_select(0, blocks).flatten(0, 1) for cache in (keys, values))
        k, v = (x[:length].transpose(0, 1)[None] for x in pages)
        q = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        out[queries] = q[0].transpose(0, 1)
    return out


def _attend_in_place(query: Tensor, keys: Tensor, values: Tensor, bags: Bags) -> Tensor:
    _, block_size, _, head_dim = keys.shape
    key_table, value_table = keys.permute(0, 2, 3, 1).view(-1, block_size), values.flatten(0, 2)
    q = (query * bags.scale).flatten(0, 1).index_select(0, bags.page_heads)  # [num_pages, head_dim]
    scores = torch.embedding_bag(key_table, *bags.key_bags, per_sample_weights=q.view(-1))[0]
    scores.masked_fill_(bags.unwritten, -torch.inf)  # [num_pages, block_size]
    start = 0
    for count, width in bags.runs:
        run = scores.as_strided((count, width), (width, 1), start)
        torch.softmax(run, 1, out=run)
        start += count * width
    sums = torch.embedding_bag(value_table, *bags.value_bags, per_sample_weights=scores.view(-1))[0]
    return torch.embedding(sums, bags.result_rows)


def _spread(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Counts [2, 3] give owners [0, 0, 1, 1, 1], places [0, 1, 0, 1, 2] and starts [0, 2]."""
    owners, starts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    return owners, torch.arange(len(owners), device=counts.device) - starts[owners], starts
