"""The engine's options. loading/machine.py settles each "auto" among them."""

import logging
import os
from dataclasses import dataclass
from typing import Any

from nanoserve.options.checks import Options, check, option
from nanoserve.options.sampling_params import BIG, MAX_LOGPROBS, SEEDS
from nanoserve.refusals import BadValue

log = logging.getLogger("nanoserve")
BACKENDS = "torch", "triton", "numba"
RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
AS_MUCH_AS_FITS = -1  # as max_model_len
DTYPE_ALIASES = {"half": "float16", "float": "float32"}


@dataclass
class SpeculativeConfig(Options):
    method: str = option("ngram", "where drafts come from", "ngram")
    num_speculative_tokens: int = option(4, "drafts per request and step", 1, 32)
    prompt_lookup_min: int = option(0, "the shortest match; 0: 2, or the longest if less", 0, 32)
    prompt_lookup_max: int = option(0, "the longest match; 0: 4, or the shortest if more", 0, 32)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.prompt_lookup_max = self.prompt_lookup_max or max(4, self.prompt_lookup_min)
        self.prompt_lookup_min = self.prompt_lookup_min or min(2, self.prompt_lookup_max)
        check("prompt_lookup_min", self.prompt_lookup_min, int, (1, self.prompt_lookup_max))


@dataclass
class EngineConfig(Options):
    """The arguments of `LLM`."""

    KNOWN_AS = "LLM"

    model: str | os.PathLike
    device: str = option("auto", "cpu, cuda or cuda:N")
    backend: str = option("auto", "triton on a GPU, numba on a CPU", "auto", *BACKENDS)
    dtype: str = option("auto", "float32 on a CPU", "auto", "float32", "float16", "bfloat16")
    seed: int = option(0, "where requests without a seed get theirs", *SEEDS)
    load_format: str = option("auto", "dummy makes up weights", "auto", "safetensors", "dummy")
    max_model_len: int | None = option(None, "tokens of prompt and reply; -1: what fits", -1, BIG)
    max_num_seqs: int | None = option(None, "the most requests in a step", 1, 2**14)
    max_num_batched_tokens: int | None = option(None, "a step's token budget", 1, 2**17)
    block_size: int = option(16, "tokens per block of the KV cache", 1, 1024)
    num_kv_blocks: int | None = option(None, "the cache's size, in place of measuring", 1, BIG)
    gpu_memory_utilization: float = option(0.9, "the share of the device to fill", 1e-6, 1)
    enable_prefix_caching: bool = option(True, "compute a shared prefix once")
    enforce_eager: bool = option(False, "use no CUDA graphs")
    freeze_gc: bool = option(False, "hide start-up's objects from Python's collector")
    enable_lora: bool = option(False, "make room for LoRA adapters")
    max_loras: int = option(4, "the most adapters in a step", 1, 256)
    max_lora_rank: int = option(16, "the highest rank of an adapter", 1, 1024)
    enable_prompt_embeds: bool = option(False, "accept prompts that are given as embeddings")
    tensor_parallel_size: int = option(1, "split the model over this many processes", 1, 1024)
    speculative_config: Any = None  # a dict of SpeculativeConfig's fields
    revision: str | None = option(None, "a branch, tag or commit of a model on the hub")
    max_logprobs: int = option(MAX_LOGPROBS, "the most that a request may ask for", 0, MAX_LOGPROBS)
    logprobs_mode: str = option(RAW, "of the model, or of what is sampled from", RAW, PROCESSED)
    # For vLLM's scripts. Each is accepted where it asks for nothing that we lack.
    enable_sleep_mode: bool = True  # sleep costs nothing until it is used, so it is always there
    trust_remote_code: bool = False  # no model that we support has code of its own
    quantization: str | None = None
    disable_log_stats: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, os.PathLike):
            check("model", self.model, str)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(dtype, dtype)
        self.device = str(self.device)
        super().__post_init__()
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            given = check("speculative_config", self.speculative_config, dict)
            self.speculative_config = SpeculativeConfig(**given)
        check("enable_sleep_mode", self.enable_sleep_mode, bool)
        check("trust_remote_code", self.trust_remote_code, bool)
        if self.quantization is not None:
            raise BadValue("nanoserve has no quantization. Leave it out, or None.")
        if self.disable_log_stats is not True:
            raise BadValue("Nothing is logged. Leave disable_log_stats out, and call stats().")

    @property
    def chosen_length(self) -> int | None:
        """`max_model_len`, if the user gave a number of tokens."""
        return None if self.max_model_len == AS_MUCH_AS_FITS else self.max_model_len

    @property
    def num_drafts(self) -> int:
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    @property
    def token_budget(self) -> int:
        # A CPU's products reach full speed at a few hundred tokens; more only delays the decodes.
        # The reference's scores grow with the budget, so it gets the small one on a GPU too.
        small = self.device == "cpu" or self.backend == "torch"
        return self.max_num_batched_tokens or (512 if small else 8192)
