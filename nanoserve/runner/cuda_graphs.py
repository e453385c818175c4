"""Decode steps as CUDA graphs: one launch in place of hundreds.

A graph repeats recorded launches on the very same addresses and shapes. So there is one graph for
each of a few batch sizes, all reading one set of static buffers. A step copies its tensors there
and pads up to the next size. A padding sequence has length 0, and its token has -1 in the slot
mapping, so it reads and writes nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanoserve.runner.forward_batch import ForwardBatch

LARGEST_GRAPH = 512  # sequences


def buckets(max_num_seqs: int) -> list[int]:
    """The batch sizes that get a graph."""
    largest = min(max_num_seqs, LARGEST_GRAPH)
    smaller = [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest]
    return [*smaller, largest]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(runs: list[Callable[[], None]]) -> list[Any]:
    """The only GPU-only code here: a graph for each run, all in one pool of working memory."""
    pool = torch.cuda.graph_pool_handle()
    # One stream, because a freed block is reused only by the stream that it was made on. And our
    # own, because PyTorch's default stream for capture is tied to the first device that used it.
    stream = torch.cuda.Stream()
    graphs = []
    for run in runs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            run()
        graphs.append(graph)
    return graphs


class DecodeGraphs:
    def __init__(self, forward: Callable[[ForwardBatch], Tensor], largest: ForwardBatch) -> None:
        """Capture `forward`. `largest`, a decode batch of full size, becomes the static buffers."""
        self.static = largest
        self.hidden = torch.empty_like(forward(largest))  # [most sequences, hidden_size]
        self.sizes = buckets(len(largest.seq_lens))
        lora_choices = [False] if largest.lora_slots is None else [True, False]
        runs: dict[tuple[int, bool], Callable[[], None]] = {}
        for size in reversed(self.sizes):  # the largest first: the others fit in what it frees
            for with_lora in lora_choices:
                run = partial(self._forward_into, forward, self._static_batch(size, with_lora))
                run()  # compiling a kernel, or setting cuBLAS up, cannot be captured
                runs[size, with_lora] = run
        self.graphs = dict(zip(runs, capture(list(runs.values()))))

    def _static_batch(self, size: int, with_lora: bool) -> ForwardBatch:
        """The first `size` sequences of the static buffers."""
        static = self.static
        lora_slots = None
        if with_lora and static.lora_slots is not None:
            lora_slots = static.lora_slots[:size]
        return replace(
            static,
            token_ids=static.token_ids[:size],
            positions=static.positions[:size],
            slot_mapping=static.slot_mapping[:size],
            query_starts=static.query_starts[: size + 1],
            seq_lens=static.seq_lens[:size],
            block_table=static.block_table[:size],
            lora_slots=lora_slots,
        )

    def _forward_into(self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch) -> None:
        self.hidden[: len(batch.seq_lens)].copy_(forward(batch))

    def fits(self, batch: ForwardBatch) -> bool:
        return batch.max_query_len == 1 and len(batch.seq_lens) <= self.sizes[-1]

    def replay(self, batch: ForwardBatch) -> Tensor:
        static = self.static
        count, table_width = batch.block_table.shape
        static.token_ids[:count].copy_(batch.token_ids)
        static.positions[:count].copy_(batch.positions)
        static.slot_mapping[:count].copy_(batch.slot_mapping)
        static.slot_mapping[count:].fill_(-1)
        static.seq_lens[:count].copy_(batch.seq_lens)
        static.seq_lens[count:].zero_()
        static.block_table[:count, :table_width].copy_(batch.block_table)
        if batch.lora_slots is not None and static.lora_slots is not None:
            static.lora_slots[:count].copy_(batch.lora_slots)
        size = min(size for size in self.sizes if size >= count)
        self.graphs[size, batch.lora_slots is not None].replay()
        return self.hidden[:count]
