"""Gathers one step's ForwardBatch, still in host memory, from the InputBatch's tables.

There is no Python loop over the requests, except over those that use a feature which needs one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels.backend import LONGEST_DECODE
from nanoserve.kernels.noise import noise_keys
from nanoserve.runner.forward_batch import (
    ForwardBatch,
    GrammarMasks,
    LogitBias,
    Penalties,
    PromptEmbeds,
    PromptScoring,
    SamplingSettings,
)
from nanoserve.worker.input_batch import InputBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch
from nanoserve.worker.ragged import spread, write_ragged


class LogitsRows(NamedTuple):
    """Logits row i chooses the token that follows the first lengths[i] tokens of its request."""

    seqs: np.ndarray  # its request's place in the step
    req_indices: np.ndarray  # its request's place in the InputBatch
    records: np.ndarray
    lengths: np.ndarray


class Tokens(NamedTuple):
    """Each has an item for every token of the step."""

    seqs: np.ndarray  # its request's place in the step
    req_indices: np.ndarray  # its request's place in the InputBatch
    positions: np.ndarray  # its own place in its request


def gather(
    inputs: InputBatch,
    req_indices: np.ndarray,
    batch: ModelWorkerBatch,
    eos_token_ids: tuple[int, ...],
) -> ForwardBatch:
    """`batch` has been applied to `inputs`, which returned `req_indices`."""
    # One item for each sequence.
    records = inputs.records.take(req_indices)
    num_computed = np.array(batch.num_computed, np.int32)
    num_scheduled = np.array(batch.num_scheduled, np.int32)
    query_starts = np.concatenate([[0], num_scheduled]).cumsum(dtype=np.int32)
    if batch.draft_token_ids:
        # Drafts go after the known tokens, uncounted, so that the next step overwrites them.
        drafts = [inputs.spec_token_ids[i] for i in req_indices.tolist()]
        write_ragged(inputs.token_ids, req_indices, records["num_tokens"], drafts)

    # One item for each token.
    seq_of_token, positions = spread(starts=num_computed, counts=num_scheduled)
    req_index_of_token = req_indices[seq_of_token]
    blocks = inputs.block_table[req_index_of_token, positions // inputs.block_size]
    slot_mapping = blocks.astype(np.int64) * inputs.block_size + positions % inputs.block_size
    tokens = Tokens(seq_of_token, req_index_of_token, positions)
    lora_slots = None
    if records["lora_slot"].max() >= 0:
        lora_slots = _tensor(records["lora_slot"][seq_of_token])

    # One item for each logits row: a request's last known token, and the drafts after it.
    last_known = records["num_tokens"][seq_of_token] - 1
    logits_indices = np.flatnonzero(positions >= last_known)
    logits_rows = LogitsRows(
        seqs=seq_of_token[logits_indices],
        req_indices=req_index_of_token[logits_indices],
        records=records.take(seq_of_token[logits_indices]),
        lengths=positions[logits_indices] + 1,
    )

    return ForwardBatch(
        token_ids=_tensor(inputs.token_ids[req_index_of_token, positions]),
        positions=_tensor(positions),
        slot_mapping=_tensor(slot_mapping),
        query_starts=_tensor(query_starts),
        seq_lens=_tensor(num_computed + num_scheduled),
        block_table=_tensor(inputs.block_table[req_indices, : records["num_blocks"].max()]),
        max_query_len=int(num_scheduled.max()),
        num_prompts=int(np.count_nonzero(num_scheduled > LONGEST_DECODE)),
        lora_slots=lora_slots,
        prompt_embeds=_prompt_embeds(tokens, records, inputs),
        logits_indices=_tensor(logits_indices),
        sampling=_sampling_settings(logits_rows),
        grammar_masks=_grammar_masks(logits_rows, batch),
        logit_bias=_logit_bias(logits_rows, inputs, eos_token_ids),
        penalties=_penalties(logits_rows, inputs),
        logprob_rows=_logprob_rows(logits_rows),
        prompt_scoring=_prompt_scoring(tokens, records, inputs),
    )


def _prompt_embeds(tokens: Tokens, records: np.ndarray, inputs: InputBatch) -> PromptEmbeds | None:
    if not records["has_embeds"].any():
        return None
    own = records.take(tokens.seqs)
    indices = np.flatnonzero(own["has_embeds"] & (tokens.positions < own["num_prompt_tokens"]))
    if len(indices) == 0:  # all such prompts have been computed
        return None
    parts = []
    for seq in np.unique(tokens.seqs[indices]):
        chunk = indices[tokens.seqs[indices] == seq]
        embeds = inputs.prompt_embeds[tokens.req_indices[chunk[0]]]
        assert embeds is not None
        parts.append(embeds[tokens.positions[chunk]])
    return PromptEmbeds(indices=_tensor(indices), values=torch.from_numpy(np.concatenate(parts)))


def _prompt_scoring(
    tokens: Tokens, records: np.ndarray, inputs: InputBatch
) -> PromptScoring | None:
    if not records["score_until"].any():
        return None
    own = records.take(tokens.seqs)
    is_wanted = (own["score_from"] <= tokens.positions) & (tokens.positions < own["score_until"])
    indices = np.flatnonzero(is_wanted)
    if len(indices) == 0:
        return None
    successors = inputs.token_ids[tokens.req_indices[indices], tokens.positions[indices] + 1]
    asked = [inputs.params[i] for i in np.unique(tokens.req_indices[indices])]
    return PromptScoring(
        indices=_tensor(indices),
        successors=_tensor(successors.astype(np.int64)),
        seqs=_tensor(tokens.seqs[indices]),
        num_top=max(params.prompt_logprobs or 0 for params in asked if params),
    )


def _sampling_settings(logits_rows: LogitsRows) -> SamplingSettings:
    records = logits_rows.records
    return SamplingSettings(
        temperature=_tensor(records["temperature"]),
        min_p=_tensor(records["min_p"]),
        top_k=_tensor(records["top_k"]),
        top_p=_tensor(records["top_p"]),
        noise_keys=_tensor(noise_keys(records["seed"], logits_rows.lengths)),
    )


def _grammar_masks(logits_rows: LogitsRows, batch: ModelWorkerBatch) -> GrammarMasks | None:
    if not batch.grammar_masks:
        return None
    has_grammar = np.isin(batch.request_ids, list(batch.grammar_masks))  # for each sequence
    masks = [mask for own in batch.grammar_masks.values() for mask in own]  # in step order
    bits = np.frombuffer(bytearray().join(masks), np.uint8).reshape(len(masks), -1)
    masked = np.flatnonzero(has_grammar[logits_rows.seqs])
    return GrammarMasks(logits_rows=_tensor(masked), bits=_tensor(bits))


def _logit_bias(
    logits_rows: LogitsRows, inputs: InputBatch, eos_token_ids: tuple[int, ...]
) -> LogitBias | None:
    """The requests' own biases, and minus infinity for a stop that `min_tokens` holds off."""
    biases: dict[int, float] = {}
    for i in np.flatnonzero(logits_rows.records["has_bias"]).tolist():
        params = inputs.params[logits_rows.req_indices[i]]
        assert params is not None
        start = i * inputs.vocab_size
        for token, bias in (params.logit_bias or {}).items():
            biases[start + token] = bias
        num_generated = logits_rows.lengths[i] - logits_rows.records["num_prompt_tokens"][i]
        if num_generated < params.min_tokens:
            for token in *eos_token_ids, *(params.stop_token_ids or ()):
                biases[start + token] = -np.inf
    if not biases:
        return None
    return LogitBias(
        indices=_tensor(np.fromiter(biases.keys(), np.int64)),
        values=_tensor(np.fromiter(biases.values(), np.float32)),
    )


