"""Sampling in PyTorch: the twin of sampling.py, with the same noise and so the same tokens."""

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels import noise


def sample(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor
) -> Tensor:
    peaks, tokens = logits.max(dim=1)
    rows = ((temperature >= noise.GREEDY_BELOW) & peaks.isfinite()).nonzero().flatten()
    if len(rows):
        settings = (t[rows, None] for t in (peaks, temperature, min_p, top_k, top_p, keys))
        tokens[rows] = _draw(logits[rows], *settings)
    return tokens


def _draw(
    logits: Tensor, peak: Tensor, temperature: Tensor,
    min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor,
) -> Tensor:  # fmt: skip
    """Logits are [num_rows, vocab_size], and the rest [num_rows, 1]."""
    vocab_size = logits.shape[1]
    ids = torch.arange(vocab_size, dtype=torch.int32, device=logits.device)
    cut = peak + temperature * min_p.log().clamp(min=noise.NEGLIGIBLE)
    surplus = torch.zeros_like(top_k)  # tokens that tie with the k-th, but rank after it
    if largest_k := int((top_k % vocab_size).max()):
        kth = logits.topk(largest_k).values.gather(1, top_k.clamp(max=largest_k).long() - 1)
        cut = torch.where(top_k < vocab_size, cut.maximum(kth), cut)
        surplus = ((logits >= cut).sum(1, keepdim=True) - top_k).clamp(min=0)
    weights = (logits - peak).div_(temperature).clamp_(min=2 * noise.NEGLIGIBLE).exp_()
    weights.masked_fill_(logits < cut, 0)
    nucleus = top_p * (weights.sum(1, keepdim=True) - surplus * ((cut - peak) / temperature).exp())
    scores = weights / _noise(keys, ids)
    tokens = scores.max(dim=1).indices

    # Draw again, among the tokens that rank above it, wherever the winner is filtered out.
    rows = ((top_p < 1) | (surplus > 0)).flatten().nonzero().flatten()
    while len(rows):
        x, winners = logits[rows], tokens[rows, None]
        level = x.gather(1, winners)
        above = (x > level) | ((x == level) & (ids < winners))
        count, mass = above.sum(1, keepdim=True), (weights[rows] * above).sum(1, keepdim=True)
        outside = ((count > 0) & ((count >= top_k[rows]) | (mass >= nucleus[rows]))).flatten()
        rows = rows[outside]
        tokens[rows] = (scores[rows] * above[outside]).max(dim=1).indices
    return tokens


def _noise(keys: Tensor, ids: Tensor) -> Tensor:
    """PyTorch has no uint32 arithmetic. int32 wraps alike, if a shift's sign bits are masked."""
    step, mix_1, mix_2 = np.array([noise.STEP, noise.MIX_1, noise.MIX_2]).astype(np.int32).tolist()
    x = keys + ids * step
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(mix_1)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(mix_2)
    x.bitwise_right_shift_(1).bitwise_and_(0x7FFFFFFF)
    return x.float().add_(0.5).mul_(-noise.TO_UNIFORM).log1p_().neg_()
