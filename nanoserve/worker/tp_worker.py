"""One rank's worker: turns each ModelWorkerBatch into a ForwardBatch, and runs it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanoserve.loading.adapters import fill_slot
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.model_runner import ModelRunner
from nanoserve.runner.sampler import Sampled
from nanoserve.worker.gather import gather
from nanoserve.worker.input_batch import InputBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch


class TpModelWorker:
    """It starts asleep, with nothing on the device: see `warmup.start`."""

    def __init__(self, config: EngineConfig, model: ModelConfig, rank: int = 0) -> None:
        self.config, self.model = config, model
        self.runner = ModelRunner(config, model, rank)
        self.max_length = config.max_model_len or model.max_length
        self.max_num_seqs = min(config.max_num_seqs, config.token_budget)  # each takes a token
        self.input_batch = InputBatch(self.max_num_seqs, self.max_length, config.block_size, model)
        self.num_blocks = 0  # warm-up decides
        self.asleep = {"weights", "kv_cache"}

    def prepare(self, batch: ModelWorkerBatch) -> ForwardBatch:
        for slot, adapter in batch.new_adapters.items():
            with self.on_device():
                fill_slot(self.runner.weights, slot, adapter)
        rows = self.input_batch.apply(batch)
        return ForwardBatch.from_arrays(gather(self.input_batch, rows, batch), self.runner.device)

    def run(self, batch: ForwardBatch) -> Sampled:
        with self.on_device():
            return self.runner.run(batch)

    def execute(self, batch: ModelWorkerBatch) -> Sampled:
        return self.run(self.prepare(batch))

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Triton launches on the thread's current GPU, wherever the tensors are. -1 keeps it."""
        device = self.runner.device
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.inference_mode():
            yield

    def clear(self) -> None:
        self.input_batch.clear()

    def load_weights(self, tensors: dict[str, Tensor] | None) -> None:
        with self.on_device():
            self.runner.load_weights(tensors)

    def check_ready(self) -> None:
        if self.asleep:
            raise RuntimeError(f"The engine is asleep ({sorted(self.asleep)}). Call wake_up().")
        if missing := self.runner.weights.missing():
            raise RuntimeError(
                f"{len(missing)} weight(s) are not loaded, {missing[0]!r} for one. Pass them to "
                "reload_weights(), or call it with no argument to read the checkpoint again."
            )
