"""What each kernel computes, written as naively as possible, in float64."""

import torch


def assert_close(actual, expected):
    """To within the type's rounding, for values of about 1. The interpreter's bf16 truncates."""
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[actual.dtype]
    torch.testing.assert_close(
        actual.double().cpu(), expected.cpu(), atol=tolerance, rtol=tolerance
    )


def rms_norm(x, weight, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def rope(x, angles):
    """x is [tokens, heads, head_dim], and angles [tokens, 1, head_dim / 2]."""
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles.double())
    return torch.cat([turned.real, turned.imag], -1)


def attention(q, k, v):
    """One sequence, as [tokens, heads, head_dim]. The queries are its last tokens."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[2] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(2), v)


def distribution(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """One row's probabilities after the filters, by sorting."""
    ranked, order = logits.double().sort(descending=True, stable=True)
    p = (ranked / temperature).softmax(0)
    p[p < min_p * p[0]] = 0
    p[top_k or len(p) :] = 0
    if top_p < 1:
        p[p.cumsum(0) - p >= top_p * p.sum()] = 0
    return torch.zeros_like(p).scatter(0, order, p / p.sum())


def exponential_noise(key, vocab_size):
    """The definition in kernels/noise.py, with Python's integers."""
    values = []
    for token in range(vocab_size):
        x = (key + token * 0x9E3779B9) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        values.append(((x >> 1) + 0.5) / 2**31)
    return -torch.tensor(values, dtype=torch.float64).neg().log1p()
