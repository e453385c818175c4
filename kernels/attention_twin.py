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

    heads: Tensor  # [num_bags]: rows of the query, seen as [num_tokens * num_heads, head_dim]
    page_counts: Tensor  # [num_bags]
    page_bags: Tensor  # [num_pages]: which bag each page belongs to
    page_heads: Tensor  # [num_pages]
    key_rows: Tensor  # [num_pages, head_dim]
    unwritten: Tensor  # [num_pages, block_size]
    value_rows: Tensor  # [num_pages * block_size]
    value_starts: Tensor  # [num_bags]


class Plan(NamedTuple):
    """Made once a step, used by every layer."""

    bags: Bags | None
    prompts: list[tuple[slice, Tensor, int]]  # its queries, its blocks, its length


def plan_attention(
    query_starts: Tensor, seq_lens: Tensor, block_table: Tensor,
    max_query_len: int, query: Tensor, keys: Tensor,
) -> Plan:  # fmt: skip
    (_, num_heads, head_dim), (_, block_size, num_kv_heads, _) = query.shape, keys.shape
    query_lens = query_starts.diff()
    prompts = []
    for seq in (query_lens > MAX_IN_PLACE).nonzero().flatten().tolist():
        length, queries = int(seq_lens[seq]), slice(*query_starts[seq : seq + 2].tolist())
        prompts.append((queries, block_table[seq, : -(-length // block_size)], length))
    if len(prompts) == len(seq_lens):
        return Plan(None, prompts)

    seqs, places, _ = _spread(query_lens * (query_lens <= MAX_IN_PLACE) * num_heads)  # [num_bags]
    heads = query_starts[seqs] * num_heads + places
    lengths = (seq_lens - query_lens)[seqs] + places // num_heads + 1
    counts = (lengths - 1) // block_size + 1
    bags, pages, starts = _spread(counts)  # [num_pages]
    blocks = block_table[seqs[bags], pages][:, None]
    kv_heads = (heads % num_heads // (num_heads // num_kv_heads))[bags, None]
    dims, offsets = (torch.arange(n, device=keys.device) for n in (head_dim, block_size))
    key_rows = (blocks * num_kv_heads + kv_heads) * head_dim + dims
    unwritten = offsets >= (lengths[bags] - pages * block_size)[:, None]
    # An unwritten slot may hold NaN, and 0 * NaN is NaN. So point it at its page's first slot.
    value_rows = (blocks * block_size + offsets * ~unwritten) * num_kv_heads + kv_heads
    value_bags = value_rows.flatten(), starts * block_size
    return Plan(Bags(heads, counts, bags, heads[bags], key_rows, unwritten, *value_bags), prompts)


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> Tensor:
    out = torch.empty_like(query)
    if plan.bags is not None:
        result = _attend_in_place(query.flatten(0, 1), keys, values, plan.bags)
        out.flatten(0, 1).index_copy_(0, plan.bags.heads, result)
    for queries, blocks, length in plan.prompts:
        # Each is [1, heads, tokens, head_dim].
        q = query[queries].transpose(0, 1)[None]
        k, v = (c[blocks].flatten(0, 1)[:length].transpose(0, 1)[None] for c in (keys, values))
        num_cached = length - q.shape[2]
        # `is_causal` skips the hidden half, but is right only when queries start at position 0.
        mask = (
            q.new_full((q.shape[2], length), -torch.inf).triu_(num_cached + 1)
            if num_cached
            else None
        )
        result = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=not num_cached, enable_gqa=True
        )
        out[queries] = result[0].transpose(0, 1)
    return out


def _attend_in_place(query: Tensor, keys: Tensor, values: Tensor, bags: Bags) -> Tensor:
    _, block_size, _, head_dim = keys.shape
    key_table = keys.permute(0, 2, 3, 1).view(-1, block_size)
    q = (query * head_dim**-0.5).index_select(0, bags.page_heads)  # [num_pages, head_dim]
    scores = F.embedding_bag(bags.key_rows, key_table, mode="sum", per_sample_weights=q).float()
    scores.masked_fill_(bags.unwritten, -torch.inf)  # [num_pages, block_size]

    # A softmax over each bag's pages.
    peaks = torch.segment_reduce(scores.amax(1), "max", lengths=bags.page_counts, unsafe=True)
    weights = scores.sub_(peaks.index_select(0, bags.page_bags)[:, None]).exp_()
    totals = torch.segment_reduce(weights.sum(1), "sum", lengths=bags.page_counts, unsafe=True)
    weights = weights.div_(totals.index_select(0, bags.page_bags)[:, None]).to(values.dtype)
    return F.embedding_bag(
        bags.value_rows, values.view(-1, head_dim), bags.value_starts,
        mode="sum", per_sample_weights=weights.view(-1),
    )  # fmt: skip


def _spread(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Counts [2, 3] give owners [0, 0, 1, 1, 1], places [0, 1, 0, 1, 2] and starts [0, 2]."""
    owners, starts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    return owners, torch.arange(len(owners), device=counts.device) - starts[owners], starts
