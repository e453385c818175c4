"""The choice between the Triton kernels and their PyTorch twins, made once at start-up."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Backend(NamedTuple):
    plan_attention: Callable[..., Any]
    paged_attention: Callable[..., Tensor]
    rope_and_write_kv: Callable[..., Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    silu_and_mul: Callable[..., Tensor]
    sample: Callable[..., Tensor]
    transposed_keys: bool

    def new_cache(self, shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [..., num_blocks, block_size, num_kv_heads, head_dim].

        They start uninitialised, so on a CPU a block costs no memory until it is written.
        """
        keys, values = like.new_empty(shape), like.new_empty(shape)
        if self.transposed_keys:  # the same shape, but a block's tokens are neighbours in memory
            keys = keys.view(*shape[:-3], *shape[-2:], shape[-3]).movedim(-1, -3)
        return keys, values


def load_backend(name: str, device: torch.device) -> Backend:
    if name == "torch":
        from nanoserve.kernels import attention_twin, layer_twins, sampling_twin

        return Backend(
            attention_twin.plan_attention, attention_twin.paged_attention,
            layer_twins.rope_and_write_kv, layer_twins.add_rms_norm, layer_twins.silu_and_mul,
            sampling_twin.sample, transposed_keys=True,
        )  # fmt: skip
    if importlib.util.find_spec("triton") is None:
        raise ValueError("backend='triton' needs Triton, which is for Linux. Use backend='torch'.")
    if device.type == "cpu":
        _start_interpreter()
    elif device.type == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("Triton's interpreter is on. For a GPU, start without TRITON_INTERPRET.")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default until Triton 3.10
    from nanoserve.kernels import activation, attention, norm, rope, sampling

    return Backend(
        attention.plan_attention, attention.paged_attention, rope.rope_and_write_kv,
        norm.add_rms_norm, activation.silu_and_mul, sampling.sample, transposed_keys=False,
    )  # fmt: skip


def _start_interpreter() -> None:
    """Have Triton run kernels with NumPy. It reads the switch once, when first imported."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            "backend='triton' on a CPU needs Triton's interpreter, but Triton was imported without "
            "it (transformers does that). Set TRITON_INTERPRET=1 before you start Python."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.runtime.interpreter as interpreter

    if sys.modules["triton"].__version__.startswith("3.6."):
        # It loops over a loaded bound through int(one-element array), which NumPy 2.4 refuses.
        def patch(tensor: type, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch
