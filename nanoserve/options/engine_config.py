"""The engine's options, and how each "auto" is settled on this machine."""

import logging
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.checks import Options, check, option
from nanoserve.options.sampling_params import BIG, SEEDS

log = logging.getLogger("nanoserve")
BACKENDS = "torch", "triton", "numba"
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
    max_model_len: int | None = option(None, "the most tokens in a prompt and its reply", 2, BIG)
    max_num_seqs: int = option(256, "the most requests in a step", 1, 2**14)
    max_num_batched_tokens: int | None = option(None, "a step's token budget", 1, 2**17)
    block_size: int = option(16, "tokens per block of the KV cache", 1, 1024)
    num_kv_blocks: int | None = option(None, "the cache's size, in place of measuring", 1, BIG)
    gpu_memory_utilization: float = option(0.9, "the share of the device to fill", 1e-6, 1)
    enable_prefix_caching: bool = option(True, "compute a shared prefix once")
    enforce_eager: bool = option(False, "use no CUDA graphs")
    freeze_gc: bool = option(True, "hide start-up's objects from Python's collector")
    enable_lora: bool = option(False, "make room for LoRA adapters")
    max_loras: int = option(4, "the most adapters in a step", 1, 256)
    max_lora_rank: int = option(16, "the highest rank of an adapter", 1, 1024)
    tensor_parallel_size: int = option(1, "split the model over this many processes", 1, 1024)
    speculative_config: Any = None  # a dict of SpeculativeConfig's fields
    enable_sleep_mode: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, os.PathLike):
            check("model", self.model, str)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype, self.device = DTYPE_ALIASES.get(dtype, dtype), str(self.device)
        super().__post_init__()
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            given = check("speculative_config", self.speculative_config, dict)
            self.speculative_config = SpeculativeConfig(**given)
        if self.enable_sleep_mode is not True:
            raise ValueError("Sleep is always available. Leave enable_sleep_mode out.")

    @property
    def num_drafts(self) -> int:
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    @property
    def token_budget(self) -> int:
        # A CPU's products reach full speed at a few hundred rows; more only delays the decodes.
        # The reference's scores grow with the budget, so it gets the small one on a GPU too.
        small = self.device == "cpu" or self.backend == "torch"
        return self.max_num_batched_tokens or (512 if small else 8192)

    def resolve(self, model: ModelConfig) -> "EngineConfig":
        """A copy with no "auto" left, checked against the model and the machine."""
        device = _resolve_device(self.device, self.tensor_parallel_size)
        has_bf16 = device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8
        half = "bfloat16" if has_bf16 and model.dtype != "float16" else "float16"
        dtype = self.dtype.replace("auto", "float32" if device == "cpu" else half)
        backend = _resolve_backend(self.backend, device, dtype)
        if dtype == "bfloat16" and backend == "triton" and not has_bf16:
            raise ValueError(f"Triton has no bfloat16 on {device}. Use dtype='float16' or 'auto'.")
        if self.max_model_len is not None:
            name = "max_model_len, given the model's context and sliding window,"
            check(name, self.max_model_len, int, (2, model.max_length))
        _check_ranks(self.tensor_parallel_size, model)
        return replace(self, device=device, backend=backend, dtype=dtype)


def _resolve_device(device: str, num_ranks: int) -> str:
    count = torch.cuda.device_count()
    device = ("cuda" if count else "cpu") if device == "auto" else device
    if device == "cpu":
        return device
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    first = int(match[1] or 0)
    needed = first + min(num_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", num_ranks)))
    if needed > count:
        raise ValueError(
            f"device={device!r} on {num_ranks} rank(s) needs {needed} CUDA device(s), and PyTorch "
            f"sees {count}. Use device='cpu', or check the driver and that torch is a CUDA build."
        )
    return f"cuda:{first}"


def _resolve_backend(backend: str, device: str, dtype: str) -> str:
    numba_can = device == "cpu" and dtype == "float32"
    if backend == "numba" and not numba_can:
        raise ValueError(
            f"backend='numba' computes in float32 on a CPU, not in {dtype} on {device}. "
            "Use backend='auto', or device='cpu' with dtype='float32'."
        )
    if backend != "auto":
        return backend
    if device != "cpu":
        return "triton"
    return "numba" if numba_can else "torch"


def _check_ranks(num_ranks: int, model: ModelConfig) -> None:
    heads, kv_heads = model.num_heads, model.num_kv_heads
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    sizes = [n for n in divisors if kv_heads % n == 0 or n % kv_heads == 0]
    if num_ranks not in sizes:
        raise ValueError(
            f"tensor_parallel_size={num_ranks} does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads. Use one of {sizes}."
        )
