"""How a step's attention is cut into tiles. The plan is made once, and used by every layer.

A prompt's tiles divide its queries among them. A decode's few queries fit one tile, so its tiles
divide its context (split-KV). A step launches the kernel once for its decodes and once for its
prompts. To read a length on the host is to wait for the GPU, so the host works out only upper
bounds, from shapes. How many tiles each sequence gets is worked out on the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.kernels.arguments import dense
from nanoserve.kernels.backend import LONGEST_DECODE
from nanoserve.kernels.sizes import cdiv, next_power_of_2

MAX_SPLITS = 16
PROGRAMS_PER_PROCESSOR = 4  # several, so that one can compute while the others wait for memory


class Launch(NamedTuple):
    tile_seqs: Tensor  # [num_tiles]: each tile's sequence, or -1 for a surplus tile
    tile_starts: Tensor  # [num_seqs + 1]: where each sequence begins among the tiles
    tile_rows: int
    num_stages: int  # how deeply the loop's loads are pipelined
    is_decode: bool


class Plan(NamedTuple):
    shapes: tuple  # of the query, the keys and the values that it was made for
    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor
    longest_decode: int  # a sequence with more queries than this is a prompt
    tile_columns: int
    launches: list[Launch]

    def fit(self, query: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """These three, as the kernel needs them. Raises if they are not what was planned for."""
        shapes = query.shape, keys.shape, values.shape
        if shapes != self.shapes:
            raise ValueError(f"Attention was planned for {self.shapes}, and was given {shapes}.")
        return [dense(x, keys.dtype, self.seq_lens.device) for x in (query, keys, values)]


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

    # A fixed table, because autotuning would stall in mid-run. With fewer than 5 stages, a decode's
    # loop waits for all its loads before it computes, and so does a prompt's on Hopper.
    prompt_rows = 128 if head_dim <= 128 else 64
    tile_columns = 64 if head_dim <= 128 else 32
    prompt_stages = 5 if capability == 9 else 3
    decode_stages = 5
    if capability < 8 or keys.dtype == torch.float32:  # no tensor cores: shared memory is crowded
        prompt_rows = 32
        tile_columns //= 2
        prompt_stages = 3
        decode_stages = 3

    # A decode's tile has a row for each head of each query, drafts included. Tensor cores need 16
    # rows, and it may grow to half of a prompt's tile.
    most_queries = max(1, prompt_rows // 2 // group)
    longest_decode = min(max_query_len, most_queries, LONGEST_DECODE)
    decode_rows = max(16, next_power_of_2(longest_decode * group))
    prompt_rows = max(prompt_rows, decode_rows)

    query_lens = query_starts.diff()
    is_prompt = query_lens > longest_decode
    launches = []

    most_decodes = len(seq_lens) - num_prompts
    if most_decodes > 0:
        is_decode = (query_lens > 0) & ~is_prompt  # a graph's padding has no queries
        contexts = torch.where(is_decode, seq_lens, 0)
        # Cut all the contexts into walks of about one length, and enough of them to fill the chip.
        tiles_to_fill = cdiv(PROGRAMS_PER_PROCESSOR * processors, num_kv_heads)
        walk = cdiv(contexts.sum(), tiles_to_fill).clamp(min=tile_columns)
        counts = cdiv(contexts, walk).clamp(max=MAX_SPLITS)
        # Rounding up adds less than one tile for each decode.
        most_tiles = min(tiles_to_fill + most_decodes - 1, MAX_SPLITS * most_decodes)
        tiles = _assign_tiles(counts, most_tiles)
        launches.append(Launch(*tiles, decode_rows, decode_stages, is_decode=True))

    if max_query_len > longest_decode:
        tokens_per_tile = prompt_rows // group
        counts = torch.where(is_prompt, cdiv(query_lens, tokens_per_tile), 0)
        most_prompts = min(len(seq_lens), num_tokens // (longest_decode + 1))
        most_tiles = num_tokens // tokens_per_tile + most_prompts
        tiles = _assign_tiles(counts, most_tiles)
        launches.append(Launch(*tiles, prompt_rows, prompt_stages, is_decode=False))

    return Plan(
        shapes=(query_shape, keys.shape, keys.shape),
        query_starts=query_starts,
        seq_lens=seq_lens,
        block_table=block_table,
        longest_decode=longest_decode,
        tile_columns=tile_columns,
        launches=launches,
    )


def _assign_tiles(counts: Tensor, num_tiles: int) -> tuple[Tensor, Tensor]:
    """Counts [2, 0, 1] and 4 tiles give the sequences [0, 0, 2, -1] and the starts [0, 2, 2, 3]."""
    ends = counts.cumsum(0)
    tiles = torch.arange(num_tiles, device=counts.device)
    seqs = torch.searchsorted(ends, tiles, right=True)
    seqs = torch.where(tiles < ends[-1], seqs, -1)
    starts = F.pad(ends, (1, 0))  # puts a 0 in front
    return seqs.int(), starts.int()
