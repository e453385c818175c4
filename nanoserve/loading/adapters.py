"""Reads LoRA adapters from PEFT's files. What would not be plain LoRA is refused."""

import hashlib
import os
import re
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoserve.loading import checkpoint
from nanoserve.loading.checkpoint import EMBEDDING, INDEX, LM_HEAD, SINGLE
from nanoserve.loading.hub import locate, read_json
from nanoserve.loading.prompts import PromptReader
from nanoserve.loading.tokenizer import TOKENIZER_FILES, Tokenizer
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig, log
from nanoserve.options.lora_request import Adapter, LoRARequest
from nanoserve.refusals import BadValue, MissingFile

ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
FILES = ADAPTER_CONFIG, WEIGHTS_FILE, *TOKENIZER_FILES
HELLO = [{"role": "user", "content": "Hello"}]
# The tensors show what is adapted, and any that is not plain LoRA's is refused. These options
# change the arithmetic even so. PEFT itself ignores options that it does not know.
VARIANTS = "use_dora use_qalora use_bdlora alora_invocation_tokens layer_replication arrow_config"
ALTERS_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"  # init_lora_weights
ONLY_FOR_TRAINING = r"\.lora_(velora|monteclora)_"  # in a tensor's name

Shapes = dict[str, tuple[int, ...]]  # (out_features, in_features), by the base weight's name


def check_for_an_adapter(config: EngineConfig, folder: Path) -> None:
    """A trainer that uses PEFT saves an adapter where it would otherwise save a model."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    model = config.model
    way_out = f"--lora {model}, or in Python a lora_request"
    if (folder / "config.json").exists():
        locate(model, [SINGLE, INDEX], config.revision, any_of=True)
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        raise MissingFile(f"{model} is an adapter. Give its base model, {base}, and {way_out}.")
    log.warning("%s also has an adapter. Unless it is merged already, add %s.", model, way_out)


class AdapterReader:
    """Remembers the adapters that it has read, for as long as their files stay the same."""

    def __init__(self, prompts: PromptReader, shapes: Shapes) -> None:
        self.config = prompts.config
        self._locate = lru_cache(64)(partial(locate, files=FILES))
        self._read = lru_cache(64)(lambda folder, stamps: read_adapter(folder, prompts, shapes))

    def read(self, lora_request: LoRARequest) -> Adapter:
        if not self.config.enable_lora:
            raise BadValue("A lora_request needs an engine that was made with enable_lora=True.")
        check("lora_request", lora_request, LoRARequest)
        name = os.fspath(lora_request.lora_path)
        folder = Path(name).resolve() if os.path.isdir(name) else self._locate(name)
        stats = [path.stat() for path in folder.glob("adapter_*")]
        # As a part of the key, the stamps have an adapter that is saved again read again.
        stamps = frozenset((stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for stat in stats)
        return self._read(folder, stamps)


def read_adapter(folder: Path, prompts: PromptReader, shapes: Shapes) -> Adapter:
    config = prompts.config
    options = _read_options(folder)
    saved = checkpoint.read_tensors(folder / WEIGHTS_FILE)
    # A raw state dict also has the adapter's own name, as in lora_A.default.weight.
    tensors = {re.sub(r"(lora_[AB])\.\w+\.", r"\1.", name): saved[name] for name in saved}
    if len(tensors) < len(saved):
        raise BadValue(f"{folder} holds several adapters. Save each with save_pretrained.")
    dtype = getattr(torch, config.dtype)
    matrices = {}
    digest = hashlib.sha256()
    for name, (out_features, in_features) in shapes.items():
        module = name.removesuffix(".weight")
        a_name = f"{module}.lora_A.weight"
        b_name = f"{module}.lora_B.weight"
        if a_name not in tensors or b_name not in tensors:
            continue
        a = tensors.pop(a_name).float()
        b = tensors.pop(b_name).float()
        lora_rank = len(a)
        if lora_rank > config.max_lora_rank:
            raise BadValue(
                f"{folder} has rank {lora_rank}. Raise max_lora_rank from {config.max_lora_rank}."
            )
        if a.shape != (lora_rank, in_features) or b.shape != (out_features, lora_rank):
            raise BadValue(f"{module} in {folder} has the wrong shape. Is it another model's?")
        divisor = lora_rank**0.5 if options.get("use_rslora") else lora_rank
        b = b * _alpha(options, module) / divisor
        for matrix in a, b:
            if not matrix.to(dtype).isfinite().all():  # it would reach other adapters' tokens
                raise BadValue(f"{module} in {folder} is not finite. Use an earlier checkpoint.")
        matrices[name] = a.numpy().copy(), b.numpy()  # a copy outlives a change to the file
        digest.update(name.encode() + a.numpy().tobytes() + b.numpy().tobytes())
    _refuse_the_rest(folder, tensors, config)
    _refuse_another_chat_format(folder, prompts)
    if not matrices:
        raise BadValue(f"{folder} has no tensor for any of the model's seven projections.")
    return Adapter(digest.digest(), matrices)


def _refuse_the_rest(folder: Path, tensors: dict[str, Tensor], config: EngineConfig) -> None:
    """PEFT may save some of the base model's own tensors too. That is harmless if unchanged."""
    model = checkpoint.read_checkpoint(config) if tensors and config.load_format != "dummy" else {}
    other_names = {EMBEDDING: LM_HEAD, LM_HEAD: EMBEDDING}  # for a tied table
    for name, saved in tensors.items():
        if re.search(ONLY_FOR_TRAINING, name):
            continue
        name = name.replace(".base_layer.", ".")
        base = model.get(name, model.get(other_names.get(name, name)))
        if base is None:
            raise BadValue(f"{folder} has {name}. Adapt only the model's seven projections.")
        if not saved.equal(base.to(saved.dtype)):
            cause = "as bias and modules_to_save do"
            raise BadValue(f"{folder} changes {name}, {cause}. Only plain LoRA works: merge it.")


