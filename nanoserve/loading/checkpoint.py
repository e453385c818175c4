"""Where weights come from: safetensors files, single or sharded, or random numbers."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nanoserve.loading.hub import locate, read_json
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig, log
from nanoserve.refusals import BadValue, MissingFile, refusing

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
WRAPPERS = r"^((model|base_model|pretrained_model|module)\.)+"
INNER_WRAPPERS = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."  # of any layer
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def full_name(name: str) -> str:
    """The name that `AutoModelForCausalLM` has for a tensor, whatever held the model when saved."""
    bare = re.sub(WRAPPERS, "", re.sub(INNER_WRAPPERS, "", name))
    return f"model.{bare}" if bare.startswith(("embed_tokens.", "layers.", "norm.")) else bare


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is mapped, not read: a tensor takes memory only once it is used."""
    if not path.is_file():
        raise MissingFile(
            f"{path} is missing. Only safetensors weights are read, not .bin or GGUF: download it "
            "again, or convert the model with `save_pretrained`."
        )
    with refusing((SafetensorError, OSError), f"{path} is damaged or cut off. Download it again."):
        tensors = load_file(path)
    return {full_name(name): tensor for name, tensor in tensors.items()}


def read_checkpoint(config: EngineConfig) -> dict[str, Tensor]:
    """Only the files that are read are fetched. A repository may hold many more."""
    folder = locate(config.model, [SINGLE, INDEX], config.revision, any_of=True)
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return read_tensors(folder / SINGLE)
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    tensors: dict[str, Tensor] = {}
    for file in sorted({str(file) for file in weight_map.values()}):
        if Path(file).name != file:
            raise BadValue(f"{folder / INDEX} names {file!r}. Shards must lie in its own folder.")
        locate(config.model, [file], config.revision, any_of=True)
        tensors |= read_tensors(folder / file)
    return tensors


def without_unused(tensors: dict[str, Tensor], num_layers: int) -> dict[str, Tensor]:
    """Leave out other heads and surplus layers. An unknown tensor of our own parts stays."""
    layers = [f"model.layers.{index}." for index in range(num_layers)]
    our_parts = "model.embed_tokens.", "model.norm.", "lm_head.", *layers
    unused = [name for name in tensors if not name.startswith(our_parts)]
    if unused:
        log.warning("The model does not use %d tensor(s), %r for one.", len(unused), unused[0])
    return {name: tensor for name, tensor in tensors.items() if name.startswith(our_parts)}


def untied_if_need_be(config: EngineConfig, model_config: ModelConfig) -> ModelConfig:
    """Training can pull two tied tables apart, and leave config.json as it was."""
    if not model_config.tied_embeddings or config.load_format == "dummy":
        return model_config
    tensors = read_checkpoint(config)
    if EMBEDDING not in tensors or LM_HEAD not in tensors:
        return model_config
    if tensors[EMBEDDING].equal(tensors[LM_HEAD]):
        return model_config
    log.warning("config.json ties %s to the embedding, but they differ. Both are kept.", LM_HEAD)
    return replace(model_config, tied_embeddings=False)


def dummy_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Seeded by name, so that every rank and every run makes up the same model."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(-0.04, 0.04, generator=generator).bfloat16()
