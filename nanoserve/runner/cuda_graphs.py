"""Decode steps as CUDA graphs: one launch in place of hundreds.

A graph repeats recorded launches on the very same addresses and shapes. So there is one graph for
each of a few numbers of tokens, and a step is padded up to the next. Which sequence each token
belongs to is only data, so the same graphs serve steps with and without speculative tokens.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.static_inputs import StaticInputs

# In tokens. A still larger step keeps the GPU busy for longer than Python needs to launch it.
SIZES = 1, 2, 4, 8, *range(16, 512, 16), *range(512, 2048 + 1, 128)


def buckets(most_tokens: int) -> list[int]:
    """The numbers of tokens that get a graph."""
    largest = min(most_tokens, SIZES[-1])
    return [size for size in SIZES if size < largest] + [largest]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def new_stream(device: torch.device) -> Any:
    """An engine captures on one stream of its own, for all its life.

    cuBLAS keeps a workspace for each stream, so a new stream for each capture would leak them. And
    a graph's end may free its stream's workspace, so two engines must not share one.
    """
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def capture(runs: list[Callable[[], None]], stream: Any) -> list[Any]:
    """A graph for each run, all in one pool of working memory."""
    with torch.cuda.stream(stream):  # so that the workspace is made now, outside that pool
        matrix = torch.ones(16, 16, device=stream.device)
        torch.mm(matrix, matrix)
    pool = torch.cuda.graph_pool_handle()
    graphs = []
    was_collecting = gc.isenabled()
    gc.disable()  # or it might close a forgotten engine, whose graphs must not end in mid-capture
    try:
        for run in runs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                run()
            graphs.append(graph)
    finally:
        if was_collecting:
            gc.enable()
    return graphs


class DecodeGraphs:
    def __init__(
        self, forward: Callable[[ForwardBatch], Tensor], largest: ForwardBatch, stream: Any
    ) -> None:
        """Capture `forward`, for decode steps up to the size of `largest`."""
        self.max_num_seqs = len(largest.seq_lens)
        self.max_query_len = largest.max_query_len
        self.sizes = buckets(len(largest.token_ids))
        self.inputs = StaticInputs(largest, largest.token_ids.device)
        self.hidden = torch.empty_like(forward(largest))  # [most tokens, hidden_size]
        lora_choices = [False] if largest.lora_slots is None else [True, False]
        runs: dict[tuple[int, bool], Callable[[], None]] = {}
        for size in reversed(self.sizes):  # the largest first: the others fit in what it frees
            for with_lora in lora_choices:
                batch = self.inputs.first(size, min(size, self.max_num_seqs), with_lora)
                run = partial(self._forward_into, forward, batch)
                run()  # compiling a kernel cannot be captured
                runs[size, with_lora] = run
        self.graphs = dict(zip(runs, capture(list(runs.values()), stream)))

    def _forward_into(self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch) -> None:
        self.hidden[: len(batch.token_ids)].copy_(forward(batch))

    def fits(self, batch: ForwardBatch) -> bool:
        if batch.prompt_embeds is not None:
            return False
        return batch.max_query_len <= self.max_query_len and len(batch.token_ids) <= self.sizes[-1]

    def replay(self, batch: ForwardBatch) -> Tensor:
        """`batch` is what `inputs.load` has just returned."""
        num_tokens = len(batch.token_ids)
        size = min(size for size in self.sizes if size >= num_tokens)
        self.graphs[size, batch.lora_slots is not None].replay()
        return self.hidden[:num_tokens]
