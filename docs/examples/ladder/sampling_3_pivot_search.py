"""Sampling, rung 3: top-k as a threshold. See docs/ladder/sampling-3-pivot-search.md.

Shapes
    logits  [num_rows, vocab_size], in fp32; every other argument and the result are [num_rows]
"""

import harness  # before Triton: without a GPU, it turns the interpreter on
import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels import noise

TILE_TOKENS = 1024
INF = tl.constexpr(float("inf"))
STEP = tl.constexpr(noise.STEP)
MIX_1 = tl.constexpr(noise.MIX_1)
MIX_2 = tl.constexpr(noise.MIX_2)
TO_UNIFORM = tl.constexpr(noise.TO_UNIFORM)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, noise_keys: Tensor) -> Tensor:
    """Every temperature must be above 0. Tokens that tie with the k-th are all kept."""
    num_rows, vocab_size = logits.shape
    out = logits.new_empty(num_rows, dtype=torch.int64)
    grid = (num_rows,)
    _sample_kernel[grid](
        logits_ptr=logits,
        temperature_ptr=temperature,
        top_k_ptr=top_k,
        noise_keys_ptr=noise_keys,
        out_ptr=out,
        VOCAB=vocab_size,
        TILE=TILE_TOKENS,
    )
    return out


@triton.jit
def _sample_kernel(
    logits_ptr: tl.tensor,  # [num_rows, VOCAB]
    temperature_ptr: tl.tensor,  # [num_rows]
    top_k_ptr: tl.tensor,  # [num_rows]
    noise_keys_ptr: tl.tensor,  # [num_rows]
    out_ptr: tl.tensor,  # [num_rows]
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,  # logits in one load
) -> None:
    """Store the token of one row that has the largest score, or in a tie the lowest id.

    The grid is (num_rows,), and a load takes at most TILE logits.
    A token's score is logit / temperature - log(noise), with `_noise` of the row's noise key.
    A token whose logit is below the row's `_kth_largest` cannot win.
    """
    row = tl.program_id(0)
    row_ptr = logits_ptr + row * VOCAB
    temperature = tl.load(temperature_ptr + row)
    top_k = tl.load(top_k_ptr + row)
    noise_key = tl.load(noise_keys_ptr + row)
    threshold = _kth_largest(row_ptr, top_k, VOCAB, TILE)

    # A lane is one column of the tile. Each keeps its largest score so far, and that token.
    lane_scores = tl.full([TILE], -INF, tl.float32)
    lane_tokens = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        logits = tl.load(row_ptr + tokens, mask=tokens < VOCAB, other=-INF)  # [TILE]
        scores = logits / temperature - tl.log(_noise(noise_key, tokens))
        is_candidate = logits >= threshold
        scores = tl.where(is_candidate, scores, -INF)
        lane_tokens = tl.where(scores > lane_scores, tokens, lane_tokens)
        lane_scores = tl.maximum(scores, lane_scores)

    is_best = lane_scores == tl.max(lane_scores)
    token = tl.min(tl.where(is_best, lane_tokens, VOCAB))  # in a tie, the lowest id
    tl.store(out_ptr + row, token)


@triton.jit
def _kth_largest(
    row_ptr: tl.tensor,  # [VOCAB]
    k: int,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The k-th largest of the row's logits, exactly, found with passes of `_compare`.

    Logits of minus infinity do not count. If fewer than k are left, it is the smallest of them.
    """
    # The range from `low` to `high` always holds the answer, and narrows to one value.
    _, low, _ = _compare(row_ptr, -INF, VOCAB, TILE)  # the smallest finite logit
    _, _, high = _compare(row_ptr, INF, VOCAB, TILE)  # the largest
    while low < high:
        middle = (low + high) / 2
        pivot = tl.where(middle < high, middle, low)  # between neighbouring floats it may round up
        count, above, below = _compare(row_ptr, pivot, VOCAB, TILE)
        if count >= k:
            low = above
        else:
            high = below
    return low


@triton.jit
def _compare(
    row_ptr: tl.tensor,  # [VOCAB]
    pivot: float,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """One pass over the row's logits, TILE at a time. Returns three numbers.

    They are how many logits exceed the pivot, the least of those (or INF), and the largest of the
    others (or -INF).
    """
    counts = tl.zeros([TILE], tl.int32)
    above = tl.full([TILE], INF, tl.float32)
    below = tl.full([TILE], -INF, tl.float32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        logits = tl.load(row_ptr + tokens, mask=tokens < VOCAB, other=-INF)  # [TILE]
        exceeds = logits > pivot
        counts += exceeds.to(tl.int32)
        above = tl.minimum(above, tl.where(exceeds, logits, INF))
        below = tl.maximum(below, tl.where(exceeds, -INF, logits))
    return tl.sum(counts), tl.min(above), tl.max(below)


@triton.jit
def _noise(noise_key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Exponential noise for each token, in fp32, from the hash that kernels/noise.py defines.

    `noise_key` is one int32, and `tokens` a tile of ids. The hash uses unsigned 32-bit integers.
    """
    x = noise_key.to(tl.uint32, bitcast=True) + tokens.to(tl.uint32) * STEP
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    uniform = ((x >> 1).to(tl.float32) + 0.5) * TO_UNIFORM  # between 0 and 1
    # In fp32, 1 - uniform loses the digits of a small number. The logarithm's series keeps them.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return tl.where(uniform < 0.01, series, -tl.log(1 - uniform))


def main() -> None:
    logits = harness.random_tensor(8, 5000)
    temperature = torch.linspace(0.5, 1.2, steps=8, device=harness.DEVICE)
    top_k = torch.tensor([1, 2, 3, 5, 20, 50, 1000, 5000], device=harness.DEVICE)
    noise_keys = harness.random_noise_keys(8)
    expected = harness.reference_sample(logits, temperature, top_k, noise_keys)
    harness.check(sample(logits, temperature, top_k, noise_keys), expected)


if __name__ == "__main__":
    harness.run(main)
