"""How a step's attention is cut into tiles. The plan is made once, and used by every layer.

A decode and a prompt want different tiles, so a step that has both gets a launch for each. Sizes
come from shapes alone, as upper bounds: to read a length on the host is to wait for the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.kernels.sizes import cdiv, next_power_of_2

MAX_SPLITS = 16


class Launch(NamedTuple):
    tile_seqs: Tensor  # [num_tiles]: each tile's sequence, or -1 for a surplus tile
    tile_numbers: Tensor  # [num_tiles]: each tile's place among that sequence's tiles
    tile_rows: int
    num_splits: int
    num_stages: int  # how deeply the loop's loads are pipelined


class Plan(NamedTuple):
    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int
    tile_columns: int
    launches: list[Launch]


def describe_chip(device: torch.device) -> tuple[int, int]:
    """Major compute capability and number of multiprocessors. The interpreter counts as one."""
    if device.type != "cuda":
        return 9, 1
    chip = torch.cuda.get_device_properties(device)
    return chip.major, chip.multi_processor_count


def plan_attention(
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_query_len: int,
    num_prompts: int,
    query_shape: tuple[int, int, int],
    keys: Tensor,
) -> Plan:
    num_tokens, num_heads, head_dim = query_shape
    num_kv_heads = keys.shape[2]
    group = num_heads // num_kv_heads
    capability, processors = describe_chip(keys.device)

    # A fixed table, because autotuning would stall in mid-run. Tensor cores need 16 rows, and
    # Hopper's faster ones 64. Without them (fp32, a T4), operands crowd shared memory.
    decode_rows = max(16, next_power_of_2(group))
    prompt_rows = 128 if head_dim <= 128 else 64
    tile_columns = 64 if head_dim <= 128 else 32
    prompt_stages = 5 if capability == 9 else 3  # with 3, Hopper's loop waits for all its loads
    if capability < 8 or keys.dtype == torch.float32:
        prompt_rows = 32
        tile_columns //= 2
        prompt_stages = 3
    prompt_rows = max(prompt_rows, decode_rows)

    query_lens = query_starts.diff()
    longest_decode = decode_rows // group  # a decode's queries, drafts included, fit one tile
    is_prompt = query_lens > longest_decode
    launches = []

    most_decodes = len(seq_lens) - num_prompts
    if most_decodes > 0:
        is_decode = (query_lens > 0) & ~is_prompt  # a graph's padding has no queries
        tiles = _assign_tiles(counts=is_decode.int(), num_tiles=most_decodes)
        # A graph has room for one sequence per token. With drafts, far fewer are really there, and
        # the chip needs more splits to be full.
        likely_decodes = most_decodes
        if max_query_len <= longest_decode:
            likely_decodes = cdiv(num_tokens, max_query_len)
        splits_to_fill_the_chip = 4 * processors // (likely_decodes * num_kv_heads)
        num_splits = max(1, min(MAX_SPLITS, splits_to_fill_the_chip))
        launches.append(Launch(*tiles, decode_rows, num_splits=num_splits, num_stages=3))

    if max_query_len > longest_decode:
        tokens_per_tile = prompt_rows // group
        counts = torch.where(is_prompt, (query_lens - 1) // tokens_per_tile + 1, 0)
        most_prompts = min(len(seq_lens), num_tokens // (longest_decode + 1))
        tiles = _assign_tiles(counts, num_tiles=num_tokens // tokens_per_tile + most_prompts)
        launches.append(Launch(*tiles, prompt_rows, num_splits=1, num_stages=prompt_stages))

    return Plan(query_starts, seq_lens, block_table, max_query_len, tile_columns, launches)


def _assign_tiles(counts: Tensor, num_tiles: int) -> tuple[Tensor, Tensor]:
    """Counts [2, 0, 1] and 4 tiles give sequences [-1, 2, 0, 0] and numbers [_, 0, 1, 0]."""
    ends = counts.cumsum(0)
    # Backwards, because a prompt's last tile has the longest walk and should start first.
    tiles = torch.arange(num_tiles - 1, -1, -1, device=counts.device)
    seqs = torch.searchsorted(ends, tiles, right=True).clamp(max=len(counts) - 1)
    first_tiles = ends - counts
    numbers = tiles - first_tiles[seqs]
    return torch.where(tiles < ends[-1], seqs, -1).int(), numbers.int()