def _penalties(logits_rows: LogitsRows, inputs: InputBatch) -> Penalties | None:
    penalised = np.flatnonzero(logits_rows.records["has_penalties"])
    if len(penalised) == 0:
        return None
    records = logits_rows.records.take(penalised)
    lengths = logits_rows.lengths[penalised]
    history = inputs.token_ids[logits_rows.req_indices[penalised], : lengths.max()]
    # Embeddings have no tokens to penalise. Put the first generated token in their place, which is
    # penalised anyway. If there is none yet, turn the penalty off.
    for i in np.flatnonzero(records["has_embeds"]):
        num_prompt_tokens = records["num_prompt_tokens"][i]
        if lengths[i] > num_prompt_tokens:
            history[i, :num_prompt_tokens] = history[i, num_prompt_tokens]
        else:
            records["repetition_penalty"][i] = 1
    return Penalties(
        logits_rows=_tensor(penalised),
        repetition=_tensor(records["repetition_penalty"]),
        presence=_tensor(records["presence_penalty"]),
        frequency=_tensor(records["frequency_penalty"]),
        history=torch.from_numpy(history),
        prompt_lens=_tensor(records["num_prompt_tokens"]),
        history_lens=_tensor(lengths),
    )


def _logprob_rows(logits_rows: LogitsRows) -> Tensor | None:
    wanted = np.flatnonzero(logits_rows.records["wants_logprobs"])
    return _tensor(wanted) if len(wanted) > 0 else None


def _tensor(array: np.ndarray) -> Tensor:
    """A record's field is strided, and the kernels need their arguments contiguous."""
    return torch.from_numpy(array.copy())
