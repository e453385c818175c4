"""Settles each "auto" among the engine's options, for this model on this machine."""

import os
import re
from dataclasses import replace

import torch

from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig


def resolve(config: EngineConfig, model_config: ModelConfig) -> EngineConfig:
    """A copy with no "auto" left, checked against the model and the machine."""
    device = _resolve_device(config.device, config.tensor_parallel_size)
    dtype = _resolve_dtype(config.dtype, device, model_config)
    backend = _resolve_backend(config.backend, device, dtype)
    if config.max_model_len is not None:
        name = "max_model_len, given the model's context and sliding window,"
        check(name, config.max_model_len, int, (2, model_config.max_length))
    _check_tp_size(config.tensor_parallel_size, model_config)
    return replace(config, device=device, dtype=dtype, backend=backend)


def _resolve_device(device: str, tp_size: int) -> str:
    num_gpus = torch.cuda.device_count()
    if device == "auto":
        device = "cuda" if num_gpus else "cpu"
    if device == "cpu":
        return device
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not match:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    first = int(match[1] or 0)
    ranks_here = min(tp_size, int(os.environ.get("LOCAL_WORLD_SIZE", tp_size)))
    if first + ranks_here > num_gpus:
        raise ValueError(
            f"device={device!r} on {tp_size} rank(s) needs {first + ranks_here} CUDA device(s), "
            f"and PyTorch sees {num_gpus}. Use device='cpu', or check the driver and that torch is "
            "a CUDA build."
        )
    return f"cuda:{first}"


def _has_bfloat16(device: str) -> bool:
    return device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8


def _resolve_dtype(dtype: str, device: str, model_config: ModelConfig) -> str:
    if dtype != "auto":
        return dtype
    if device == "cpu":
        return "float32"
    if model_config.dtype == "float16" or not _has_bfloat16(device):
        return "float16"
    return "bfloat16"


def _resolve_backend(backend: str, device: str, dtype: str) -> str:
    numba_can = device == "cpu" and dtype == "float32"
    if backend == "auto" and device != "cpu":
        backend = "triton"
    elif backend == "auto":
        backend = "numba" if numba_can else "torch"
    if backend == "numba" and not numba_can:
        raise ValueError(
            f"backend='numba' computes in float32 on a CPU, not in {dtype} on {device}. "
            "Use backend='auto', or device='cpu' with dtype='float32'."
        )
    if backend == "triton" and dtype == "bfloat16" and not _has_bfloat16(device):
        raise ValueError(f"Triton has no bfloat16 on {device}. Use dtype='float16' or 'auto'.")
    return backend


def _check_tp_size(tp_size: int, model_config: ModelConfig) -> None:
    heads = model_config.num_heads
    kv_heads = model_config.num_kv_heads
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    sizes = [n for n in divisors if kv_heads % n == 0 or n % kv_heads == 0]
    if tp_size not in sizes:
        raise ValueError(
            f"tensor_parallel_size={tp_size} does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads. Use one of {sizes}."
        )
