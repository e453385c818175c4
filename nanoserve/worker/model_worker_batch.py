"""The second form of a batch: what changed since the last step. The TpModelWorker owns it.

It is plain data, with no Request and no device memory, so it can be pickled and broadcast to every
rank. What never changes about a request crosses once, as a NewRequestData. After that a decoding
request costs three numbers and a token per step, whatever it carries and however long it is.
"""

from dataclasses import dataclass, field

import numpy as np

from nanoserve.options.lora_request import Adapter
from nanoserve.options.sampling_params import SamplingParams


@dataclass(frozen=True)
class NewRequestData:
    """A request's fixed data, sent on admission."""

    id: int
    params: SamplingParams
    seed: int
    num_prompt_tokens: int
    lora_slot: int = -1  # -1 is the base model
    prompt_embeds: np.ndarray | None = None  # [num_prompt_tokens, hidden_size]
    to_score: range = range(0)  # the positions whose successor's logprob is still wanted


@dataclass(frozen=True)
class ModelWorkerBatch:
    # One item for each request in the step, in step order.
    request_ids: list[int]
    num_computed: list[int]  # tokens whose K and V are in the cache already
    num_scheduled: list[int]  # tokens to compute now, drafts included
    new_token_ids: list[list[int]]  # tokens that the worker has not been told of yet

    removed: list[int] = field(default_factory=list)  # finished, aborted or preempted
    added: list[NewRequestData] = field(default_factory=list)

    # By request id, and only for the requests that have any.
    new_block_ids: dict[int, list[int]] = field(default_factory=dict)
    draft_token_ids: dict[int, list[int]] = field(default_factory=dict)
    grammar_masks: dict[int, list[bytes]] = field(default_factory=dict)  # one per logits row

    new_adapters: dict[int, Adapter] = field(default_factory=dict)  # by the LoRA slot to overwrite
