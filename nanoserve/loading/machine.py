"""Opens a model, and settles each "auto" among the engine's options for it on this machine."""

import importlib.util
import os
import re
import shutil
import sysconfig
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from nanoserve.loading.adapters import ADAPTER_CONFIG, check_for_an_adapter
from nanoserve.loading.checkpoint import untied_if_need_be
from nanoserve.loading.hub import locate, pinned
from nanoserve.loading.model_config import CONFIG_FILES, ModelConfig, read_model_config
from nanoserve.loading.tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig, log
from nanoserve.refusals import BadValue

SMALL_GPU = 9 * 2**30  # bytes. A GPU of 8 GB is below this, and one of 10 GB above.


def open_model(options: EngineConfig) -> tuple[EngineConfig, ModelConfig, Tokenizer | None]:
    files = *CONFIG_FILES, ADAPTER_CONFIG, *TOKENIZER_FILES
    folder = locate(options.model, files, options.revision)
    options = pinned(options, folder)
    check_for_an_adapter(options, folder)
    tokenizer = read_tokenizer(folder)
    model_config = read_model_config(folder, tokenizer.eos_token_id if tokenizer else None)
    config = resolve(options, model_config)
    return config, untied_if_need_be(config, model_config), tokenizer


def resolve(config: EngineConfig, model_config: ModelConfig) -> EngineConfig:
    """A copy with no "auto" left, checked against the model and the machine."""
    device = _resolve_device(config.device, config.tensor_parallel_size)
    dtype = _resolve_dtype(config.dtype, device, model_config)
    backend = _resolve_backend(config.backend, device, dtype)
    if backend == "triton" and device != "cpu":
        _check_build_tools()
    if config.chosen_length is not None:
        name = "max_model_len, given the model's context and sliding window,"
        check(name, config.chosen_length, int, (2, model_config.most_length))
    _check_tp_size(config.tensor_parallel_size, model_config)
    return _with_step_size(replace(config, device=device, dtype=dtype, backend=backend))


def _resolve_device(device: str, tp_size: int) -> str:
    num_gpus = torch.cuda.device_count()
    if device == "auto":
        device = "cuda" if num_gpus else "cpu"
    if device == "cpu":
        return device
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not match:
        raise BadValue(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    first = int(match[1] or 0)
    ranks_here = min(tp_size, int(os.environ.get("LOCAL_WORLD_SIZE", tp_size)))
    if first + ranks_here > num_gpus:
        raise BadValue(
            f"device={device!r} on {tp_size} rank(s) needs {first + ranks_here} CUDA device(s), "
            f"and PyTorch sees {num_gpus}. Use device='cpu', or check the driver and that torch is "
            "a CUDA build."
        )
    _check_driver()
    return f"cuda:{first}"


def _check_driver() -> None:
    """Counting GPUs does not start CUDA, so it also counts those that this torch cannot use."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    reason = str(caught[0].message).partition(". ")[0] if caught else "CUDA does not start"
    raise BadValue(
        f"There is a GPU, but this torch, built for CUDA {torch.version.cuda}, cannot use it "
        f"({reason}). Update the NVIDIA driver, install a torch for an older CUDA, or use "
        "device='cpu'."
    )


def _check_build_tools() -> None:
    """On a GPU, Triton builds small C modules as it runs. These are the places where it looks."""
    way_out = "Install it, or use backend='torch'."
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        raise BadValue(
            f"Triton needs a C compiler on a GPU, and {compilers[0]} is missing. {way_out}"
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    header = Path(sysconfig.get_paths(scheme)["include"], "Python.h")
    if not header.exists():
        raise BadValue(f"Triton needs {header} on a GPU, which python3-dev provides. {way_out}")


def _has_bfloat16(device: str) -> bool:
    return device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8


def _resolve_dtype(dtype: str, device: str, model_config: ModelConfig) -> str:
    if dtype != "auto":
        return dtype
    if device == "cpu":
        return "float32"
    if model_config.dtype == "float16":
        return "float16"
    if _has_bfloat16(device):
        return "bfloat16"
    if model_config.dtype == "bfloat16":
        log.warning(
            "This GPU has no bfloat16, so the model runs in float16, which can overflow. If the "
            "replies are empty or garbled, use dtype='float32'."
        )
    return "float16"


def _resolve_backend(backend: str, device: str, dtype: str) -> str:
    numba_can = device == "cpu" and dtype == "float32"
    has_triton = importlib.util.find_spec("triton") is not None
    if backend == "auto" and device == "cpu":
        backend = "numba" if numba_can else "torch"
    elif backend == "auto" and has_triton:
        backend = "triton"
    elif backend == "auto":
        log.warning("Triton, which is for Linux and WSL, is missing. The GPU will be slow.")
        backend = "torch"
    if backend == "triton" and not has_triton:
        raise BadValue("backend='triton' needs Triton, which is for Linux. Use backend='auto'.")
    if backend == "numba" and not numba_can:
        raise BadValue(
            f"backend='numba' computes in float32 on a CPU, not in {dtype} on {device}. "
            "Use backend='auto', or device='cpu' with dtype='float32'."
        )
    if backend == "triton" and dtype == "bfloat16" and not _has_bfloat16(device):
        raise BadValue(f"Triton has no bfloat16 on {device}. Use dtype='float16' or 'auto'.")
    return backend


def _with_step_size(config: EngineConfig) -> EngineConfig:
    """A step's memory comes out of the cache's. Large steps would leave a small GPU no cache."""
    most_seqs = 256
    budget = config.token_budget
    if _is_a_small_gpu(config.device):
        most_seqs = 32
        budget = min(budget, 2048)
    return replace(
        config,
        max_num_seqs=config.max_num_seqs or most_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or budget,
    )


def _is_a_small_gpu(device: str) -> bool:
    return device != "cpu" and torch.cuda.get_device_properties(device).total_memory < SMALL_GPU


def _check_tp_size(tp_size: int, model_config: ModelConfig) -> None:
    heads = model_config.num_heads
    kv_heads = model_config.num_kv_heads
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    sizes = [n for n in divisors if kv_heads % n == 0 or n % kv_heads == 0]
    if tp_size not in sizes:
        raise BadValue(
            f"tensor_parallel_size={tp_size} does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads. Use one of {sizes}."
        )
