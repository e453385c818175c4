"""Decode steps as CUDA graphs: one launch in place of hundreds.

A graph repeats recorded launches on the very same addresses and shapes. So there is one graph for
each of a few batch sizes, all reading one set of static buffers. A step copies its tensors there
and pads up to the next size. A padding row has slot -1 and length 0: it writes and reads nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanoserve.runner.forward_batch import ForwardBatch

PER_ROW = "token_ids", "positions", "slots", "seq_lens", "block_table", "lora_slots"


def buckets(most: int) -> list[int]:
    return sorted({min(size, most) for size in (1, 2, 4, 8, *range(16, min(most, 512) + 16, 16))})


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(runs: list[Callable[[], None]]) -> list[Any]:
    """The only GPU-only code here: a graph for each run, all in one pool of working memory."""
    # One stream, because a freed block is reused only by the stream that it was made on. And our
    # own, because PyTorch's default stream for capture is tied to the first device that used it.
    shared: Any = {"pool": torch.cuda.graph_pool_handle(), "stream": torch.cuda.Stream()}
    graphs = [torch.cuda.CUDAGraph() for _ in runs]
    for graph, run in zip(graphs, runs):
        with torch.cuda.graph(graph, **shared, capture_error_mode="thread_local"):
            run()
    return graphs


class DecodeGraphs:
    def __init__(self, forward: Callable[[ForwardBatch], Tensor], largest: ForwardBatch) -> None:
        """Capture `forward`. `largest`, a decode batch of full size, becomes the static buffers."""
        self.static = largest
        self.hidden = torch.empty_like(forward(largest))  # [most rows, hidden_size]
        self.sizes = buckets(len(largest.seq_lens))
        runs: dict[tuple[int, bool], Callable[[], None]] = {}  # by size, and use of adapters
        for size in reversed(self.sizes):  # the largest first: the others fit in what it frees
            rows = {name: t[:size] for name in PER_ROW if (t := getattr(largest, name)) is not None}
            batch = replace(largest, **rows, query_starts=largest.query_starts[: size + 1])
            for with_lora in (True, False) if largest.lora_slots is not None else (False,):
                batch = batch if with_lora else replace(batch, lora_slots=None)
                run = runs[size, with_lora] = partial(self._forward_into, forward, batch)
                run()  # compiling a kernel, or setting cuBLAS up, cannot be captured
        self.graphs = dict(zip(runs, capture(list(runs.values()))))

    def _forward_into(self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch) -> None:
        self.hidden[: len(batch.seq_lens)].copy_(forward(batch))

    def fits(self, batch: ForwardBatch) -> bool:
        return batch.max_query_len == 1 and len(batch.seq_lens) <= self.sizes[-1]

    def replay(self, batch: ForwardBatch) -> Tensor:
        count = len(batch.seq_lens)
        for name in PER_ROW:
            if (tensor := getattr(batch, name)) is not None:
                corner = tuple(map(slice, tensor.shape))  # the block table may also be narrower
                getattr(self.static, name)[corner].copy_(tensor)
        self.static.slots[count:].fill_(-1)
        self.static.seq_lens[count:].zero_()
        size = next(size for size in self.sizes if size >= count)
        self.graphs[size, batch.lora_slots is not None].replay()
        return self.hidden[:count]
