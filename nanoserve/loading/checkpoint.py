"""Where weights come from: safetensors files, single or sharded, or random numbers."""

import os
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nanoserve.loading.hub import locate, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is mapped, not read: a tensor takes memory only once it is used."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing. Only safetensors weights are read, not .bin or GGUF: download it "
            "again, or convert the model with `save_pretrained`."
        )
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut off ({error}). Download it again.") from None


def read_checkpoint(model: str | os.PathLike) -> dict[str, Tensor]:
    folder = locate(model, ["config.json", "*.safetensors", INDEX])
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return read_tensors(folder / SINGLE)
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    tensors: dict[str, Tensor] = {}
    for file in sorted({str(file) for file in weight_map.values()}):
        if Path(file).name != file:
            raise ValueError(f"{folder / INDEX} names {file!r}. Shards must lie in its own folder.")
        tensors |= read_tensors(folder / file)
    return tensors


def dummy_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Seeded by name, so that every rank and every run makes up the same model."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(-0.04, 0.04, generator=generator).bfloat16()
