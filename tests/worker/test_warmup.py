"""Warm-up covers the worst step, sizes the cache from it, and leaves no trace."""

import logging
import random
import re
import sys

import pytest
import torch

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.options.outputs import Stats
from nanoserve.scheduler.ngram import NgramProposer
from nanoserve.worker import dummy_batches, memory, warmup
from tests import tiny

CPU = torch.device("cpu")


def profiled_peak(work):
    """From the allocator's own events: a second opinion, which sees inside operators too."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as p:
        work()
    events = [e for e in p.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *sizes]).cumsum(0).max())


@tiny.needs_triton
@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="tests/gpu checks the GPU's own allocator")
@pytest.mark.parametrize("with_sampler", [True, False])
@pytest.mark.slow
def test_no_step_peaks_above_warm_up(tmp_path, adapters, monkeypatch, with_sampler):
    peaks = []
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    monkeypatch.setattr(memory, "peak_of", lambda w, _: peaks.append(profiled_peak(w)) or peaks[-1])
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: ids[-1:] * 2)
    if not with_sampler:
        monkeypatch.setattr(warmup, "run_sampler", lambda worker: None)
    folder = tiny.save_tokenizer(tiny.save_config(tmp_path, vocab_size=8000))
    llm = tiny.engine(
        folder,
        backend="triton",
        load_format="dummy",
        enable_lora=True,
        max_model_len=12,
        max_num_seqs=3,
        max_num_batched_tokens=12,
        speculative_config={"num_speculative_tokens": 2},
    )
    worst = SamplingParams(
        top_k=50,
        top_p=0.5,
        logprobs=20,
        frequency_penalty=1,
        max_tokens=4,
        logit_bias=dict.fromkeys(range(2, 1026), 1),
        structured_outputs=StructuredOutputsParams(regex="[a-z]{99}"),
    )
    for i in range(3):
        llm.engine.add_request(str(i), tiny.prompt(4, i), worst, lora_request=adapters[i])
    steps = [profiled_peak(llm.engine.step) for _ in range(3)]
    assert llm.stats().draft_tokens >= 6
    if with_sampler:
        assert 0.8 * max(peaks) < max(steps) <= max(peaks)
    else:
        assert max(steps) > 5 * sum(peaks)


def test_scoring_a_long_prompt_peaks_no_higher_than_warm_up(tmp_path, monkeypatch):
    peaks = []
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    monkeypatch.setattr(memory, "peak_of", lambda w, _: peaks.append(profiled_peak(w)) or peaks[-1])
    folder = tiny.save_config(tmp_path, vocab_size=50_000)
    llm = tiny.engine(folder, load_format="dummy", max_num_seqs=1)
    llm.engine.add_request("0", tiny.prompt(500), tiny.greedy(1, prompt_logprobs=20))
    step = profiled_peak(llm.engine.step)
    assert 0.8 * sum(peaks) < step <= sum(peaks) < 0.5 * 500 * 50_000 * 4


@tiny.needs_triton
@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="tests/gpu checks the GPU's own allocator")
def test_decodes_beside_a_prompt_peak_no_higher_than_warm_up(tmp_path, monkeypatch):
    """Attention's partial results grow with the decodes, of which a step of prompts has none."""
    from tests.kernels.triton_internals import intercept_launches

    folder = tiny.save_config(tmp_path, num_hidden_layers=1)
    options = {"backend": "triton", "load_format": "dummy", "max_num_batched_tokens": 320}
    llm = tiny.engine(folder, **options)
    worker = llm.engine.worker
    intercept_launches(monkeypatch, lambda *launch: None)  # a kernel allocates nothing
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    monkeypatch.setattr("nanoserve.kernels.attention_plan.describe_chip", lambda _: tiny.H100)
    batch = dummy_batches.prompts(worker, [1] * 15 + [305])
    with worker.on_device():
        step = memory.peak_of(lambda: worker.runner.forward(batch), CPU)
        assert step <= memory.peak_of(lambda: warmup.run_model(worker), CPU)


def test_the_heaviest_biases_are_made_without_a_python_loop(tmp_path):
    folder = tiny.save_config(tmp_path, vocab_size=3000)
    llm = tiny.engine(folder, load_format="dummy")
    events, tracer = [], sys.gettrace()

    def note(frame, event, argument):
        events.append(event)
        return note

    sys.settrace(note)
    try:
        biases = dummy_batches.heaviest_sampling(llm.engine.worker, [5] * 16).logit_bias
    finally:
        sys.settrace(tracer)
    assert biases.indices.unique().numel() == len(biases.values) == 80 * 2049
    assert (biases.indices // 3000).bincount().tolist() == [2049] * 80
    assert len(events) < len(biases.values) / 10


def test_the_cpus_tracker_counts_live_tensors_and_not_views():
    kept = torch.zeros(10_000)

    def work():
        (torch.ones(1000) + kept[:1000].add_(1)).view(10, 100)
        torch.ones(1500)

    assert memory.peak_of(work, CPU) == 8000


def test_the_stages_run_in_order_and_nothing_is_emptied_after_the_last(folder, monkeypatch):
    order = []

    def note(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (order.append(name), function(*args))[1])

    stages = ["run_model", "run_sampler", "size_cache", "compile_kernels", "capture_graphs"]
    for name in stages:
        note(warmup, name)
    note(memory, "empty_cache")
    llm = tiny.engine(folder)
    assert order == [*stages[:2], "empty_cache", *stages[2:], "run_sampler"]
    order.clear()
    llm.sleep(), llm.wake_up()
    assert order == ["empty_cache", "capture_graphs", "run_sampler"]


def test_the_cache_gets_what_is_left(folder, monkeypatch, caplog):
    monkeypatch.setattr(memory, "peak_of", lambda work, device: 2**20)
    with caplog.at_level(logging.INFO, "nanoserve"):
        llm = tiny.engine(folder, gpu_memory_utilization=2**-10)  # 4 MiB, and blocks are 8 KiB
    assert llm.stats().total_blocks == 256
    for row in "weights", "activations +1.0", "logits and sampler +1.0", "2.0 MiB = 4,096 tokens":
        assert re.search(row, caplog.text)
    with pytest.raises(ValueError, match="(?s)sampler +1.0.*gpu_memory_utilization.*max_num_seqs"):
        tiny.engine(folder, gpu_memory_utilization=2**-11)
    with pytest.raises(ValueError, match="(?s)100 tokens.*64 tokens.*num_kv_blocks.*max_model_len"):
        tiny.engine(folder, num_kv_blocks=4, max_model_len=100)


def test_a_gpus_share_is_cut_to_what_is_free(monkeypatch):
    for free, expected in (90, 70), (25, 25):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, 100))
        assert memory.available(torch.device("cuda"), 0.8, used=10) == expected


@pytest.mark.parametrize("budget, length", [(512, 512), (3, 2), (20, 4)])
def test_full_warm_up_leaves_no_trace(folder, monkeypatch, budget, length):
    options = {"max_num_batched_tokens": budget, "max_model_len": length, "enable_lora": True}
    expected = tiny.tokens(tiny.engine(folder, **options), [[0]] * 3, None)
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    states = torch.get_rng_state(), random.getstate()
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS, num_kv_blocks=40, **options)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    assert llm.stats() == Stats(free_blocks=40, total_blocks=40)
    assert (
        not llm.engine.scheduler.pool.block_of and not llm.engine.worker.input_batch.req_id_to_index
    )
    assert tiny.tokens(llm, [[0]] * 3, None) == expected
