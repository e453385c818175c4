"""Gate 3: a recorded decode step equals the eager one, and nothing is made on the wrong device."""

from dataclasses import replace

import pytest
import torch

from nanoserve.loading.model_config import read_model_config
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner import cuda_graphs
from nanoserve.runner.decoder import Decoder
from nanoserve.worker import dummy_batches
from nanoserve.worker.tp_worker import TpModelWorker
from tests import tiny

pytestmark = [
    tiny.needs_triton,
    pytest.mark.skipif(tiny.DEVICE == "cuda", reason="tests/gpu captures real graphs"),
]
PROMPTS = [tiny.prompt(length, length) for length in (15, 3, 30)]
PARAMS = [tiny.greedy(count) for count in (5, 2, 3)]  # the batch shrinks from three to one


@pytest.fixture
def tapes(monkeypatch):
    from tests.kernels.tape import use_tapes

    use_tapes(monkeypatch)


def run(folder, lora=None, **options):
    llm = tiny.engine(folder, max_num_seqs=4, enable_lora=lora is not None, **options)
    seen = tiny.record_logits(llm)
    tiny.tokens(llm, PROMPTS, PARAMS, lora)
    return torch.cat(seen), llm.engine.worker.runner.graphs


def assert_replay_equals_eager(folder, lora=None):
    logits, graphs = run(folder, lora, backend="triton")
    torch.testing.assert_close(logits, run(folder, lora)[0], atol=1e-4, rtol=0)
    return {key: tape.replays for key, tape in graphs.graphs.items() if tape.replays}


def test_replays_equal_eager_steps(folder, tapes):
    assert assert_replay_equals_eager(folder) == {(4, False): 1, (2, False): 1, (1, False): 2}


def test_replays_with_adapters_and_split_kv(folder, adapters, tapes, monkeypatch):
    monkeypatch.setattr("nanoserve.kernels.attention.describe_chip", lambda device: (9, 4))
    replays = assert_replay_equals_eager(folder, [None, *adapters[:2]])
    assert replays == {(4, True): 1, (2, True): 1, (1, False): 2}


def test_padding_rows_write_nothing(folder, tapes):
    llm = tiny.engine(folder, backend="triton", max_num_seqs=4, num_kv_blocks=8)
    cache = [tensor for layer in llm.engine.worker.runner.cache for tensor in layer]
    with torch.inference_mode():
        for tensor in cache:
            tensor.zero_()
    for i, prompt in enumerate([*PROMPTS, [7]]):  # the fourth leaves a stale row behind
        llm.engine.add_request(str(i), prompt, tiny.greedy(2 if i == 3 else 3))
    llm.engine.step(), llm.engine.step()
    with torch.inference_mode():
        llm.engine.worker.runner.graphs.static.token_ids.fill_(9)
    before = [tensor.clone() for tensor in cache]
    llm.engine.step()
    assert [int((a != b).flatten(2).any(2).sum()) for a, b in zip(before, cache)] == [3] * 4


def test_graphs_are_captured_again_on_waking_and_never_when_eager(folder, tapes, solo):
    llm = tiny.engine(folder, backend="triton", max_num_seqs=1)
    runner = llm.engine.worker.runner
    llm.sleep(level=2)
    assert runner.graphs is None
    llm.wake_up()
    llm.reload_weights()
    assert tiny.tokens(llm, PROMPTS[:1], PARAMS[0]) == [solo(PROMPTS[0], PARAMS[0])]
    assert runner.graphs.graphs[1, False].replays == 4
    assert (
        tiny.engine(folder, backend="triton", enforce_eager=True).engine.worker.runner.graphs
        is None
    )


@pytest.mark.parametrize("most", [1, 3, 12, 17, 256, 500])
def test_a_graph_fits_max_num_seqs(most):
    sizes = cuda_graphs.buckets(most)
    assert (
        sizes[0] == 1
        and sizes[-1] == most
        and all(0 < b - a <= 16 for a, b in zip(sizes, sizes[1:]))
    )


def plant(monkeypatch, fault):
    forward = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda self, b, *rest: forward(self, fault(b), *rest))


@pytest.mark.parametrize(
    "sync",
    [lambda t: int(t.max()), lambda t: t.tolist(), lambda t: t[t > 0], lambda t: torch.tensor([1])],
)
def test_the_gate_catches_a_host_sync(folder, tapes, monkeypatch, sync):
    plant(monkeypatch, lambda batch: (sync(batch.seq_lens), batch)[1])
    with pytest.raises(AssertionError, match="host sync"):
        assert_replay_equals_eager(folder)


def test_the_gate_catches_a_reallocated_buffer(folder, tapes, monkeypatch):
    replay = cuda_graphs.DecodeGraphs.replay

    def faulty(self, batch):
        self.static = replace(self.static, positions=self.static.positions.clone())
        return replay(self, batch)

    monkeypatch.setattr(cuda_graphs.DecodeGraphs, "replay", faulty)
    with pytest.raises(AssertionError, match="not close"):
        assert_replay_equals_eager(folder)


def forward_on_meta(folder, monkeypatch):
    """A meta tensor has no values to read on the host, and does not mix with a CPU tensor."""
    from tests.kernels.triton_internals import intercept_launches

    def check_devices(launch, kernel, args, kwargs):
        assert all(arg.is_meta for arg in args if torch.is_tensor(arg)), "wrong device"
        launches.append(kernel)

    tiny.engine(folder, backend="triton")  # has Triton's interpreter started
    intercept_launches(monkeypatch, check_devices)
    options = {"backend": "triton", "dtype": "bfloat16", "enable_lora": True}
    worker = TpModelWorker(
        EngineConfig(folder, device="meta", **options), read_model_config(folder)
    )
    worker.runner.allocate_cache(4)
    worker.runner.place_weights()
    for lengths in [40, 1], [1, 1]:
        launches = []
        hidden = worker.runner.forward(dummy_batches.prompts(worker, lengths))
        assert hidden.is_meta and hidden.shape == (sum(lengths), 64)
    return launches


def test_prefill_and_decode_run_on_the_meta_device(folder, monkeypatch):
    # Five kernels a layer, beside its four matrix products, and the final norm.
    assert len(forward_on_meta(folder, monkeypatch)) == 5 * 2 + 1


def test_the_gate_catches_a_tensor_on_the_wrong_device(folder, monkeypatch):
    plant(
        monkeypatch,
        lambda batch: replace(batch, slot_mapping=torch.zeros(len(batch.token_ids)).long()),
    )
    with pytest.raises(AssertionError, match="wrong device"):
        forward_on_meta(folder, monkeypatch)
