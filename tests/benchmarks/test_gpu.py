"""End to end on a GPU, with made-up weights in the shapes of Qwen3-0.6B, and last of Llama-3-8B.

With --toy, the model is tiny and interpreted.
"""

import time
from functools import partial
from itertools import cycle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanoserve import LLM
from nanoserve.scheduler.ngram import NgramProposer
from tests import tiny
from tests.benchmarks import harness, peers

pytestmark = [pytest.mark.gpu, tiny.needs_triton]
ON_GPU = tiny.DEVICE == "cuda"
TOY = {"vocab_size": 10_000, "max_position_embeddings": 4096}


@pytest.fixture
def shapes(tmp_path, toy):
    if not (ON_GPU or toy):
        pytest.skip("needs a GPU, or --toy")
    return tiny.save_config(tmp_path, **TOY if toy else tiny.QWEN3_06B)


@pytest.fixture
def work(toy):
    """A small GPU gets an eighth of the requests, or transformers would take an hour."""
    small = ON_GPU and torch.cuda.mem_get_info()[1] < 60e9
    return harness.workload("gpu", toy, seed=0)[: 32 if small else None]


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


def copy_bandwidth():
    source, target = torch.zeros(
        2, 2**30 if ON_GPU else 2**20, dtype=torch.uint8, device=tiny.DEVICE
    )
    wait()
    start = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    wait()
    return 20 * 2 * source.nbytes / (time.perf_counter() - start)


def engine(shapes, **options):
    options = {"freeze_gc": True} | options  # a full collection outlasts many of a GPU's steps
    return LLM(shapes, backend="triton", load_format="dummy", max_model_len=4096, **options)


def report(benchmark, arm, work, figures):
    benchmark.group = f"gpu: {len(work)} requests of `gpu`"
    peak = torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else None
    benchmark.extra_info |= {"arm": arm, "peak MiB": peak} | figures


def least_bytes(llm, work):
    """What must move: the weights for each step, and each decode's whole context."""
    runner = llm.engine.worker.runner
    weight_bytes = runner.weights.nbytes
    if runner.decoder.lm_head is not runner.decoder.embedding:  # then a step reads only a few rows
        weight_bytes -= runner.decoder.embedding.nbytes
    num_steps = max(length for _, length in work)
    contexts = sum(len(prompt) + made for prompt, length in work for made in range(1, length))
    return num_steps * weight_bytes + contexts * runner.block_bytes / llm.engine.config.block_size


def against_the_ceiling(benchmark, llm, work, bandwidth):
    figures = benchmark.pedantic(harness.generate, (llm, work))
    moved = least_bytes(llm, work)
    share = moved / bandwidth / benchmark.stats.stats.min
    return figures | {"TB moved": moved / 1e12, "% of ceiling": 100 * share}


@pytest.mark.parametrize("arm", ["nanoserve", "nanoserve, eager"])
def test_nanoserve(benchmark, shapes, work, arm):
    """The goals on an H100: 65% of the bandwidth ceiling, and 5 times transformers."""
    bandwidth = copy_bandwidth()
    with engine(shapes, enforce_eager="eager" in arm) as llm:
        figures = against_the_ceiling(benchmark, llm, work, bandwidth)
    report(benchmark, arm, work, figures)


@pytest.mark.parametrize("arm", ["speculative", "plain"])
def test_speculation_at_batch_1(measure, shapes, toy, monkeypatch, arm):
    """The goal on an H100: speculation wins.

    Made-up weights cannot edit a program. So this model always says 7, and its drafts are right as
    often as the real model's are on the editing workload, which gives 3.5 tokens a step.
    """
    drafts = cycle([[7, 7, 9, 9], [7, 7, 7, 9]])
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: next(drafts))
    work = [(tiny.prompt(8), 8)] if toy else [(tiny.prompt(150), 128)]
    with engine(shapes, speculative_config={} if arm == "speculative" else None) as llm:
        run = partial(harness.generate, llm, work, logit_bias={7: 100})
        measure("gpu: one request that edits its prompt", arm, run)
        assert bool(llm.stats().accepted_draft_tokens) == (arm == "speculative")


@pytest.fixture
def without_cudnn():
    """On sm_90 SDPA prefers cuDNN, which makes a new plan for every length of the keys."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def test_transformers(benchmark, shapes, work, without_cudnn):
    transformers = pytest.importorskip("transformers")
    modern = ON_GPU and torch.cuda.get_device_capability() >= (8, 0)
    with torch.device(tiny.DEVICE):
        config = transformers.AutoConfig.from_pretrained(shapes)
        dtype = torch.bfloat16 if modern else torch.float16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    batch_size = max(1, len(work) // 2)  # the whole workload's padded cache would not fit
    generate = partial(peers.padded_generate, model, batch_size=batch_size)
    peers.timed(generate, [([11, 12], 4)])
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    figures, _ = benchmark.pedantic(peers.timed, (generate, work))
    del figures["peak MiB"]  # the host's
    report(benchmark, "transformers", work, figures)


@pytest.mark.parametrize("arm", ["level 1", "a new LLM"])
def test_sleep(measure, shapes, arm):
    engines = [engine(shapes)]

    def once():
        if arm == "level 1":
            engines[0].sleep(), engines[0].wake_up()
        else:
            engines.pop().close()
            engines.append(engine(shapes))

    measure("gpu: until ready to generate again", arm, once, rounds=1)
    engines[0].close()


@pytest.fixture(scope="class")
def an_8b_model(tmp_path_factory, toy):
    if not toy and not (ON_GPU and torch.cuda.mem_get_info()[1] > 22e9):
        pytest.skip("needs a GPU of 24 GB, or --toy")
    shapes = tiny.save_config(tmp_path_factory.mktemp("8b"), **TOY if toy else tiny.LLAMA3_8B)
    bandwidth = copy_bandwidth()  # before the cache takes the memory
    with engine(shapes) as llm:
        yield llm, bandwidth


class TestAn8BModel:
    """Both arms share one engine, since it takes a while to make up 16 GB of weights."""

    @pytest.mark.parametrize("name", ["single", "gpu"])
    def test_workload(self, benchmark, an_8b_model, work, toy, name):
        llm, bandwidth = an_8b_model
        if name == "single":
            work = harness.workload("single", toy, seed=1)
        figures = against_the_ceiling(benchmark, llm, work, bandwidth)
        benchmark.group = "gpu: Llama-3-8B's shapes"
        benchmark.extra_info |= {"arm": f"{len(work)} of `{name}`"} | figures
