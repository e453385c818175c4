"""What the GPU's tests run on. With --toy a CPU stands in: the interpreter, tapes and gloo."""

import gc

import pytest
import torch

from nanoserve.runner.cuda_graphs import DecodeGraphs
from nanoserve.worker import memory
from tests import tiny


class Gpu:
    device, second_device = "cuda", "cuda:1"
    shape = tiny.QWEN3_06B | {"num_hidden_layers": 4}

    def size(self, real, toy):
        return real

    def held(self):
        return torch.cuda.memory_reserved()

    def peak_during(self, work):
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_reserved()

    def allowance(self, llm):
        return llm.engine.config.gpu_memory_utilization * torch.cuda.mem_get_info()[1]


class StandIn:
    device = second_device = "cpu"
    shape = {"vocab_size": 8000, "num_hidden_layers": 1}

    def size(self, real, toy):
        return toy

    def held(self):
        tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]
        storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def peak_during(self, work):
        return self.held() + memory.peak_of(work, torch.device("cpu"))

    def allowance(self, llm):
        share = llm.engine.config.gpu_memory_utilization
        return share * memory.CPU_MEMORY + llm.engine.worker.runner.weights.nbytes


@pytest.fixture
def machine(request, monkeypatch):
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
        return Gpu()
    if not request.config.getoption("--toy"):
        pytest.skip("needs a GPU, or --toy")
    from tests.kernels.tape import use_tapes

    use_tapes(monkeypatch)
    gc.collect()
    return StandIn()


@pytest.fixture
def replays(monkeypatch):
    """The longest query of each step that is replayed."""
    replays, replay = [], DecodeGraphs.replay

    def note(graphs, batch):
        replays.append(batch.max_query_len)
        return replay(graphs, batch)

    monkeypatch.setattr(DecodeGraphs, "replay", note)
    return replays
