"""The small kernels: the norm, the activation, and RoPE with the write into the KV cache."""

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.arguments import check_type, dense, group_size
from nanoserve.kernels.cpu.compiler import helper
from nanoserve.kernels.cpu.exp import exp
from nanoserve.kernels.cpu.tensors import CPU, FP32, Array
from nanoserve.kernels.cpu.threads import threaded

FEW_TOKENS = 4
NO_NORM = torch.empty(0, 0, dtype=FP32, device=CPU)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = dense(x, FP32, CPU)
    residual = dense(residual, FP32, CPU)
    weight = dense(weight, FP32, CPU)
    shape = x.shape
    if len(shape) != 2 or residual.shape != shape or weight.shape != (shape[1],):
        return reference.add_rms_norm(x, residual, weight, eps)  # it broadcasts, or says why not
    out = torch.empty_like(x)
    total = torch.empty_like(x)
    _add_rms_norm(shape[0], x, residual, weight, out, total, eps)
    return out, total


@helper
def _rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    sum_of_squares = np.float32(0)
    for i in range(len(x)):
        sum_of_squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(sum_of_squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@threaded("f4[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1], f4[:, ::1], f8", FEW_TOKENS)
def _add_rms_norm(
    start: int,
    end: int,
    x: Array,
    residual: Array,
    weight: Array,
    out: Array,
    total: Array,
    eps: float,
) -> None:
    for token in range(start, end):
        for i in range(x.shape[1]):
            total[token, i] = x[token, i] + residual[token, i]
        _rms_norm(total[token], weight, eps, out[token])


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate_up = dense(gate_up, FP32, CPU)
    shape = gate_up.shape
    if len(shape) != 2 or shape[1] % 2:
        return reference.silu_and_mul(gate_up)
    out = gate_up.new_empty(shape[0], shape[1] // 2)
    _silu_and_mul(shape[0], gate_up, out)
    return out


@threaded("f4[:, ::1], f4[:, ::1]", FEW_TOKENS)
def _silu_and_mul(start: int, end: int, gate_up: Array, out: Array) -> None:
    size = out.shape[1]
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
) -> Tensor:
    group = group_size(qkv, keys, values)
    num_blocks, block_size, num_kv_heads, head_dim = keys.shape
    num_tokens = qkv.shape[0]
    qkv = dense(qkv, FP32, CPU)
    cos = dense(cos, FP32, CPU, shape=(num_tokens, 1, head_dim))
    sin = dense(sin, FP32, CPU, shape=(num_tokens, 1, head_dim))
    slot_mapping = dense(slot_mapping, torch.int64, CPU, shape=(num_tokens,))
    norm = NO_NORM if norm is None else dense(norm, FP32, CPU, shape=(2, head_dim))
    check_type(keys, FP32, CPU)
    check_type(values, FP32, CPU)
    for slot in slot_mapping.tolist():
        if not 0 <= slot < num_blocks * block_size:
            raise IndexError(f"Slot {slot} lies outside a cache of shape {list(keys.shape)}.")
    query = qkv.new_empty(num_tokens, group * num_kv_heads, head_dim)
    _rope_and_write_kv(num_tokens, qkv, cos, sin, slot_mapping, keys, values, norm, query, eps)
    return query


@helper
def _rotate(x: Array, cos: Array, sin: Array, out: Array) -> None:
    half = len(x) // 2
    for d in range(half):
        out[d] = x[d] * cos[d] + x[half + d] * sin[d]
    for d in range(half):
        out[half + d] = x[half + d] * cos[half + d] + x[d] * sin[half + d]


@threaded(
    "f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i8[::1], f4[:, :, :, :], f4[:, :, :, :],"
    " f4[:, ::1], f4[:, :, ::1], f8",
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
    query: Array,
    eps: float,
) -> None:
    _, block_size, num_kv_heads, head_dim = keys.shape
    num_heads = query.shape[1]
    normed = np.empty(head_dim, np.float32)
    for token in range(start, end):
        block, offset = divmod(slot_mapping[token], block_size)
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
