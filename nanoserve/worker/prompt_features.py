"""Gathers the tensors for prompts that are given as embeddings, and for prompts that are scored.

Each function returns None if this step has no token that needs it.
"""

import numpy as np
from torch import from_numpy

from nanoserve.runner.forward_batch import PromptEmbeds, PromptScoring
from nanoserve.worker.input_batch import InputBatch
from nanoserve.worker.ragged import Tokens


def embeds(inputs: InputBatch, tokens: Tokens) -> PromptEmbeds | None:
    records = inputs.records.take(tokens.req_indices)
    is_prompt = tokens.positions < records["num_prompt_tokens"]
    indices = np.flatnonzero(records["has_embeds"] & is_prompt)
    if len(indices) == 0:
        return None
    given = tokens.take(indices)
    parts = []
    for req_index in dict.fromkeys(given.req_indices.tolist()):  # in step order
        whole_prompt = inputs.prompt_embeds[req_index]
        parts.append(whole_prompt[given.positions[given.req_indices == req_index]])
    return PromptEmbeds(indices=from_numpy(indices), values=from_numpy(np.concatenate(parts)))


def scoring(inputs: InputBatch, tokens: Tokens) -> PromptScoring | None:
    records = inputs.records.take(tokens.req_indices)
    positions = tokens.positions
    is_wanted = (records["score_from"] <= positions) & (positions < records["score_until"])
    indices = np.flatnonzero(is_wanted)
    if len(indices) == 0:
        return None
    scored = tokens.take(indices)
    successors = inputs.token_ids[scored.req_indices, scored.positions + 1]
    asked = [inputs.params[i] for i in np.unique(scored.req_indices)]
    return PromptScoring(
        indices=from_numpy(indices),
        successors=from_numpy(successors.astype(np.int64)),
        seqs=from_numpy(scored.seqs),
        num_top=max(params.prompt_logprobs or 0 for params in asked if params),
    )
