"""Each back end with its name, so that tests can be shared."""

from types import SimpleNamespace

import torch

from nanoserve.kernels.backend import load_backend
from tests.tiny import DEVICE


def named_backend(name):
    backend = load_backend(name, torch.device(DEVICE))
    return SimpleNamespace(**vars(backend), name=name)
