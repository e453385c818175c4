"""Paged attention that reads the cache in place, for prompts and decodes alike.

As in the Triton kernel, a tile's rows are (query token, query head) pairs of one sequence and one
KV head, so each key and value that is loaded serves them all. A CPU has room for a tile's scores,
so the softmax is the ordinary one, between two matrix products like the one in matmul.py.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.cpu import simd
from nanoserve.kernels.cpu.arrays import empty, to_tensor
from nanoserve.kernels.cpu.compiler import helper
from nanoserve.kernels.cpu.exp import exp
from nanoserve.kernels.cpu.simd import LANES, ROWS
from nanoserve.kernels.cpu.threads import threaded

FEW_ROWS = 4  # a smaller tile, for a decode
KEY_LANES = 16  # the keys that are scored at once: a block of the default size


def new_cache(shape: tuple[int, ...], like: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The usual shape, but in memory one head's part of a block lies together, keys transposed."""
    *blocks, block_size, num_kv_heads, head_dim = shape
    keys = like.new_empty(*blocks, num_kv_heads, head_dim, block_size)
    values = like.new_empty(*blocks, num_kv_heads, block_size, head_dim)
    return keys.movedim(-1, -3).numpy(), values.movedim(-2, -3).numpy()


class Plan(NamedTuple):
    query_starts: np.ndarray
    seq_lens: np.ndarray
    block_table: np.ndarray


def plan_attention(
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_query_len: int,
    num_prompts: int,
    query_shape: tuple[int, int, int],
    keys: np.ndarray,
    *more: Any,
    **named: Any,
) -> Plan | list[reference.Sequence]:
    """A step that uses a further argument, such as a lab adds, is left to the reference."""
    if any(argument is not None for argument in (*more, *named.values())):
        usual = query_starts, seq_lens, block_table, max_query_len, num_prompts, query_shape
        return reference.plan_attention(*usual, to_tensor(keys), *more, **named)
    return Plan(query_starts.numpy(), seq_lens.numpy(), block_table.numpy())


def paged_attention(
    query: np.ndarray, keys: np.ndarray, values: np.ndarray, plan: Plan | list[reference.Sequence]
) -> np.ndarray:
    if not isinstance(plan, Plan):
        tensors = to_tensor(query), to_tensor(keys), to_tensor(values)
        return reference.paged_attention(*tensors, plan).numpy()
    keys = keys.transpose(0, 2, 3, 1)  # [num_blocks, num_kv_heads, head_dim, block_size]
    values = values.transpose(0, 2, 1, 3)  # [num_blocks, num_kv_heads, block_size, head_dim]
    out = empty(*query.shape)
    _attention(query, keys, values, *plan, out)
    return out


