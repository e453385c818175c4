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


def capture(run: Callable[[], Any], pool: Any) -> Any:
    """The only GPU-only code here. The graph shares its working memory with `pool`'s, if given."""
    graph = torch.cuda.CUDAGraph()
    # A stream of our own, because PyTorch's default for capture is tied to the first device used.
    with torch.cuda.graph(graph, pool and pool.pool(), torch.cuda.Stream(), "thread_local"):
        run()
    return graph


class DecodeGraphs:
    def __init__(self, forward: Callable[[ForwardBatch], Tensor], largest: ForwardBatch) -> None:
        """Capture `forward`. `largest`, a decode batch of full size, becomes the static buffers."""
        self.static = largest
        self.hidden = torch.empty_like(forward(largest))  # [most rows, hidden_size]
        self.sizes = buckets(len(largest.seq_lens))
        self.graphs: dict[tuple[int, bool], Any] = {}  # by size, and whether adapters are in use
        first = None
        for size in reversed(self.sizes):  # the largest first: the others fit in what it frees
            rows = {name: t[:size] for name in PER_ROW if (t := getattr(largest, name)) is not None}
            batch = replace(largest, **rows, query_starts=largest.query_starts[: size + 1])
            for with_lora in (True, False) if largest.lora_slots is not None else (False,):
                batch = batch if with_lora else replace(batch, lora_slots=None)
                run = partial(self._forward_into, forward, batch)
                run()  # compiling a kernel, or setting cuBLAS up, cannot be captured
                graph = self.graphs[size, with_lora] = capture(run, first)
                first = first or graph

    def _forward_into(self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch) -> None:
        self.hidden[: len(batch.seq_lens)].copy_(forward(batch))

    def fits(self, batch: ForwardBatch) -> bool:
        return batch.max_query_len == 1 and len(batch.seq_lens) <= self.sizes[-1]

    def replay(self, batch: ForwardBatch) -> Tensor:
        count = len(batch.seq_lens)
        for name in PER_ROW:
            if (tensor := getattr(batch, name)) is not None:
                getattr(self.static, name)[tuple(map(slice, tensor.shape))].copy_(tensor)
        self.static.slots[count:].fill_(-1)
        self.static.seq_lens[count:].zero_()
        size = next(size for size in self.sizes if size >= count)
        self.graphs[size, batch.lora_slots is not None].replay()
        return self.hidden[:count]
