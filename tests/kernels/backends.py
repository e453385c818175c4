"""Each back end with its name, so that tests can be shared."""

from types import SimpleNamespace

import torch

from nanoserve.kernels.backend import load_backend
from tests.tiny import DEVICE


def named_backend(name):
    """Its `pack` always gives something that `linear` takes."""
    backend = load_backend(name, torch.device(DEVICE))

    def pack(weight):
        packed = backend.pack(weight)
        return weight if packed is None else packed

    return SimpleNamespace(**vars(backend) | {"name": name, "pack": pack})
