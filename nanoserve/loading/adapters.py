"""LoRA adapters: reading PEFT's files, and writing an adapter into one of the device's slots.

Each projection holds every slot's matrices, stacked: A as [slots, ranks, in_features] and B as
[slots, ranks, out_features]. A fused projection gives each of its parts `max_lora_rank` of the
ranks. Whatever an adapter does not use is zero. The back end's `add_lora` has the two products.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch

from nanoserve.loading.checkpoint import read_tensors
from nanoserve.loading.hub import read_json
from nanoserve.options.checks import check
from nanoserve.options.outputs import Adapter
from nanoserve.runner.weights import Weights

ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
# Options that we honour, or that cannot change the arithmetic. Any other must be off, so one that
# PEFT adds tomorrow is refused, not ignored. The tensors themselves show what is adapted.
UNDERSTOOD = re.compile(
    "r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|lora_dropout"
    "|layers_to_transform|task_type|auto_mapping|peft_version|base_model_name_or_path|revision"
    "|inference_mode|megatron_core|qalora_group_size|ensure_weight_tying"
)
# Other initialisations (PiSSA, OLoRA, LoftQ) also alter the base model.
HARMLESS = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian")}


def read_adapter(weights: Weights, max_rank: int, folder: Path) -> Adapter:
    options = read_json(folder / ADAPTER_FILES[0])
    for key, value in options.items():
        if value and not UNDERSTOOD.fullmatch(key) and value not in HARMLESS.get(key, ()):
            raise ValueError(f"{folder} sets {key}={value!r}. Only plain LoRA works, so merge it.")
    tensors = read_tensors(folder / ADAPTER_FILES[1])
    matrices, digest = {}, hashlib.sha256()
    for name in (name for linear in weights.projections for name in linear.pieces):
        module = name.removesuffix(".weight")
        keys = [f"base_model.model.{module}.lora_{matrix}.weight" for matrix in "AB"]
        if not all(key in tensors for key in keys):
            continue
        a, b = (tensors.pop(key).float() for key in keys)
        rank, (height, width) = len(a), weights.shape(name)
        if rank > max_rank:
            raise ValueError(f"{folder} has rank {rank}. Raise max_lora_rank from {max_rank}.")
        b = b * _alpha(options, module) / (rank**0.5 if options.get("use_rslora") else rank)
        if (a.shape, b.shape) != ((rank, width), (height, rank)):
            raise ValueError(f"{module} in {folder} has the wrong shape. Is it another model's?")
        if not all(m.to(weights.dtype).isfinite().all() for m in (a, b)):  # would reach other slots
            raise ValueError(f"{module} in {folder} is not finite. Use an earlier checkpoint.")
        matrices[name] = a.numpy().copy(), b.numpy()  # a copy outlives a change to the file
        digest.update(name.encode() + a.numpy().tobytes() + b.numpy().tobytes())
    if tensors or not matrices:
        found = min(tensors, default="no tensor")
        raise ValueError(f"{folder} has {found}. Adapt only the model's seven projections.")
    return Adapter(digest.digest(), matrices)


def _alpha(options: dict[str, Any], module: str) -> float:
    patterns = (options.get("alpha_pattern") or {}).items()
    matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matches, options.get("lora_alpha", 8))
    return check(f"lora_alpha in {ADAPTER_FILES[0]}", alpha, float)


def allocate_slots(weights: Weights, num_slots: int, max_rank: int) -> None:
    like = torch.empty(0, dtype=weights.dtype, device=weights.device)
    for linear in weights.projections:
        (height, width), shape = linear.data.shape, (num_slots, max_rank * len(linear.pieces))
        a = like.new_zeros(*shape, width)
        b = like.new_zeros(*shape, height)
        linear.lora = weights.kernels.from_tensor(a), weights.kernels.from_tensor(b)


def fill_slot(weights: Weights, slot: int, adapter: Adapter) -> None:
    for linear in weights.projections:
        assert linear.lora is not None
        stacks = map(weights.kernels.to_tensor, linear.lora)
        parts = (stack[slot].zero_().chunk(len(linear.pieces)) for stack in stacks)
        for (name, piece), part_a, part_b in zip(linear.pieces.items(), *parts):
            if name in adapter.matrices:  # sharded as the base weight is
                a, b = map(torch.from_numpy, adapter.matrices[name])
                part_a[: len(a)] = a[:, piece.columns]
                part_b[: len(a), linear.spans[name]] = b[piece.rows].T
