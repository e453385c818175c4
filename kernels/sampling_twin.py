"""Sampling in PyTorch: the twin of sampling.py, with the same noise and so the same tokens."""

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels import noise

# Logits per slice of rows. Temporaries of this size stay in the CPU's cache, and malloc reuses
# them. Larger ones come fresh from the system each time, and page faults outweigh the arithmetic.
SLICE = 2**18


def sample(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor
) -> Tensor:
    peaks, tokens = logits.amax(dim=1), _argmax(logits)
    drawn = ((temperature >= noise.GREEDY_BELOW) & peaks.isfinite()).nonzero().flatten()
    for rows in drawn.split(SLICE // logits.shape[1] + 1) if len(drawn) else ():
        settings = (t[rows, None] for t in (peaks, temperature, min_p, top_k, top_p, keys))
        tokens[rows] = _draw(logits.index_select(0, rows), *settings)
    return tokens


def _draw(
    logits: Tensor, peak: Tensor, temperature: Tensor,
    min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor,
) -> Tensor:  # fmt: skip
    """Logits are [num_rows, vocab_size], and the rest [num_rows, 1]."""
    vocab_size, flags = logits.shape[1], torch.empty_like(logits)  # as floats: bools are far slower
    cut = peak + temperature * min_p.log().clamp(min=noise.NEGLIGIBLE)
    if largest_k := int((top_k % vocab_size).max()):
        kth = logits.topk(largest_k).values.gather(1, top_k.clamp(max=largest_k).long() - 1)
        cut = torch.where(top_k < vocab_size, cut.maximum(kth), cut)
    weights = (logits - peak).div_(temperature).clamp_(min=2 * noise.NEGLIGIBLE).exp_()
    weights *= torch.ge(logits, cut, out=flags)
    surplus = (flags.sum(1, keepdim=True) - top_k).clamp(min=0)  # ties that rank after the k-th
    nucleus = top_p * (weights.sum(1, keepdim=True) - surplus * ((cut - peak) / temperature).exp())
    scores = weights / _noise(keys, vocab_size)
    tokens = _argmax(scores)

    # Wherever the winner is filtered out, draw again among the tokens that rank above it.
    for row in ((top_p < 1) | (surplus > 0)).flatten().nonzero().flatten().tolist():
        x, above = logits[row], flags[row]
        while True:
            token = int(tokens[row])
            torch.ge(x[:token], x[token], out=above[:token])  # in a tie the lower id ranks above
            torch.gt(x[token:], x[token], out=above[token:])
            count = int(above.sum())
            if not count or (count < top_k[row] and (weights[row] * above).sum() < nucleus[row]):
                break
            tokens[row] = _argmax(scores[row] * above)
    return tokens


def _argmax(x: Tensor) -> Tensor:
    """NumPy's is vectorised, and PyTorch's on a CPU is not."""
    return torch.as_tensor(x.numpy().argmax(-1)) if x.is_cpu else x.argmax(-1)


def _noise(keys: Tensor, vocab_size: int) -> Tensor:
    """PyTorch has no uint32 arithmetic. int32 wraps alike, if a shift's sign bits are masked."""
    step, mix_1, mix_2 = np.array([noise.STEP, noise.MIX_1, noise.MIX_2]).astype(np.int32).tolist()
    x = keys + torch.arange(vocab_size, dtype=torch.int32, device=keys.device) * step
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(mix_1)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(mix_2)
    x.bitwise_right_shift_(1).bitwise_and_(0x7FFFFFFF)
    return x.float().add_(0.5).mul_(-noise.TO_UNIFORM).log1p_().neg_()
