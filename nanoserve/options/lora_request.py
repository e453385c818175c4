"""A LoRA adapter: as a user names it, and as it is once its files have been read."""

import os
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter. Name and id are labels for you: the engine knows adapters by content."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike  # a folder or a hub name


@dataclass(frozen=True)
class Adapter:
    """A LoRARequest's files, read and checked."""

    digest: bytes
    # By the base weight's name: A [lora_rank, in_features] and B [out_features, lora_rank].
    # B has been multiplied by the adapter's scale.
    matrices: dict[str, tuple[np.ndarray, np.ndarray]] = field(compare=False, repr=False)
