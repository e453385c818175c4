"""One rank's worker: turns each ModelWorkerBatch into a ForwardBatch, and runs it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from nanoserve.kernels.backend_threads import load_threads
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner import lora
from nanoserve.runner.forward_batch import ForwardBatch, to_device
from nanoserve.runner.model_runner import ModelRunner
from nanoserve.runner.sampler import Sampled
from nanoserve.worker.gather import gather
from nanoserve.worker.input_batch import InputBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch


class TpModelWorker:
    """It starts asleep, with nothing on the device: see `warmup.start`. Tp is tensor-parallel."""

    def __init__(self, config: EngineConfig, model_config: ModelConfig, tp_rank: int = 0) -> None:
        self.config = config
        self.model_config = model_config
        self.device = torch.device(config.device)
        self.runner = ModelRunner(config, model_config, tp_rank)
        self.threads = load_threads(config.backend, num_ranks=config.tensor_parallel_size)
        self.max_model_len = config.chosen_length or model_config.max_length
        assert config.max_num_seqs is not None  # `open_model` has settled it
        self.max_num_seqs = min(config.max_num_seqs, config.token_budget)  # each takes a token
        self.input_batch = InputBatch(
            max_num_seqs=self.max_num_seqs,
            max_model_len=self.max_model_len,
            block_size=config.block_size,
            vocab_size=model_config.vocab_size,
        )
        self.num_blocks = 0  # warm-up decides
        self.asleep = {"weights", "kv_cache"}

    def prepare(self, batch: ModelWorkerBatch) -> ForwardBatch:
        for lora_slot, adapter in batch.new_adapters.items():
            lora.fill_slot(self.runner.weights.projections, lora_slot, adapter)
        req_indices = self.input_batch.apply(batch)
        on_host = gather(self.input_batch, req_indices, batch, self.model_config.eos_token_ids)
        return on_host if self.device.type == "cpu" else to_device(on_host, self.device)

    def run(self, batch: ForwardBatch) -> Sampled:
        with self.on_device():
            return self.threads.call(self.runner.run, batch)

    def execute(self, batch: ModelWorkerBatch) -> None:
        """What `Engine._run_batch` does with its worker, for the other ranks."""
        self.check_ready()
        self.run(self.prepare(batch))

    def clear(self) -> None:
        self.input_batch.clear()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Set aside the caller's own settings: its current GPU, its autocast and its autograd."""
        # Triton launches on the thread's current GPU, wherever the tensors are.
        our_gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with our_gpu, torch.autocast(self.device.type, enabled=False), torch.inference_mode():
            yield

    def check_ready(self) -> None:
        if self.asleep:
            raise RuntimeError(f"The engine is asleep ({sorted(self.asleep)}). Call wake_up().")
        if self.runner.weights.is_updating:
            self.runner.weights.finish_update()
        if not self.runner.cache:  # see `sleep.release_cache`
            self.runner.allocate_cache(self.num_blocks)
