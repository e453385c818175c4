"""The small kernels: the norm, the activation, and RoPE with the write into the KV cache."""

from typing import Any

import numpy as np
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.arguments import any_given
from nanoserve.kernels.cpu.compiler import inlined
from nanoserve.kernels.cpu.exp import exp
from nanoserve.kernels.cpu.tensors import Array, Unfit, check_types, empty
from nanoserve.kernels.cpu.threads import threaded

FEW_TOKENS = 4
NO_NORM = empty(0, 0)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    shape = x.shape
    out = empty(*shape)
    total = empty(*shape)
    try:
        _add_rms_norm(shape[0] if shape else 0, x, residual, weight, eps, out, total)
    except Unfit:
        check_types(x, residual, weight)
        return reference.add_rms_norm(x, residual, weight, eps)
    return out, total


@inlined
def _rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    sum_of_squares = np.float32(0)
    for i in range(len(x)):
        sum_of_squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(sum_of_squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@threaded("f4[:, ::1], f4[:, ::1], f4[::1], f8, f4[:, ::1], f4[:, ::1]", FEW_TOKENS)
def _add_rms_norm(
    start: int,
    end: int,
    x: Array,
    residual: Array,
    weight: Array,
    eps: float,
    out: Array,
    total: Array,
) -> None:
    if residual.shape != x.shape or len(weight) != x.shape[1]:
        raise Unfit
    for token in range(start, end):
        for i in range(x.shape[1]):
            total[token, i] = x[token, i] + residual[token, i]
        _rms_norm(total[token], weight, eps, out[token])


def silu_and_mul(gate_up: Tensor) -> Tensor:
    shape = gate_up.shape
    out = empty(shape[0], shape[-1] // 2)
    try:
        _silu_and_mul(shape[0], gate_up, out)
    except Unfit:
        check_types(gate_up)
        return reference.silu_and_mul(gate_up)
    return out


@threaded("f4[:, ::1], f4[:, ::1]", FEW_TOKENS)
def _silu_and_mul(start: int, end: int, gate_up: Array, out: Array) -> None:
    size = out.shape[1]
    if gate_up.shape[1] != 2 * size:
        raise Unfit
    for token in range(start, end):
        gate = gate_up[token, :size]
        up = gate_up[token, size:]
        for i in range(size):
            out[token, i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


def rope_and_write_kv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slot_mapping: Tensor,
    keys: Tensor,
    values: Tensor,
    norm: Tensor | None,
    eps: float,
    *more: Any,
    **named: Any,
) -> Tensor:
    usual = qkv, cos, sin, slot_mapping, keys, values, norm, eps
    if any_given(more, named):
        return reference.rope_and_write_kv(*usual, *more, **named)
    num_tokens, num_all_heads, head_dim = qkv.shape
    query = empty(num_tokens, num_all_heads - 2 * keys.shape[2], head_dim)
    weights = NO_NORM if norm is None else norm
    try:
        _rope_and_write_kv(
            num_tokens, qkv, cos, sin, slot_mapping, keys, values, weights, eps, query
        )
    except Unfit:
        check_types(qkv, cos, sin, keys, values, weights)
        return reference.rope_and_write_kv(*usual)
    return query


@inlined
def _rotate(x: Array, cos: Array, sin: Array, out: Array) -> None:
    half = len(x) // 2
    for d in range(half):
        out[d] = x[d] * cos[d] + x[half + d] * sin[d]
    for d in range(half):
        out[half + d] = x[half + d] * cos[half + d] + x[d] * sin[half + d]


@threaded(
    "f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i8[::1], f4[:, :, :, :], f4[:, :, :, :],"
    " f4[:, ::1], f8, f4[:, :, ::1]",
    FEW_TOKENS,
)
def _rope_and_write_kv(
    start: int,
    end: int,
    qkv: Array,
    cos: Array,
    sin: Array,
    slot_mapping: Array,
    keys: Array,
    values: Array,
    norm: Array,
    eps: float,
    query: Array,
) -> None:
    num_blocks, block_size, num_kv_heads, head_dim = keys.shape
    num_tokens, num_heads, _ = query.shape
    angles_fit = cos.shape == sin.shape == (num_tokens, 1, head_dim)
    heads_fit = qkv.shape[2] == head_dim and head_dim % 2 == 0 and values.shape == keys.shape
    norm_fits = len(norm) == 0 or norm.shape == (2, head_dim)
    if not (angles_fit and len(slot_mapping) == num_tokens and heads_fit and norm_fits):
        raise Unfit
    normed = np.empty(head_dim, np.float32)
    for token in range(start, end):
        block, offset = divmod(slot_mapping[token], block_size)
        if not 0 <= block < num_blocks:
            raise Unfit
        for head in range(num_heads + num_kv_heads):  # the queries, and then the keys
            x = qkv[token, head]
            is_key = head >= num_heads
            if len(norm):
                _rms_norm(x, norm[int(is_key)], eps, normed)
                x = normed
            if is_key:
                _rotate(x, cos[token, 0], sin[token, 0], keys[block, offset, head - num_heads])
                for d in range(head_dim):
                    values[block, offset, head - num_heads, d] = qkv[token, head + num_kv_heads, d]
            else:
                _rotate(x, cos[token, 0], sin[token, 0], query[token, head])
