"""Weights for load_format="dummy" that are made up on the device itself.

The engine makes them on the CPU, so that they are the same on every device. For 8 billion weights
that takes minutes, and a GPU takes a moment.
"""

import zlib

import torch

from nanoserve.worker import reload

# Qwen3 norms each query and key, so this scales the scores. At 1, attention over a long context is
# nearly a plain mean, which stays much the same if a kernel loses a part of that context.
QUERY_SCALE = 3


def seeded_generator(name, device):
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def make_up_on(device, monkeypatch):
    def made_up(name, shape):
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
        generator = seeded_generator(name, device)
        if not name.endswith("norm.weight"):
            return weight.uniform_(-0.04, 0.04, generator=generator)
        weight.uniform_(0.5, 1.5, generator=generator)
        return weight * QUERY_SCALE if name.endswith("q_norm.weight") else weight

    monkeypatch.setattr(reload, "dummy_tensor", made_up)
