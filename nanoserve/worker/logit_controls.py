"""Gathers the tensors for the sampler's optional features: masks, biases, penalties and logprobs.

A function returns None if no logits row of this step needs it.
"""

import numpy as np
from torch import Tensor, from_numpy

from nanoserve.runner.forward_batch import GrammarMasks, LogitBias, Penalties
from nanoserve.worker.input_batch import InputBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch
from nanoserve.worker.ragged import Tokens


def grammar_masks(batch: ModelWorkerBatch, logits_rows: Tokens) -> GrammarMasks:
    has_grammar = np.isin(batch.request_ids, list(batch.grammar_masks))  # for each sequence
    masks = [mask for each in batch.grammar_masks.values() for mask in each]  # in step order
    bits = np.frombuffer(bytearray().join(masks), np.uint8).reshape(len(masks), -1)
    masked = np.flatnonzero(has_grammar[logits_rows.seqs])
    return GrammarMasks(logits_rows=from_numpy(masked), bits=from_numpy(bits))


def bias(inputs: InputBatch, logits_rows: Tokens, eos_ids: tuple[int, ...]) -> LogitBias | None:
    """The requests' own biases, and minus infinity for a stop that `min_tokens` holds off."""
    records = inputs.records.take(logits_rows.req_indices)
    num_generated = logits_rows.positions + 1 - records["num_prompt_tokens"]
    biases: dict[int, float] = {}
    for i in np.flatnonzero(records["has_bias"]).tolist():
        params = inputs.params[logits_rows.req_indices[i]]
        assert params is not None
        start = i * inputs.vocab_size
        for token, value in (params.logit_bias or {}).items():
            biases[start + token] = value
        if num_generated[i] < params.min_tokens:
            for token in *eos_ids, *(params.stop_token_ids or ()):
                biases[start + token] = -np.inf
    if not biases:
        return None
    indices = np.fromiter(biases.keys(), np.int64)
    return LogitBias(from_numpy(indices), from_numpy(np.fromiter(biases.values(), np.float32)))


def penalties(inputs: InputBatch, logits_rows: Tokens) -> Penalties | None:
    penalised = np.flatnonzero(inputs.records["has_penalties"][logits_rows.req_indices])
    if len(penalised) == 0:
        return None
    records = inputs.records
    req_indices = logits_rows.req_indices[penalised]
    prompt_lens = records["num_prompt_tokens"][req_indices]
    ends = logits_rows.positions[penalised] + 1
    return Penalties(
        logits_rows=from_numpy(penalised),
        repetition=from_numpy(records["repetition_penalty"][req_indices]),
        presence=from_numpy(records["presence_penalty"][req_indices]),
        frequency=from_numpy(records["frequency_penalty"][req_indices]),
        history=from_numpy(inputs.token_ids[req_indices, : ends.max()]),
        starts=from_numpy(np.where(records["has_embeds"][req_indices], prompt_lens, 0)),
        prompt_lens=from_numpy(prompt_lens),
        ends=from_numpy(ends),
    )


def logprob_rows(inputs: InputBatch, logits_rows: Tokens) -> Tensor | None:
    wanted = np.flatnonzero(inputs.records["wants_logprobs"][logits_rows.req_indices])
    return from_numpy(wanted) if len(wanted) > 0 else None
