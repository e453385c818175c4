"""From logits to tokens: masks, bias and penalties, then the sampling kernel, then logprobs.

Everything here is sized [logits rows, vocab_size], which is why warm-up has to include it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.options.sampling_params import MAX_LOGPROBS
from nanoserve.runner.forward_batch import ForwardBatch

# The sampled token's rank; then ids and their logprobs, the sampled token's before the top ones.
RowLogprobs = tuple[int, list[int], list[float]]


class Sampled(NamedTuple):
    """What a step sends back to the host."""

    token_ids: list[int]  # one for each logits row
    logprobs: dict[int, RowLogprobs]  # for the rows that asked


def sample(logits: Tensor, batch: ForwardBatch, kernels: Backend) -> Sampled:
    """Choose a token for each row of `logits`, [num_rows, vocab_size] in fp32, which is changed."""
    wanted = batch.logprob_rows
    raw = None if wanted is None else logits[wanted].log_softmax(dim=1)
    if batch.masks is not None:
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        banned = (batch.masks[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
        logits[batch.mask_rows] = logits[batch.mask_rows].masked_fill_(banned, -torch.inf)
    if batch.bias_indices is not None and batch.biases is not None:
        logits.view(-1).index_add_(0, batch.bias_indices, batch.biases)
    if batch.penalty_rows is not None:
        per_row: Any = batch.penalty_rows, batch.penalties, batch.history, batch.output_spans
        for part in zip(*(t.split(64) for t in per_row)):  # bounds the [rows, longest] temporaries
            _penalise(logits, *part)
    filters = batch.temperature, batch.min_p, batch.top_k, batch.top_p
    tokens = kernels.sample(logits, *filters, batch.noise_keys)  # [num_rows]
    logprobs = {} if raw is None or wanted is None else _logprobs(raw, wanted, tokens[wanted, None])
    return Sampled(tokens.tolist(), logprobs)  # here the host waits for the device


def _penalise(logits: Tensor, rows: Tensor, sizes: Tensor, history: Tensor, spans: Tensor) -> None:
    """Counts are made afresh from each row's history, since a draft's row has one of its own."""
    repetition, presence, frequency = sizes.split(1, dim=1)
    columns = torch.arange(history.shape[1], device=logits.device)
    # The filler becomes the first token again. A token that repeats writes the same value again.
    tokens = history.where(columns < spans[:, 1:], history[:, :1]).long()  # [rows, longest]
    generated = ((columns >= spans[:, :1]) & (columns < spans[:, 1:])).float()
    counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, tokens, generated)
    counts, seen = counts.gather(1, tokens), logits[rows[:, None], tokens]  # [rows, longest]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    logits[rows[:, None], tokens] = seen - frequency * counts - presence * (counts > 0)


def _logprobs(raw: Tensor, rows: Tensor, tokens: Tensor) -> dict[int, RowLogprobs]:
    ranks = (raw > raw.gather(1, tokens)).sum(dim=1) + 1
    ids = torch.cat([tokens, raw.topk(min(MAX_LOGPROBS, raw.shape[1])).indices], dim=1)
    return dict(zip(rows.tolist(), zip(ranks.tolist(), ids.tolist(), raw.gather(1, ids).tolist())))