def _refuse_another_chat_format(folder: Path, prompts: PromptReader) -> None:
    """A trainer saves its tokenizer beside the adapter, and the engine uses the base model's."""
    base = prompts.tokenizer
    if base is None or not (folder / "tokenizer.json").exists():
        return
    own = Tokenizer(folder)
    fits = own.eos_token_id in (None, *prompts.model_config.eos_token_ids)
    for token, added in own.backend.get_added_tokens_decoder().items():
        if token < prompts.model_config.vocab_size and added.content != own.named.get("pad_token"):
            ids = own.encode(added.content, add_special_tokens=False)
            fits &= ids == base.encode(added.content, add_special_tokens=False)
    with suppress(BadValue):  # without a template of its own, it has kept to the model's
        options: Any = {"conversation": HELLO, "tokenize": False, "add_generation_prompt": True}
        fits &= own.apply_chat_template(**options) == base.apply_chat_template(**options)
    if not fits:
        raise BadValue(
            f"{folder} was trained with another chat template, EOS or added tokens. Merge it, "
            "or put its tokenizer's files and its template into a copy of the model's folder."
        )


def _read_options(folder: Path) -> dict[str, Any]:
    options = read_json(folder / ADAPTER_CONFIG)
    refused = [key for key in VARIANTS.split() if options.get(key)]
    if str(options.get("peft_type") or "LORA").upper() != "LORA":
        refused.append("peft_type")
    if str(options.get("init_lora_weights")).lower().startswith(ALTERS_THE_BASE):
        refused.append("init_lora_weights")
    if refused:
        setting = f"{refused[0]}={options[refused[0]]!r}"
        raise BadValue(f"{folder} sets {setting}. Only plain LoRA works, so merge it.")
    return options


def _alpha(options: dict[str, Any], module: str) -> float:
    alpha = options.get("lora_alpha", 8)
    for pattern, own_alpha in (options.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            alpha = own_alpha
            break
    return check(f"lora_alpha in {ADAPTER_CONFIG}", alpha, float)
