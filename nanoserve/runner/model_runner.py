"""Runs a ForwardBatch. Holds all that lives on the device: weights, KV cache and graphs."""

from typing import Any

import torch
from torch import Tensor

from nanoserve.kernels.backend import load_backend
from nanoserve.loading.checkpoint import dummy_tensor, read_checkpoint
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner import sampler
from nanoserve.runner.cuda_graphs import DecodeGraphs
from nanoserve.runner.decoder import Decoder
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.weights import Weights


class ModelRunner:
    def __init__(self, config: EngineConfig, model: ModelConfig, rank: int) -> None:
        self.config, self.device = config, torch.device(config.device)
        self.dtype = getattr(torch, config.dtype)
        self.kernels = load_backend(config.backend, self.device)
        self.weights = Weights(
            model, self.dtype, self.device, self.kernels, rank, config.tensor_parallel_size
        )
        self.decoder = Decoder(model, self.weights, self.kernels)
        self.cache: list[tuple[Any, Any]] = []  # each layer's keys and values
        self.graphs: DecodeGraphs | None = None
        kv_heads = self.weights.shard(model.num_kv_heads, 1)
        self.block_shape = config.block_size, kv_heads.stop - kv_heads.start, model.head_dim
        per_layer = 2 * torch.Size(self.block_shape).numel() * self.dtype.itemsize  # K and V
        self.block_bytes = model.num_layers * per_layer

    def load_weights(self, tensors: dict[str, Tensor] | None = None) -> None:
        """Load tensors that `Weights.check` has passed, or else the checkpoint."""
        weights = self.weights
        if tensors:
            weights.load(tensors.items())
        elif tensors is None and self.config.load_format == "dummy":
            weights.load((n, dummy_tensor(n, weights.shape(n))) for n in weights.by_name)
        elif tensors is None:
            weights.load(read_checkpoint(self.config.model, weights).items())

    def allocate_cache(self, num_blocks: int) -> None:
        shape = len(self.decoder.layers), num_blocks, *self.block_shape
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        self.cache = list(zip(*self.kernels.new_cache(shape, like)))

    def run(self, batch: ForwardBatch) -> sampler.Sampled:
        graphs = self.graphs
        forward = graphs.replay if graphs is not None and graphs.fits(batch) else self.forward
        return self.sample(forward(batch)[batch.logits_indices], batch)

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self.decoder.forward(batch, self.cache)

    def sample(self, hidden: Tensor, batch: ForwardBatch) -> sampler.Sampled:
        """`hidden` is [logits rows, hidden_size]."""
        if not len(hidden):  # the step held only early chunks of prompts
            return sampler.Sampled([], {})
        return sampler.sample(self.decoder.compute_logits(hidden), batch, self.kernels)
