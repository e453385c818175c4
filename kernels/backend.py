"""What the model asks of a back end, and the choice of one, which is made once at start-up.

    torch    reference.py        says what each kernel computes, on any device and in any dtype
    triton   triton_backend.py   the kernels of the course, and the default on a GPU
    numba    cpu/                compiled loops, and the default on a CPU in fp32

A back end is a module that has the functions of `Backend`. They take and give ordinary tensors,
in any layout. Only a packed weight and attention's plan are a back end's own.
"""

import os
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from nanoserve.kernels import interpreter, reference
from nanoserve.refusals import BadValue

LONGEST_DECODE = 16  # no back end treats more queries than this as a decode with its drafts


class Matrix(Protocol):
    """A linear layer's weight: a Tensor, or what `pack` has made of one."""

    @property
    def nbytes(self) -> int: ...


# These are only passed from one call to the next, so each back end chooses their types.
OwnMatrix = TypeVar("OwnMatrix", bound=Matrix)
OwnPlan = TypeVar("OwnPlan")  # whatever attention works out once for all the layers of a step


class Backend(Protocol[OwnMatrix, OwnPlan]):
    def new_cache(self, shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [..., num_blocks, block_size, num_kv_heads, head_dim].

        They start uninitialised, so on a CPU a block costs no memory until it is written.
        """

    def pack(self, weight: Tensor) -> OwnMatrix:
        """[out_features, in_features] in the layout that is fastest, which may be its own."""

    def embed(self, token_ids: Tensor, table: OwnMatrix) -> Tensor:
        """Each token's row of the table: [num_tokens, hidden_size]."""

    def linear(self, x: Tensor, weight: OwnMatrix) -> Tensor:
        """x @ weight.T, from [num_tokens, in_features] to [num_tokens, out_features]."""

    def add_lora(self, y: Tensor, x: Tensor, a: Tensor, b: Tensor, lora_slots: Tensor) -> None:
        """Add x @ a[i].T @ b[i] to each token's y, where i is its LoRA slot, unless that is -1.

        `a` is [max_loras, fused_lora_rank, in_features], and `b` the same with out_features.
        """

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """norm(x + residual) and x + residual, each [num_tokens, hidden_size]."""

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, from [num_tokens, 2 * size] to [num_tokens, size]."""

    def rope_and_write_kv(
        self,
        qkv: Tensor,  # [num_tokens, num_heads + 2 * num_kv_heads, head_dim]
        cos: Tensor,  # [num_tokens, 1, head_dim], in fp32
        sin: Tensor,  # likewise, with its first half negated
        slot_mapping: Tensor,  # [num_tokens]: block * block_size + offset
        keys: Tensor,
        values: Tensor,
        norm: Tensor | None,  # [2, head_dim]: Qwen3's weights for a norm of q and of k
        eps: float,
    ) -> Tensor:
        """Rotate q and k, write k and v into the cache, and return q."""

    def plan_attention(
        self,
        query_starts: Tensor,  # [num_seqs + 1]
        seq_lens: Tensor,  # [num_seqs]
        block_table: Tensor,  # [num_seqs, most blocks]
        max_query_len: int,
        num_prompts: int,  # at least this many sequences have over LONGEST_DECODE queries
        query_shape: tuple[int, int, int],  # num_tokens, num_heads, head_dim
        keys: Tensor,  # any layer's, for its shape and type
    ) -> OwnPlan:
        """Divide up a step's attention."""

    def paged_attention(self, query: Tensor, keys: Tensor, values: Tensor, plan: OwnPlan) -> Tensor:
        """Causal attention of each query over its sequence, whose K and V are in the cache."""

    def sample(
        self,
        logits: Tensor,  # [num_logits_rows, vocab_size], in fp32; the rest are vectors
        temperature: Tensor,
        min_p: Tensor,
        top_k: Tensor,  # vocab_size turns it off
        top_p: Tensor,
        noise_keys: Tensor,  # see noise.py
    ) -> Tensor:
        """One token for each logits row."""


def load_backend(name: str, device: torch.device) -> Backend:
    """Triton and Numba are slow to import, so only the one that is asked for is."""
    if name == "triton":
        return _load_triton(device)
    if name == "numba":
        from nanoserve.kernels.cpu import numba_backend  # compiles it, or reads it from the disk

        return numba_backend
    return reference


def _load_triton(device: torch.device) -> Backend:
    if device.type == "cpu":
        interpreter.start()
    elif device.type == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        raise BadValue("Triton's interpreter is on. For a GPU, start without TRITON_INTERPRET.")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default until Triton 3.10
    from nanoserve.kernels import triton_backend

    return triton_backend
