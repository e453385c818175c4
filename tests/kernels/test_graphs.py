"""Gate 3: a recorded decode step equals the eager one, and nothing is made on the wrong device."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanoserve.loading.model_config import read_model_config
from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner import cuda_graphs
from nanoserve.runner.decoder import Decoder
from nanoserve.runner.static_inputs import StaticInputs
from nanoserve.scheduler.ngram import NgramProposer
from nanoserve.worker import dummy_batches, memory, warmup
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
    monkeypatch.setattr("nanoserve.kernels.attention_plan.describe_chip", lambda device: (9, 4))
    replays = assert_replay_equals_eager(folder, [None, *adapters[:2]])
    assert replays == {(4, True): 1, (2, True): 1, (1, False): 2}


@pytest.mark.parametrize("heads, processors", [(4, 1), (4, 8), (8, 8)])
def test_steps_with_drafts_are_replays_and_equal_eager_ones(
    tmp_path, tapes, monkeypatch, heads, processors
):
    """With 8 heads, four drafts overflow the decode tile, and a graph holds both launches."""
    monkeypatch.setattr("nanoserve.kernels.attention_plan.describe_chip", lambda _: (9, processors))
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: [7, 7, 9, 7][: len(ids) % 5])
    folder = tiny.save_config(tmp_path, num_attention_heads=heads, num_hidden_layers=1)
    options = {"load_format": "dummy", "max_num_seqs": 3, "speculative_config": tiny.DRAFTS}
    params = [tiny.greedy(count, logit_bias={7: 50}) for count in (14, 5, 9)]
    logits = []
    for backend in "torch", "triton":
        llm = tiny.engine(folder, backend=backend, **options)
        logits.append(tiny.record_logits(llm))
        tiny.tokens(llm, PROMPTS, params)
    torch.testing.assert_close(torch.cat(logits[1]), torch.cat(logits[0]), atol=1e-4, rtol=0)
    stats, graphs = llm.stats(), llm.engine.worker.runner.graphs.graphs
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert sum(tape.replays for tape in graphs.values()) == stats.steps - 1  # all but the prefill


def test_the_budget_covers_the_graphs_for_drafts(folder, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    margins = []
    for drafts in None, tiny.DRAFTS:
        options = {"max_num_seqs": 32, "speculative_config": drafts, "backend": "torch"}
        llm = tiny.engine(folder, **options)  # the reference, for its speed
        worker = llm.engine.worker
        monkeypatch.setattr(worker.runner, "can_use_graphs", lambda: True)
        sizes = warmup.graph_sizes(worker)
        largest = dummy_batches.decodes(worker, [sizes[-1] // 32] * 32)
        with worker.on_device():
            model_peak = memory.peak_of(partial(warmup.run_model, worker), worker.device)
            graph_peak = memory.peak_of(partial(worker.runner.forward, largest), worker.device)
        margins.append(warmup.graph_margin(worker, model_peak))
        assert margins[-1] >= len(sizes) * warmup.BYTES_PER_GRAPH + graph_peak
    assert sizes[-1] == 32 * 5 and margins[1] > margins[0]


def test_a_replay_is_preceded_by_one_copy(folder, tapes, monkeypatch):
    llm = tiny.engine(folder, backend="triton", max_num_seqs=4)
    graphs = llm.engine.worker.runner.graphs
    device_memory, writes = graphs.inputs.device_bytes.untyped_storage().data_ptr(), []

    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            targets = [
                t.untyped_storage().data_ptr() for t in tree_leaves(args[:1]) if torch.is_tensor(t)
            ]
            if func._schema.is_mutable and device_memory in targets:
                writes.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def stop(batch):
        tensors = [batch.token_ids, batch.block_table, batch.logits_indices, batch.sampling.top_p]
        assert {t.untyped_storage().data_ptr() for t in tensors} == {device_memory}
        raise InterruptedError

    for i, prompt in enumerate(PROMPTS):
        llm.engine.add_request(str(i), prompt, tiny.greedy())
    llm.engine.step()
    monkeypatch.setattr(graphs.graphs[4, False], "replay", lambda: stop(batches[-1]))
    batches, load = [], graphs.inputs.load
    monkeypatch.setattr(graphs.inputs, "load", lambda b: batches.append(load(b)) or batches[-1])
    with Writes(), pytest.raises(InterruptedError):
        llm.engine.step()
    assert writes == ["copy_"]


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
        llm.engine.worker.runner.graphs.inputs.on_host.token_ids.fill_(9)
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
    load = StaticInputs.load

    def faulty(self, batch):
        self.device_bytes = self.device_bytes.clone()
        return load(self, batch)

    monkeypatch.setattr(StaticInputs, "load", faulty)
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
    # In a decode, five kernels a layer, beside its four matrix products, and the final norm.
    assert len(forward_on_meta(folder, monkeypatch)) == 5 * 2 + 1


def test_the_gate_catches_a_tensor_on_the_wrong_device(folder, monkeypatch):
    plant(
        monkeypatch,
        lambda batch: replace(batch, slot_mapping=torch.zeros(len(batch.token_ids)).long()),
    )
    with pytest.raises(AssertionError, match="wrong device"):
        forward_on_meta(folder, monkeypatch)