@helper
def _score(
    q: np.ndarray,
    keys: np.ndarray,
    blocks: np.ndarray,
    kv_head: int,
    length: int,
    scores: np.ndarray,
    rows: int,
) -> None:
    """scores[:rows, :length] = q[:rows] @ keys.T. What it writes beyond `length` means nothing."""
    _, _, head_dim, block_size = keys.shape
    for start in range(0, length, block_size):
        block = blocks[start // block_size]
        next_block = blocks[min(start + block_size, length - 1) // block_size]
        for offset in range(0, min(block_size, length - start), KEY_LANES):
            sums = simd.zero_vectors(ROWS, KEY_LANES)
            for d in range(head_dim):
                simd.prefetch(keys, (next_block, kv_head, d, offset), 0)
                k = simd.load(keys, (block, kv_head, d, offset), KEY_LANES)
                for row in range(rows):
                    sums[row] = simd.multiply_add(q[row, d], k, sums[row])
            for row in range(rows):
                simd.store(scores, (row, start + offset), sums[row])


@helper
def _exponentiate(scores: np.ndarray, visible: int, length: int) -> np.float32:
    """The softmax of the first `visible` scores, but for the division. Returns the divisor."""
    peak = scores[0]  # a NaN may not get into the peak, but its own weight stays NaN
    for i in range(visible):
        peak = simd.maximum(peak, scores[i])
    total = np.float32(0)
    for i in range(visible):
        scores[i] = exp(scores[i] - peak)
        total += scores[i]
    for i in range(visible, length):
        scores[i] = 0
    return total


@helper
def _mix(
    weights: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    kv_head: int,
    length: int,
    result: np.ndarray,
    rows: int,
) -> None:
    """result[:rows] = weights[:rows, :length] @ values."""
    _, _, block_size, head_dim = values.shape
    for d in range(0, head_dim, LANES):
        sums = simd.zero_vectors(ROWS, LANES)
        for start in range(0, length, block_size):
            block = blocks[start // block_size]
            next_block = blocks[min(start + block_size, length - 1) // block_size]
            block_weights = weights[:, start:]
            for offset in range(min(block_size, length - start)):
                for line in range(0, LANES, simd.CACHE_LINE):
                    simd.prefetch(values, (next_block, kv_head, offset, d), line)
                v = simd.load(values, (block, kv_head, offset, d), LANES)
                for row in range(rows):
                    sums[row] = simd.multiply_add(block_weights[row, offset], v, sums[row])
        for row in range(rows):
            simd.store(result, (row, d), sums[row])


@threaded(
    "f4[:, :, ::1], f4[:, :, :, ::1], f4[:, :, :, ::1], i4[::1], i4[::1], i4[:, ::1], f4[:, :, ::1]"
)
def _attention(
    thread: int,
    num_threads: int,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    query_starts: np.ndarray,
    seq_lens: np.ndarray,
    block_table: np.ndarray,
    out: np.ndarray,
) -> None:
    """The threads take the tiles in turn, so that each gets its share of every sequence."""
    _, num_kv_heads, head_dim, block_size = keys.shape
    group = query.shape[1] // num_kv_heads
    scale = np.float32(1 / np.sqrt(head_dim))
    tile = np.zeros((ROWS, head_dim), np.float32)  # unused rows are computed too, and ignored
    mixed = np.empty((ROWS, head_dim), np.float32)
    totals = np.empty(ROWS, np.float32)
    scores = np.empty((ROWS, block_table.shape[1] * block_size), np.float32)

    turn = 0
    for seq in range(len(seq_lens)):
        blocks = block_table[seq]
        first_token = query_starts[seq]
        num_queries = query_starts[seq + 1] - first_token
        num_cached = seq_lens[seq] - num_queries
        for kv_head in range(num_kv_heads):
            for first_row in range(0, num_queries * group, ROWS):
                turn += 1
                if turn % num_threads != thread:
                    continue
                rows = min(ROWS, num_queries * group - first_row)
                last_query = (first_row + rows - 1) // group
                length = num_cached + last_query + 1  # the positions that it sees

                for row in range(rows):
                    token, head = divmod(first_row + row, group)
                    q = query[first_token + token, kv_head * group + head]
                    for d in range(head_dim):
                        tile[row, d] = q[d] * scale
                if rows <= FEW_ROWS:
                    _score(tile, keys, blocks, kv_head, length, scores, FEW_ROWS)
                else:
                    _score(tile, keys, blocks, kv_head, length, scores, ROWS)
                for row in range(rows):
                    visible = num_cached + (first_row + row) // group + 1
                    totals[row] = _exponentiate(scores[row], visible, length)
                if rows <= FEW_ROWS:
                    _mix(scores, values, blocks, kv_head, length, mixed, FEW_ROWS)
                else:
                    _mix(scores, values, blocks, kv_head, length, mixed, ROWS)
                for row in range(rows):
                    token, head = divmod(first_row + row, group)
                    result = out[first_token + token, kv_head * group + head]
                    for d in range(head_dim):
                        result[d] = mixed[row, d] / totals[row]
