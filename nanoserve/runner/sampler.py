"""From logits to tokens: masks, bias and penalties, then the sampling kernel, then logprobs.

Everything here is sized [num_logits_rows, vocab_size], which is why warm-up has to include it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.options.sampling_params import MAX_LOGPROBS
from nanoserve.runner.forward_batch import ForwardBatch, GrammarMasks, Penalties

BROKEN_LOGITS = -1  # in place of a token, where the model gave NaN or infinity
PENALISED_AT_ONCE = 64  # logits rows; this bounds the temporaries that grow with the history


class TokenLogprobs(NamedTuple):
    vocab_rank: int  # the sampled token's: 1 if it was the likeliest
    token_ids: list[int]  # the sampled token, and then the likeliest ones
    values: list[float]


class Sampled(NamedTuple):
    """What a step sends back to the host."""

    token_ids: list[int]  # one for each logits row
    logprobs: dict[int, TokenLogprobs]  # for the logits rows that asked
    prompt_logprobs: dict[int, list[TokenLogprobs]] | None = None  # by a sequence's place


def sample(logits: Tensor, batch: ForwardBatch, kernels: Backend) -> Sampled:
    """Choose a token for each row of `logits`, which is in fp32 and is changed."""
    is_sound = logits.amax(dim=1).isfinite()  # one NaN makes the largest NaN
    if batch.logprob_rows is not None:
        raw_logprobs = logits[batch.logprob_rows].log_softmax(dim=1)  # before anything changes
    if batch.grammar_masks is not None:
        _apply_masks(logits, batch.grammar_masks)
    if batch.logit_bias is not None:
        logits.view(-1).index_add_(0, batch.logit_bias.indices, batch.logit_bias.values)
    if batch.penalties is not None:
        for start in range(0, len(batch.penalties.logits_rows), PENALISED_AT_ONCE):
            _penalise(logits, batch.penalties, part=slice(start, start + PENALISED_AT_ONCE))

    settings = batch.sampling
    tokens = kernels.sample(
        logits,
        settings.temperature,
        settings.min_p,
        settings.top_k,
        settings.top_p,
        settings.noise_keys,
    )

    logprobs = {}
    if batch.logprob_rows is not None:
        described = top_logprobs(raw_logprobs, tokens[batch.logprob_rows], MAX_LOGPROBS)
        logprobs = dict(zip(batch.logprob_rows.tolist(), described))
    tokens = torch.where(is_sound, tokens, BROKEN_LOGITS)
    return Sampled(tokens.tolist(), logprobs)  # here the host waits for the device


def _apply_masks(logits: Tensor, masks: GrammarMasks) -> None:
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    unpacked = (masks.bits[:, :, None] & bit_values).flatten(1)  # [num_masked, vocab_size or more]
    banned = unpacked[:, : logits.shape[1]] == 0
    logits[masks.logits_rows] = logits[masks.logits_rows].masked_fill_(banned, -torch.inf)


def _penalise(logits: Tensor, penalties: Penalties, part: slice) -> None:
    """Counts are made afresh from each logits row's history, since a draft has one of its own."""
    logits_rows = penalties.logits_rows[part, None]  # [n, 1]
    history = penalties.history[part]  # [n, longest], as is most of what follows
    positions = torch.arange(history.shape[1], device=logits.device)
    is_real = positions < penalties.history_lens[part, None]
    is_generated = is_real & (positions >= penalties.prompt_lens[part, None])
    # Replace filler by the first token. Duplicates all write the same value, so it is harmless.
    tokens = torch.where(is_real, history, history[:, :1]).long()

    counts_by_token = logits.new_zeros(len(history), logits.shape[1])  # [n, vocab_size]
    counts_by_token.scatter_add_(1, tokens, is_generated.float())
    counts = counts_by_token.gather(1, tokens)

    values = logits[logits_rows, tokens]
    repetition = penalties.repetition[part, None]
    values = torch.where(values > 0, values / repetition, values * repetition)
    values -= penalties.frequency[part, None] * counts
    values -= torch.where(counts > 0, penalties.presence[part, None], 0)
    logits[logits_rows, tokens] = values


def top_logprobs(logprobs: Tensor, tokens: Tensor, num_top: int) -> list[TokenLogprobs]:
    """Describe each logits row's sampled token, and its likeliest tokens."""
    own_logprobs = logprobs.gather(1, tokens[:, None])
    vocab_ranks = (logprobs > own_logprobs).sum(dim=1, dtype=torch.int32) + 1  # int64 is a big copy
    likeliest = logprobs.topk(min(num_top, logprobs.shape[1])).indices
    token_ids = torch.cat([tokens[:, None], likeliest], dim=1)
    values = logprobs.gather(1, token_ids)
    return list(map(TokenLogprobs, vocab_ranks.tolist(), token_ids.tolist(), values.tolist()))
