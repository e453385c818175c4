"""Runs a ForwardBatch. Holds all that lives on the device: weights, KV cache and graphs."""

import math

import torch
from torch import Tensor

from nanoserve.kernels.backend import load_backend
from nanoserve.loading.checkpoint import dummy_tensor, read_checkpoint
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.lora_request import Adapter
from nanoserve.runner import cuda_graphs, sampler
from nanoserve.runner.decoder import Decoder, KVCache
from nanoserve.runner.forward_batch import ForwardBatch, PromptScoring
from nanoserve.runner.lora import allocate_lora_slots, fill_lora_slot
from nanoserve.runner.sampler import TokenLogprobs
from nanoserve.runner.upload import upload
from nanoserve.runner.weights import Weights

SCORED_AT_ONCE = 48  # prompt tokens


class ModelRunner:
    def __init__(self, config: EngineConfig, model_config: ModelConfig, tp_rank: int) -> None:
        tp_size = config.tensor_parallel_size
        self.config = config
        self.device = torch.device(config.device)
        self.dtype = getattr(torch, config.dtype)
        self.kernels = load_backend(config.backend, self.device)
        self.weights = Weights(model_config, self.dtype, self.kernels, tp_rank, tp_size)
        self.decoder = Decoder(model_config, self.weights, self.kernels, self.device)
        self.cache: KVCache = []
        self.graphs: cuda_graphs.DecodeGraphs | None = None
        self.capture_stream = cuda_graphs.new_stream(self.device)

        num_kv_heads = max(1, model_config.num_kv_heads // tp_size)  # on this rank
        self.block_shape = config.block_size, num_kv_heads, model_config.head_dim
        bytes_of_keys = math.prod(self.block_shape) * self.dtype.itemsize  # in one layer
        self.block_bytes = model_config.num_layers * 2 * bytes_of_keys

    # A step.

    def to_device(self, batch: ForwardBatch) -> ForwardBatch:
        if self.graphs is not None and self.graphs.fits(batch):
            return self.graphs.inputs.load(batch)
        if self.device.type == "cpu":
            return batch
        return upload(batch, self.device)

    def run(self, batch: ForwardBatch) -> sampler.Sampled:
        hidden = self.forward_or_replay(batch)
        prompt_logprobs = None
        if batch.prompt_scoring is not None:
            prompt_logprobs = self.score(hidden, batch.prompt_scoring)
        hidden = hidden[batch.logits_indices]
        return self.sample(hidden, batch)._replace(prompt_logprobs=prompt_logprobs)

    def forward_or_replay(self, batch: ForwardBatch) -> Tensor:
        if self.graphs is not None and self.graphs.fits(batch):
            return self.graphs.replay(batch)
        return self.forward(batch)

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self.decoder.forward(batch, self.cache)

    def sample(self, hidden: Tensor, batch: ForwardBatch) -> sampler.Sampled:
        """`hidden` is [num_logits_rows, hidden_size]."""
        if len(hidden) == 0:  # the step held only early chunks of prompts
            return sampler.Sampled(token_ids=[], logprobs={})
        return sampler.sample(self.decoder.compute_logits(hidden), batch, self.kernels)

    def score(self, hidden: Tensor, scoring: PromptScoring) -> dict[int, list[TokenLogprobs]]:
        """Prompt logprobs, by sequence. Their logits are made in slices, to bound the memory."""
        described = []
        for start in range(0, len(scoring.indices), SCORED_AT_ONCE):
            part = slice(start, start + SCORED_AT_ONCE)
            logprobs = self.decoder.compute_logits(hidden[scoring.indices[part]]).log_softmax(dim=1)
            described += sampler.top_logprobs(logprobs, scoring.successors[part], scoring.num_top)
            del logprobs  # before the next slice's are made
        by_seq: dict[int, list[TokenLogprobs]] = {}
        for seq, entry in zip(scoring.seqs.tolist(), described):
            by_seq.setdefault(seq, []).append(entry)
        return by_seq

    # The weights.

    def place_weights(self) -> None:
        """Give the weights and the LoRA slots their memory on the device."""
        for weight in self.weights.all:
            weight.move(self.device)
        if self.config.enable_lora:
            for linear in self.weights.projections:
                allocate_lora_slots(linear, self.config)

    def offload_weights(self) -> None:
        """Move the weights to host memory."""
        for weight in self.weights.all:
            if not weight.data.is_meta:
                weight.move(torch.device("cpu"))

    def drop_weights(self) -> None:
        for weight in self.weights.all:
            weight.release()

    def load_checkpoint(self) -> None:
        weights = self.weights
        if self.config.load_format == "dummy":
            weights.load(
                (name, dummy_tensor(name, weights.shape(name))) for name in weights.by_name
            )
            return
        tensors = weights.check(read_checkpoint(self.config))
        missing = sorted(weights.by_name.keys() - tensors.keys())
        if missing:
            raise ValueError(
                f"{self.config.model} lacks {len(missing)} tensor(s), {missing[0]!r} for one. "
                "Download it again."
            )
        weights.load(tensors.items())

    def check_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.weights.check(tensors)

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Load what `check_weights` has returned."""
        if tensors:
            self.weights.load(tensors.items())

    def missing_weights(self) -> list[str]:
        return self.weights.missing()

    def weight_bytes(self) -> int:
        total = sum(weight.nbytes for weight in self.weights.all)
        for linear in self.weights.projections:
            total += sum(stack.nbytes for stack in linear.lora or ())
        return total

    # LoRA adapters.

    def projection_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights that an adapter may change, by name, with their shapes before sharding."""
        projections = self.weights.projections
        return {name: piece.shape for p in projections for name, piece in p.pieces.items()}

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        for linear in self.weights.projections:
            fill_lora_slot(linear, lora_slot, adapter)

    def drop_adapters(self) -> None:
        for linear in self.weights.projections:
            linear.lora = None

    # The KV cache, and the graphs, which hold its addresses.

    def allocate_cache(self, num_blocks: int) -> None:
        self.drop_cache()
        shape = len(self.decoder.layers), num_blocks, *self.block_shape
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        keys, values = self.kernels.new_cache(shape, like)
        self.cache = list(zip(keys, values))

    def drop_cache(self) -> None:
        self.drop_graphs()
        self.cache = []

    def can_use_graphs(self) -> bool:
        if self.config.enforce_eager or not cuda_graphs.can_capture(self.device):
            return False
        # The reference reads lengths on the host, which a graph cannot do. And NCCL cannot shut
        # down while a graph holds its all-reduces, so a dead rank would leave the others hanging.
        return self.config.backend == "triton" and self.config.tensor_parallel_size == 1

    def drop_graphs(self) -> None:
        self.graphs = None

    def capture_graphs(self, largest: ForwardBatch) -> None:
        self.graphs = cuda_graphs.DecodeGraphs(self.forward, largest, self.capture_stream)
