"""One sequence, as the scheduler sees it. It is the only authority on its tokens."""

from dataclasses import dataclass, field

import numpy as np

from nanoserve.options.lora_request import Adapter
from nanoserve.options.outputs import RequestMetrics
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.scheduler.grammar import Matcher
from nanoserve.scheduler.ngram import NgramProposer


@dataclass(eq=False, slots=True)
class Request:
    """There is no prefill or decode mode: only tokens known, and how many of them are computed."""

    id: int
    token_ids: list[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    max_length: int  # where max_tokens or the context ends it
    params: SamplingParams
    seed: int
    adapter: Adapter | None = None
    matcher: Matcher | None = None
    proposer: NgramProposer | None = None
    prompt_embeds: np.ndarray | None = None  # if given, the prompt's token ids are all 0
    metrics: RequestMetrics | None = None  # shared with the other samples of its prompt
    num_to_score: int = 0  # prompt tokens whose successor's logprob is wanted
    num_scored: int = 0

    # Set on each admission.
    num_computed: int = 0  # tokens whose K and V are in the cache
    num_sent: int = 0  # tokens that the worker has been told of
    num_published: int = 0  # blocks that the prefix cache has been offered
    block_ids: list[int] = field(default_factory=list)
    lora_slot: int = -1

    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks, as needed
    num_cached_tokens: int | None = None  # the prefix hit at its first admission
