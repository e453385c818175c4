"""The small kernels: the norm, the activation, and RoPE with the write into the KV cache."""

import numpy as np

from nanoserve.kernels.cpu.arrays import empty
from nanoserve.kernels.cpu.compiler import helper
from nanoserve.kernels.cpu.exp import exp
from nanoserve.kernels.cpu.threads import share, threaded

FEW_TOKENS = 4  # below this, waking a second thread takes longer than the work
NO_NORM = np.empty((0, 0), np.float32)


def add_rms_norm(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    out = empty(*x.shape)
    total = empty(*x.shape)
    _add_rms_norm(x, residual, weight, eps, out, total, is_small=len(x) < FEW_TOKENS)
    return out, total


@helper
def _rms_norm(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    sum_of_squares = np.float32(0)
    for i in range(len(x)):
        sum_of_squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(sum_of_squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@threaded("f4[:, ::1], f4[:, ::1], f4[::1], f8, f4[:, ::1], f4[:, ::1]")
def _add_rms_norm(
    thread: int,
    num_threads: int,
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    eps: float,
    out: np.ndarray,
    total: np.ndarray,
) -> None:
    start, end = share(len(x), thread, num_threads)
    for token in range(start, end):
        for i in range(x.shape[1]):
            total[token, i] = x[token, i] + residual[token, i]
        _rms_norm(total[token], weight, eps, out[token])


def silu_and_mul(gate_up: np.ndarray) -> np.ndarray:
    out = empty(len(gate_up), gate_up.shape[1] // 2)
    _silu_and_mul(gate_up, out, is_small=len(out) < FEW_TOKENS)
    return out


@threaded("f4[:, ::1], f4[:, ::1]")
def _silu_and_mul(thread: int, num_threads: int, gate_up: np.ndarray, out: np.ndarray) -> None:
    num_tokens, size = out.shape
    start, end = share(num_tokens, thread, num_threads)
    for token in range(start, end):
        gate = gate_up[token, :size]
        up = gate_up[token, size:]
        for i in range(size):
            out[token, i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


def rope_and_write_kv(
    qkv: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    slot_mapping: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    norm: np.ndarray | None,
    eps: float,
) -> np.ndarray:
    _, _, num_kv_heads, head_dim = keys.shape
    query = empty(len(qkv), qkv.shape[1] - 2 * num_kv_heads, head_dim)
    if norm is None:
        norm = NO_NORM
    is_small = len(qkv) < FEW_TOKENS
    _rope_and_write_kv(
        qkv, cos, sin, slot_mapping, keys, values, norm, eps, query, is_small=is_small
    )
    return query


@helper
def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
    half = len(x) // 2
    for d in range(half):
        out[d] = x[d] * cos[d] + x[half + d] * sin[d]
    for d in range(half):
        out[half + d] = x[half + d] * cos[half + d] + x[d] * sin[half + d]


@threaded(
    "f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i8[::1], f4[:, :, :, :], f4[:, :, :, :],"
    " f4[:, ::1], f8, f4[:, :, ::1]"
)
def _rope_and_write_kv(
    thread: int,
    num_threads: int,
    qkv: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    slot_mapping: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    norm: np.ndarray,
    eps: float,
    query: np.ndarray,
) -> None:
    _, block_size, num_kv_heads, head_dim = keys.shape
    num_tokens, num_heads, _ = query.shape
    normed = np.empty(head_dim, np.float32)
    key = np.empty(head_dim, np.float32)
    start, end = share(num_tokens, thread, num_threads)
    for token in range(start, end):
        for head in range(num_heads):
            q = qkv[token, head]
            if len(norm):
                _rms_norm(q, norm[0], eps, normed)
                q = normed
            _rotate(q, cos[token, 0], sin[token, 0], query[token, head])

        block, offset = divmod(slot_mapping[token], block_size)
        for head in range(num_kv_heads):
            k = qkv[token, num_heads + head]
            v = qkv[token, num_heads + num_kv_heads + head]
            if len(norm):
                _rms_norm(k, norm[1], eps, normed)
                k = normed
            _rotate(k, cos[token, 0], sin[token, 0], key)
            for d in range(head_dim):
                keys[block, offset, head, d] = key[d]
            for d in range(head_dim):
                values[block, offset, head, d] = v[d]
