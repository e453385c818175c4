"""Sampling, rung 1: the token with the largest logit. See docs/ladder/sampling-1-argmax.md.

Shapes
    logits  [num_rows, vocab_size], in fp32; every other argument and the result are [num_rows]
"""

import harness  # before Triton: without a GPU, it turns the interpreter on
import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_TOKENS = 1024
INF = tl.constexpr(float("inf"))


def sample(logits: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    out = logits.new_empty(num_rows, dtype=torch.int64)
    grid = (num_rows,)
    _sample_kernel[grid](
        logits_ptr=logits,
        out_ptr=out,
        VOCAB=vocab_size,
        TILE=TILE_TOKENS,
    )
    return out


@triton.jit
def _sample_kernel(
    logits_ptr: tl.tensor,  # [num_rows, VOCAB]
    out_ptr: tl.tensor,  # [num_rows]
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,  # logits in one load
) -> None:
    """Store the token of one row that has the largest logit, or in a tie the lowest id.

    The grid is (num_rows,), and a load takes at most TILE logits.
    """
    row = tl.program_id(0)
    row_ptr = logits_ptr + row * VOCAB

    # A lane is one column of the tile. Each keeps its largest logit so far, and that token.
    lane_maxes = tl.full([TILE], -INF, tl.float32)
    lane_tokens = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        logits = tl.load(row_ptr + tokens, mask=tokens < VOCAB, other=-INF)  # [TILE]
        is_larger = logits > lane_maxes
        lane_tokens = tl.where(is_larger, tokens, lane_tokens)
        lane_maxes = tl.maximum(logits, lane_maxes)

    max_logit = tl.max(lane_maxes)
    token = tl.min(tl.where(lane_maxes == max_logit, lane_tokens, VOCAB))  # in a tie, the lowest id
    tl.store(out_ptr + row, token)


def main() -> None:
    logits = harness.random_tensor(8, 5000)
    expected = harness.reference_sample(logits)
    harness.check(sample(logits), expected)


if __name__ == "__main__":
    harness.run(main)
