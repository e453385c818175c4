"""Reads LoRA adapters from PEFT's files. What would not be plain LoRA is refused."""

import hashlib
import os
import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoserve.loading.checkpoint import EMBEDDING, LM_HEAD, read_checkpoint, read_tensors
from nanoserve.loading.hub import locate, read_json
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.lora_request import Adapter, LoRARequest

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# Options that we honour, or that cannot change the arithmetic. Any other must be off, so one that
# PEFT adds tomorrow is refused, not ignored. The tensors themselves show what is adapted.
UNDERSTOOD = re.compile(
    "r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|lora_dropout"
    "|layers_to_transform|task_type|auto_mapping|peft_version|base_model_name_or_path|revision"
    "|inference_mode|megatron_core|qalora_group_size|ensure_weight_tying|eva_config"
)
# Other initialisations (PiSSA, OLoRA, LoftQ) also alter the base model.
HARMLESS = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva", "nora", "mica"),
}

Shapes = dict[str, tuple[int, ...]]  # (out_features, in_features), by the base weight's name


class AdapterReader:
    """Remembers the adapters that it has read, for as long as their files stay the same."""

    def __init__(self, config: EngineConfig, shapes: Shapes) -> None:
        self.config = config
        self._locate = lru_cache(64)(partial(locate, patterns=(CONFIG_FILE, WEIGHTS_FILE)))
        self._read = lru_cache(64)(lambda folder, stamps: read_adapter(folder, config, shapes))

    def read(self, lora_request: LoRARequest) -> Adapter:
        if not self.config.enable_lora:
            raise ValueError("A lora_request needs an engine that was made with enable_lora=True.")
        check("lora_request", lora_request, LoRARequest)
        name = os.fspath(lora_request.lora_path)
        folder = Path(name).resolve() if os.path.isdir(name) else self._locate(name)
        stamps = []  # as a part of the key, they have an adapter that is saved again read again
        for path in folder / CONFIG_FILE, folder / WEIGHTS_FILE:
            if path.exists():
                stat = path.stat()
                stamps.append((stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size))
        return self._read(folder, tuple(stamps))


def read_adapter(folder: Path, config: EngineConfig, shapes: Shapes) -> Adapter:
    options = _read_options(folder)
    tensors = read_tensors(folder / WEIGHTS_FILE)
    _drop_unchanged_tables(folder, tensors, config)
    dtype = getattr(torch, config.dtype)
    matrices = {}
    digest = hashlib.sha256()
    for name, (out_features, in_features) in shapes.items():
        module = name.removesuffix(".weight")
        a_name = f"base_model.model.{module}.lora_A.weight"
        b_name = f"base_model.model.{module}.lora_B.weight"
        if a_name not in tensors or b_name not in tensors:
            continue
        a = tensors.pop(a_name).float()
        b = tensors.pop(b_name).float()
        lora_rank = len(a)
        if lora_rank > config.max_lora_rank:
            raise ValueError(
                f"{folder} has rank {lora_rank}. Raise max_lora_rank from {config.max_lora_rank}."
            )
        if a.shape != (lora_rank, in_features) or b.shape != (out_features, lora_rank):
            raise ValueError(f"{module} in {folder} has the wrong shape. Is it another model's?")
        divisor = lora_rank**0.5 if options.get("use_rslora") else lora_rank
        b = b * _alpha(options, module) / divisor
        for matrix in a, b:
            if not matrix.to(dtype).isfinite().all():  # it would reach other adapters' tokens
                raise ValueError(f"{module} in {folder} is not finite. Use an earlier checkpoint.")
        matrices[name] = a.numpy().copy(), b.numpy()  # a copy outlives a change to the file
        digest.update(name.encode() + a.numpy().tobytes() + b.numpy().tobytes())
    if tensors or not matrices:
        found = min(tensors, default="no tensor")
        raise ValueError(f"{folder} has {found}. Adapt only the model's seven projections.")
    return Adapter(digest.digest(), matrices)


def _drop_unchanged_tables(folder: Path, tensors: dict[str, Tensor], config: EngineConfig) -> None:
    """PEFT's `save_embedding_layers` saves the base model's tables beside the adapter."""
    for name in EMBEDDING, LM_HEAD:
        saved = tensors.pop(f"base_model.model.{name}", None)
        if saved is None:
            continue
        checkpoint = read_checkpoint(config)
        other_name = LM_HEAD if name == EMBEDDING else EMBEDDING  # for a tied table
        base = checkpoint[name] if name in checkpoint else checkpoint[other_name]
        if not saved.equal(base.to(saved.dtype)):
            raise ValueError(f"{folder} changes {name}. Only plain LoRA works, so merge it.")


def _read_options(folder: Path) -> dict[str, Any]:
    options = read_json(folder / CONFIG_FILE)
    for key, value in options.items():
        if value and not UNDERSTOOD.fullmatch(key) and value not in HARMLESS.get(key, ()):
            raise ValueError(f"{folder} sets {key}={value!r}. Only plain LoRA works, so merge it.")
    return options


def _alpha(options: dict[str, Any], module: str) -> float:
    alpha = options.get("lora_alpha", 8)
    for pattern, own_alpha in (options.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            alpha = own_alpha
            break
    return check(f"lora_alpha in {CONFIG_FILE}", alpha, float)
