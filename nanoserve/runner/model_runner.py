"""Runs a ForwardBatch. Holds all that lives on the device: weights, KV cache and graphs."""

import math

import torch
from torch import Tensor

from nanoserve.kernels.backend import load_backend
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner import cuda_graphs, logprobs, sampler
from nanoserve.runner.decoder import Decoder, KVCache
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.weights import Weights

FRESH_FROM = 2**26  # bytes. A CPU gets this much as fresh pages: zeros, and free until written.


class ModelRunner:
    def __init__(self, config: EngineConfig, model_config: ModelConfig, tp_rank: int) -> None:
        tp_size = config.tensor_parallel_size
        self.device = torch.device(config.device)
        self.dtype = getattr(torch, config.dtype)
        self.logprobs_mode = config.logprobs_mode
        self.kernels = load_backend(config.backend, self.device)
        self.weights = Weights(model_config, self.dtype, self.kernels, tp_rank, tp_size)
        self.decoder = Decoder(model_config, self.weights, self.kernels, self.device)
        self.cache: KVCache = []
        self.graphs: cuda_graphs.DecodeGraphs | None = None

        num_kv_heads = max(1, model_config.num_kv_heads // tp_size)  # on this rank
        self.block_shape = config.block_size, num_kv_heads, model_config.head_dim
        bytes_of_keys = math.prod(self.block_shape) * self.dtype.itemsize  # in one layer
        self.block_bytes = model_config.num_layers * 2 * bytes_of_keys

    def run(self, batch: ForwardBatch) -> sampler.Sampled:
        hidden = self.forward(batch)  # [num_tokens, hidden_size]
        prompt_logprobs = None
        if batch.prompt_scoring is not None:
            prompt_logprobs = logprobs.score_prompts(self.decoder, hidden, batch.prompt_scoring)
        hidden = hidden.index_select(0, batch.logits_indices)
        return self.sample(hidden, batch)._replace(prompt_logprobs=prompt_logprobs)

    def forward(self, batch: ForwardBatch) -> Tensor:
        if self.graphs is not None and self.graphs.fits(batch):
            return self.graphs.replay(batch)
        return self.decoder.forward(batch, self.cache)

    def sample(self, hidden: Tensor, batch: ForwardBatch) -> sampler.Sampled:
        """`hidden` is [num_logits_rows, hidden_size]."""
        if len(hidden) == 0:  # the step held only early chunks of prompts
            return sampler.Sampled(token_ids=[], logprobs={})
        logits = self.decoder.compute_logits(hidden).contiguous()  # the sampler writes to it
        return sampler.sample(logits, batch, self.kernels, self.logprobs_mode)

    def allocate_cache(self, num_blocks: int) -> None:
        self.drop_cache()
        shape = len(self.decoder.layers), num_blocks, *self.block_shape
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        keys, values = self.kernels.new_cache(shape, like)
        if self.device.type != "cpu" or keys.nbytes < FRESH_FROM:
            keys.zero_()  # no kernel needs this, but a line that you add may read a whole layer
            values.zero_()
        self.cache = list(zip(keys, values))

    def drop_cache(self) -> None:
        self.graphs = None  # they hold its addresses
        self.cache = []
