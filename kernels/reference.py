"""The `torch` back end: what each kernel computes, in the plainest PyTorch.

It runs on any device and in any dtype, and is written to be read, not to be fast. The other two
back ends must give the same values. backend.py lists the shapes of the arguments.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.kernels import noise


def new_cache(shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape)


def pack(weight: Tensor) -> Tensor:
    return weight  # PyTorch multiplies by it as it is


def embed(token_ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(token_ids, table)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, lora_slots: Tensor) -> None:
    """Every token goes through every adapter's A, and keeps only its own adapter's result."""
    max_loras, lora_rank, _ = a.shape
    low_rank = F.linear(x, a.flatten(0, 1)).view(len(x), max_loras, lora_rank)
    is_own = lora_slots[:, None] == torch.arange(max_loras, device=x.device)
    low_rank = torch.where(is_own[:, :, None], low_rank, 0)
    y.addmm_(low_rank.flatten(1), b.flatten(0, 1))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale the last dimension to a root mean square of 1. In fp32, as squares overflow fp16."""
    x = x.float()
    mean_square = x.square().mean(dim=-1, keepdim=True)
    return x * torch.rsqrt(mean_square + eps) * weight


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps).to(x.dtype), total


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: dimension d of a head turns in a plane with dimension d + head_dim / 2."""
    first_half, second_half = x.chunk(2, dim=-1)
    partners = torch.cat([second_half, first_half], dim=-1)
    return x * cos + partners * sin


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
    _, block_size, num_kv_heads, _ = keys.shape
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    q, k, v = qkv.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
    if norm is not None:
        q_weight, k_weight = norm
        q = rms_norm(q, q_weight, eps)
        k = rms_norm(k, k_weight, eps)
    blocks = slot_mapping // block_size
    offsets = slot_mapping % block_size
    keys[blocks, offsets] = rotate(k, cos, sin).to(keys.dtype)
    values[blocks, offsets] = v
    return rotate(q, cos, sin).to(qkv.dtype)


class Sequence(NamedTuple):
    """Where one sequence lies in the step and in the cache."""

    queries: slice  # its tokens among the step's
    length: int  # its cached tokens plus those
    blocks: Tensor  # [its number of blocks]


def plan_attention(
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_query_len: int,
    num_prompts: int,
    query_shape: tuple[int, int, int],
    keys: Tensor,
) -> list[Sequence]:
    block_size = keys.shape[1]
    starts = query_starts.tolist()
    plan = []
    for seq, length in enumerate(seq_lens.tolist()):
        queries = slice(starts[seq], starts[seq + 1])
        blocks = block_table[seq, : math.ceil(length / block_size)]
        plan.append(Sequence(queries, length, blocks))
    return plan


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, plan: list[Sequence]) -> Tensor:
    """One sequence at a time: copy its blocks out of the cache, and attend over the copy."""
    out = torch.zeros_like(query)
    for sequence in plan:
        k = keys[sequence.blocks].flatten(0, 1)[: sequence.length]
        v = values[sequence.blocks].flatten(0, 1)[: sequence.length]
        out[sequence.queries] = attention(query[sequence.queries], k, v)
    return out


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention in one sequence, of which the queries are the last tokens."""
    num_queries, num_heads, head_dim = q.shape
    length, num_kv_heads, _ = k.shape
    group = num_heads // num_kv_heads  # this many query heads share each KV head
    k = k.repeat_interleave(group, dim=1)  # [length, num_heads, head_dim]
    v = v.repeat_interleave(group, dim=1)

    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / math.sqrt(head_dim)
    key_positions = torch.arange(length, device=q.device)
    query_positions = key_positions[length - num_queries :]
    is_future = key_positions > query_positions[:, None]  # [num_queries, length]
    weights = scores.masked_fill(is_future, -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights, v.float())


def sample(
    logits: Tensor,
    temperature: Tensor,
    min_p: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    noise_keys: Tensor,
) -> Tensor:
    tokens = logits.argmax(dim=1)
    for row, row_logits in enumerate(logits):
        if temperature[row] >= noise.GREEDY_BELOW and row_logits.max().isfinite():
            weights = filtered(row_logits, temperature[row], min_p[row], top_k[row], top_p[row])
            # The largest weight / noise is an exact draw: the Gumbel-max trick.
            tokens[row] = (weights / exponential_noise(noise_keys[row], len(weights))).argmax()
    return tokens


def filtered(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """Each token's probability relative to the likeliest one's, or 0 where a filter drops it."""
    ranked, order = logits.sort(descending=True, stable=True)  # in a tie the lower id comes first
    weights = torch.exp((ranked - ranked[0]) / temperature)
    weights[weights < min_p] = 0
    weights[int(top_k) :] = 0
    if top_p < 1:
        ranked_above = weights.cumsum(dim=0) - weights
        weights[ranked_above >= top_p * weights.sum()] = 0
    return torch.empty_like(weights).scatter(0, order, weights)


def exponential_noise(key: Tensor, vocab_size: int) -> Tensor:
    """The definition in noise.py. PyTorch has no uint32 arithmetic, so this masks int64."""
    low_32_bits = 0xFFFFFFFF
    tokens = torch.arange(vocab_size, device=key.device)
    x = (key + tokens * noise.STEP) & low_32_bits
    x = ((x ^ (x >> 16)) * noise.MIX_1) & low_32_bits
    x = ((x ^ (x >> 13)) * noise.MIX_2) & low_32_bits
    uniform = ((x >> 1).float() + 0.5) * noise.TO_UNIFORM
    return -torch.log1p(-uniform)
