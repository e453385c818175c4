"""Gathers one step's plain arrays from the InputBatch's rows, named as ForwardBatch's fields.

There is no Python loop over the requests, except over those that use a feature which needs one.
"""

import numpy as np

from nanoserve.kernels.noise import noise_keys
from nanoserve.worker.input_batch import InputBatch, spread, write_ragged
from nanoserve.worker.model_worker_batch import ModelWorkerBatch

Arrays = dict[str, np.ndarray]


def gather(inputs: InputBatch, rows: np.ndarray, batch: ModelWorkerBatch) -> Arrays:
    """`rows` are the step's rows of `inputs`, to which `batch` has been applied."""
    state, block_size = inputs.rows.take(rows), inputs.block_size  # [num_seqs]
    if batch.draft_token_ids:
        # Drafts go after the known tokens, uncounted, so that the next step overwrites them.
        drafts = [inputs.spec_token_ids[row] for row in rows.tolist()]
        write_ragged(inputs.token_ids, rows, state["num_tokens"], drafts)
    computed, scheduled = np.array([batch.num_computed, batch.num_scheduled], np.int32)
    seqs, positions = spread(computed, scheduled)  # [num_tokens]
    token_rows, (pages, offsets) = rows[seqs], divmod(positions, block_size)
    arrays = {
        "token_ids": inputs.token_ids[token_rows, positions],
        "positions": positions,
        "slots": inputs.block_table[token_rows, pages].astype(np.int64) * block_size + offsets,
        "query_starts": np.concatenate([[0], scheduled]).cumsum(dtype=np.int32),
        "seq_lens": computed + scheduled,
        "block_table": inputs.block_table[rows, : state["num_blocks"].max()],
    }
    if state["lora_slot"].max() >= 0:
        arrays["lora_slots"] = state["lora_slot"][seqs]

    wanted = (positions >= state["num_tokens"][seqs] - 1).nonzero()[0]  # [logits rows]
    arrays["logits_indices"] = wanted
    arrays |= _gather_sampling(inputs, token_rows[wanted], positions[wanted] + 1)
    if batch.grammar_masks:
        masks = [mask for masks in batch.grammar_masks.values() for mask in masks]  # in step order
        masked = np.isin(batch.request_ids, list(batch.grammar_masks))
        arrays["mask_rows"] = np.flatnonzero(masked[seqs[wanted]])
        arrays["masks"] = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
    return arrays


def _gather_sampling(inputs: InputBatch, rows: np.ndarray, lengths: np.ndarray) -> Arrays:
    """Logits row i chooses the token that follows the first lengths[i] tokens of rows[i]."""
    state = inputs.rows.take(rows)  # [logits rows]
    arrays = {name: state[name] for name in ("temperature", "min_p", "top_k", "top_p")}
    arrays["noise_keys"] = noise_keys(state["seed"], lengths)
    if len(chosen := state["wants_logprobs"].nonzero()[0]):
        arrays["logprob_rows"] = chosen
    if len(chosen := state["penalised"].nonzero()[0]):
        arrays["penalty_rows"], arrays["penalties"] = chosen, state["penalties"][chosen]
        arrays["history"] = inputs.token_ids[rows[chosen], : lengths[chosen].max()]
        arrays["output_spans"] = np.stack([state["num_prompt_tokens"], lengths], axis=1)[chosen]
    biases: dict[int, float] = {}
    for i in state["biased"].nonzero()[0].tolist():
        params, start = inputs.params[rows[i]], i * inputs.model.vocab_size
        assert params is not None
        biases |= {start + token: bias for token, bias in (params.logit_bias or {}).items()}
        if lengths[i] - state["num_prompt_tokens"][i] < params.min_tokens:
            stops = *inputs.model.eos_token_ids, *(params.stop_token_ids or ())
            biases |= {start + token: -np.inf for token in stops}
    if biases:
        arrays["bias_indices"] = np.fromiter(biases, np.int64)
        arrays["biases"] = np.fromiter(biases.values(), np.float32)
    return arrays
