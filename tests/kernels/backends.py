"""Each back end behind one face, which takes and gives tensors, so that tests can be shared."""

from types import SimpleNamespace

import torch

from nanoserve.kernels.backend import load_backend
from tests.tiny import DEVICE

ON_ARRAYS = (
    "linear",
    "add_lora",
    "add_rms_norm",
    "silu_and_mul",
    "rope_and_write_kv",
    "paged_attention",
)


def on_tensors(name):
    backend = load_backend(name, torch.device(DEVICE))

    def to_tensors(result):
        if isinstance(result, tuple):
            return tuple(map(backend.to_tensor, result))
        return None if result is None else backend.to_tensor(result)

    def convert(function):
        def call(*args):
            arrays = [backend.from_tensor(x) if torch.is_tensor(x) else x for x in args]
            return to_tensors(function(*arrays))

        return call

    def plan_attention(*args):
        return backend.plan_attention(*args[:6], backend.from_tensor(args[6]), *args[7:])

    def pack(weight):
        packed = backend.pack(weight)
        return weight if packed is None else packed

    return SimpleNamespace(
        name=name,
        sample=backend.sample,
        plan_attention=plan_attention,
        pack=pack,
        new_cache=lambda *args: to_tensors(backend.new_cache(*args)),
        embed=lambda *args: to_tensors(backend.embed(*args)),
        **{function: convert(getattr(backend, function)) for function in ON_ARRAYS},
    )
