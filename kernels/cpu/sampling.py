"""Sampling without a sort, by the method that kernels/sampling.py explains."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.arguments import any_given, dense
from nanoserve.kernels.cpu.compiler import inlined, kernel
from nanoserve.kernels.cpu.exp import exp
from nanoserve.kernels.cpu.tensors import CPU, FP32, Array
from nanoserve.kernels.noise import GREEDY_BELOW, MIX_1, MIX_2, NEGLIGIBLE, STEP, TO_UNIFORM


def sample(
    logits: Tensor,
    temperature: Tensor,
    min_p: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    noise_keys: Tensor,
    *more: Any,
    **named: Any,
) -> Tensor:
    if any_given(more, named):
        return reference.sample(
            logits, temperature, min_p, top_k, top_p, noise_keys, *more, **named
        )
    rows = dense(logits, FP32, CPU).numpy()
    tokens = rows.argmax(axis=1)
    settings = [setting.numpy() for setting in (temperature, min_p, top_k, top_p, noise_keys)]
    for row in np.flatnonzero(temperature.numpy() >= GREEDY_BELOW):
        max_logit = rows[row, tokens[row]]
        if math.isfinite(max_logit):
            tokens[row] = _sample_row(rows[row], max_logit, *(setting[row] for setting in settings))
    return torch.from_numpy(tokens)


def _sample_row(
    logits: Array,
    max_logit: np.float32,
    temperature: np.float32,
    min_p: np.float32,
    top_k: np.int32,
    top_p: np.float32,
    key: np.int32,
) -> int:
    vocab_size = len(logits)
    log_min_p = math.log(min_p) if min_p > 0 else -math.inf
    threshold = max_logit + temperature * np.float32(max(log_min_p, NEGLIGIBLE))
    if top_k < vocab_size:
        threshold = max(threshold, np.partition(logits, -top_k)[-top_k])
    weights = np.empty_like(logits)
    _weigh(logits, max_logit, temperature, weights)

    count, total = _add_up(logits, weights, level=threshold, tie_limit=vocab_size)
    surplus = max(count - top_k, 0)  # tokens that tie with the k-th, and rank after it
    total -= surplus * math.exp((threshold - max_logit) / temperature)
    token = _draw(logits, weights, level=threshold, tie_limit=vocab_size, key=key)
    # While the winner is one that a filter drops, draw again among the tokens that rank above it.
    while top_p < 1 or surplus > 0:
        num_above, weight_above = _add_up(logits, weights, level=logits[token], tie_limit=token)
        if num_above == 0 or (num_above < top_k and weight_above < top_p * total):
            break
        token = _draw(logits, weights, level=logits[token], tie_limit=token, key=key)
    return token


@kernel("(f4[::1], f4, f4, f4[::1])")
def _weigh(logits: Array, max_logit: np.float32, temperature: np.float32, out: Array) -> None:
    for token in range(len(logits)):
        out[token] = exp((logits[token] - max_logit) / temperature)


@inlined
def _ranks_above(logit: np.float32, token: int, level: np.float32, tie_limit: int) -> bool:
    """In a tie the lower id ranks above. `|` and `&` do not branch, so a loop can be vectorised."""
    return (logit > level) | ((logit == level) & (token < tie_limit))


@kernel("(f4[::1], f4[::1], f4, i8)")
def _add_up(
    logits: Array, weights: Array, level: np.float32, tie_limit: int
) -> tuple[int, np.float32]:
    """How many tokens rank above (level, tie_limit), and their weight."""
    count = 0
    total = np.float32(0)
    for token in range(len(logits)):
        is_above = _ranks_above(logits[token], token, level, tie_limit)
        count += int(is_above)
        total += np.float32(is_above) * weights[token]  # an `if` would not be vectorised
    return count, total


@inlined
def _uniform(key: np.int32, token: int) -> np.float32:
    x = np.uint32(key + token * STEP)
    x = np.uint32((x ^ (x >> 16)) * MIX_1)
    x = np.uint32((x ^ (x >> 13)) * MIX_2)
    return (np.float32(np.int32(x >> 1)) + np.float32(0.5)) * np.float32(TO_UNIFORM)


@kernel("(f4[::1], f4[::1], f4, i8, i4)")
def _draw(logits: Array, weights: Array, level: np.float32, tie_limit: int, key: np.int32) -> int:
    """The token with the largest weight / noise, among those that rank above (level, tie_limit)."""
    best = np.float32(0)
    winner = 0
    for token in range(len(logits)):
        uniform = _uniform(key, token)
        # The noise is at least `uniform`, so few tokens are worth its logarithm.
        if weights[token] > best * uniform and _ranks_above(logits[token], token, level, tie_limit):
            score = weights[token] / -np.log1p(-uniform)
            if score > best:
                best = score
                winner = token
    return winner
