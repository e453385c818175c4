"""Stage 9: warm-up, sleep and wake. See docs/stages/9-warm-up-and-sleep.md."""

import inspect
import logging
from dataclasses import replace

import pytest
import torch

from nanoserve.refusals import BadValue
from nanoserve.runner import logprobs
from nanoserve.runner.model_runner import ModelRunner
from nanoserve.worker import memory, reload, sleep, warmup
from tests import tiny
from tests.stages.checks import expect, given, require
from tests.stages.workers import dummy_engine, loaded_worker, new_worker

BLOCK = 8192  # the bytes of one block of the tiny model's cache
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 30, "max_model_len": 16}
BOTH = ["kv_cache", "weights"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A tiny model, on a CPU that warms up as a GPU does and has room for 100 blocks."""
    monkeypatch.setattr(warmup, "FULL_SIZE_ON_CPU", True)
    monkeypatch.setattr(memory, "available", lambda device, share, used: 100 * BLOCK)
    return tiny.save_config(tmp_path)


def worker_with(model, make=loaded_worker, **options):
    options = SIZES | options
    given(f"a worker with {', '.join(f'{name}={value}' for name, value in options.items())}")
    return make(model, load_format="dummy", **options)


def run(function, worker, *args):
    given(f"{function.__name__}({', '.join(['worker', *map(repr, args)])})")
    return function(worker, *args)


def spy(monkeypatch, owner, name, note):
    """Have `note` called with the arguments of each call, in order, however they were passed."""
    function = getattr(owner, name)

    def noted(*args, **named):
        note(*inspect.signature(function).bind(*args, **named).args)
        return function(*args, **named)

    monkeypatch.setattr(owner, name, noted)


def only_call(monkeypatch, worker, function, owner, name):
    calls = []
    spy(monkeypatch, owner, name, lambda *args: calls.append(args))
    with worker.on_device():
        run(function, worker)
    expect(f"the number of calls of {name}", 1, len(calls))
    return calls[0]


@pytest.fixture
def events(monkeypatch):
    """A list that gains a word or two for each thing that matters."""
    events = []
    spy(monkeypatch, ModelRunner, "forward", lambda *_: events.append("model"))
    spy(monkeypatch, ModelRunner, "sample", lambda *_: events.append("sampler"))
    spy(monkeypatch, ModelRunner, "allocate_cache", lambda _, n: events.append(f"cache of {n}"))
    spy(monkeypatch, memory, "empty_cache", lambda _: events.append("empty_cache"))
    spy(monkeypatch, warmup, "compile_kernels", lambda _: events.append("compile_kernels"))
    spy(monkeypatch, warmup, "capture_graphs", lambda _: events.append("capture_graphs"))
    return events


# Part 1: the worst step.


def test_run_model(model, monkeypatch):
    """The whole token budget, over as many requests as there can be."""
    worker = worker_with(model)
    (batch,) = only_call(monkeypatch, worker, warmup.run_model, worker.runner, "forward")
    expect("the step's tokens and requests", (30, 4), (len(batch.token_ids), len(batch.seq_lens)))
    expect("num_prompts and max_query_len", (0, 16), (batch.num_prompts, batch.max_query_len))


def test_run_model_with_short_requests(model, monkeypatch):
    """No request is longer than max_model_len, and the prompts are of the heaviest kind."""
    worker = worker_with(model, max_model_len=5, enable_prompt_embeds=True)
    (batch,) = only_call(monkeypatch, worker, warmup.run_model, worker.runner, "forward")
    expect("seq_lens", [5, 5, 5, 5], batch.seq_lens)
    expect("whether the batch has prompt_embeds", True, batch.prompt_embeds is not None)


@pytest.mark.parametrize("num_drafts, num_rows", [(0, 4), (2, 12), (9, 30)])
def test_run_sampler(model, monkeypatch, num_drafts, num_rows):
    """A logits row for each request and each draft, within the budget, with every feature on."""
    drafts = {"num_speculative_tokens": num_drafts} if num_drafts else None
    worker = worker_with(model, speculative_config=drafts, dtype="bfloat16")
    hidden, batch = only_call(monkeypatch, worker, warmup.run_sampler, worker.runner, "sample")
    expect("the batch's logits rows", num_rows, len(batch.logits_indices))
    expect("the shape of hidden", [num_rows, 64], list(hidden.shape))
    expect("whether the batch has penalties", True, batch.penalties is not None)


def test_run_sampler_on_another_device(model, monkeypatch):
    """On a CPU a forgotten `device=` does no harm, so PyTorch's "meta" stands in for a GPU."""
    worker = worker_with(model)
    worker.device = worker.runner.device = torch.device("meta")
    devices = []
    monkeypatch.setattr(
        worker.runner, "sample", lambda hidden, batch: devices.append(hidden.device)
    )
    monkeypatch.setattr(logprobs, "score_prompts", lambda *args, **named: None)
    given('worker.device is "meta"')
    run(warmup.run_sampler, worker)
    expect("the device of hidden", [worker.device], devices)


def test_run_sampler_scores_a_prompt_too(model, monkeypatch):
    """Prompt logprobs have a peak of their own."""
    worker = worker_with(model)
    _, _, scoring = only_call(monkeypatch, worker, warmup.run_sampler, logprobs, "score_prompts")
    expect("the number of tokens scored", 30, len(scoring.indices))


# Part 2: the size of the cache.


def size_cache(worker, model_peak, sampler_peak):
    given(f"memory.available gives room for 100 blocks of {BLOCK} bytes")
    run(warmup.size_cache, worker, model_peak, sampler_peak)


def test_the_cache_gets_what_is_left(model):
    """The cache gets the room less both peaks, in whole blocks."""
    worker = worker_with(model)
    size_cache(worker, 10 * BLOCK, 30 * BLOCK + 1)
    expect("worker.num_blocks", 59, worker.num_blocks)
    expect("its type", int, type(worker.num_blocks))
    expect("worker.max_model_len", 16, worker.max_model_len)


def test_the_room_and_the_margin(model, monkeypatch):
    """memory.available is told the share and the weights' bytes, and the graphs get a margin."""
    worker = worker_with(model, gpu_memory_utilization=0.5)
    asked = []
    monkeypatch.setattr(
        memory, "available", lambda device, share, used: asked.append((share, used)) or 100 * BLOCK
    )
    monkeypatch.setattr(warmup, "graph_margin", lambda worker, model_peak: model_peak // 2)
    given("graph_margin gives half of model_peak")
    size_cache(worker, 10 * BLOCK, 0)
    expect("share and used", [(0.5, worker.runner.weights.nbytes)], asked)
    expect("worker.num_blocks", 85, worker.num_blocks)


def test_a_gpu_has_a_further_margin(model, monkeypatch):
    """Its allocator rounds sizes up."""
    worker = worker_with(model, enforce_eager=True)
    worker.device = torch.device("cuda")
    monkeypatch.setattr(warmup, "ALLOCATOR_MARGIN", 3 * BLOCK)
    given("worker.device is a GPU, and ALLOCATOR_MARGIN is the bytes of 3 blocks")
    size_cache(worker, 0, 0)
    expect("worker.num_blocks", 97, worker.num_blocks)


def test_num_kv_blocks_overrides_the_measurement(model):
    """The user has asked for this size."""
    worker = worker_with(model, num_kv_blocks=7)
    size_cache(worker, 200 * BLOCK, 0)
    expect("worker.num_blocks", 7, worker.num_blocks)


def test_one_request_always_fits(model):
    """So worker.max_model_len is cut down to what the cache holds. -1 asks for as much as fits."""
    worker = worker_with(model, max_model_len=-1)
    size_cache(worker, 97 * BLOCK, 0)
    expect("worker.max_model_len", 3 * 16, worker.max_model_len)


def test_a_cache_that_is_just_large_enough(model):
    """One block of 16 holds a request of max_model_len=16."""
    worker = worker_with(model)
    size_cache(worker, 99 * BLOCK, 0)
    expect("worker.num_blocks", 1, worker.num_blocks)


@pytest.mark.parametrize("max_model_len, peak", [(-1, 500), (None, 97), (17, 99)])
def test_too_little_is_left(model, max_model_len, peak):
    """That is a ValueError, which names an option that the user can change."""
    worker = worker_with(model, max_model_len=max_model_len)
    got = "no error"
    try:
        size_cache(worker, peak * BLOCK, 0)
    except ValueError as error:
        got = f"ValueError: {error}"
    is_named = "max_model_len" in got or "max_num_seqs" in got
    require(is_named, "the error", "a ValueError that names max_model_len or max_num_seqs", got)


def test_the_sizes_are_logged(model, caplog):
    """--explain shows what is logged at the level INFO."""
    with caplog.at_level(logging.INFO, "nanoserve"):
        size_cache(worker_with(model), 0, 0)
    require("KV cache" in caplog.text, "the log", 'the words "KV cache"', repr(caplog.text))


def test_the_poorest_rank_decides(model, monkeypatch):
    """All the ranks of a split model share the block ids."""
    worker = worker_with(model)
    worker.config = replace(worker.config, tensor_parallel_size=2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda count, op: count.clamp_(max=40))
    given("tensor_parallel_size=2, and the other rank has room for 40 blocks")
    size_cache(worker, 0, 0)
    expect("worker.num_blocks", 40, worker.num_blocks)


# Part 3: start-up.


def test_start(model, events):
    """Measure, size the cache, compile and capture, and run the sampler last."""
    worker = worker_with(model, new_worker, num_kv_blocks=9, enable_lora=True)
    run(warmup.start, worker)
    events[1:3] = sorted(events[1:3])  # the two measurements may come in either order
    expected = ["cache of 1", "model", "sampler", "empty_cache", "cache of 9"]
    expect("what happened", [*expected, "compile_kernels", "capture_graphs", "sampler"], events)
    expect("what it holds", ["KV cache", "LoRA slots", "weights"], holdings(worker))
    expect("worker.asleep", set(), worker.asleep)


def test_start_loads_the_weights(model, events, monkeypatch):
    """place_weights only gives them memory. reload.load_checkpoint fills it."""
    spy(monkeypatch, reload, "load_checkpoint", lambda *_: events.append("load_checkpoint"))
    run(warmup.start, worker_with(model, new_worker))
    expect("the calls of reload.load_checkpoint", 1, events.count("load_checkpoint"))


def test_start_measures_both_peaks(model, events, monkeypatch):
    """Each of the two runs inside its own memory.peak_of, and size_cache gets the results."""

    def peak_of(work, device):
        events.clear()
        work()
        return 1000 * ("model" in events) + 20 * ("sampler" in events)

    peaks = []
    monkeypatch.setattr(memory, "peak_of", peak_of)
    spy(monkeypatch, warmup, "size_cache", lambda _, *both: peaks.append(both))
    given("the model's peak is 1000 bytes, and the sampler's is 20")
    run(warmup.start, worker_with(model, new_worker))
    expect("the model_peak and sampler_peak that size_cache got", [(1000, 20)], peaks)


def test_start_works_on_the_device(model, monkeypatch):
    """It does its work inside worker.on_device() and memory.advice_on_failure()."""

    def fail(*args, **named):
        expect("whether it is inside worker.on_device()", True, torch.is_inference_mode_enabled())
        raise torch.OutOfMemoryError("The device is full.")

    monkeypatch.setattr(ModelRunner, "forward", fail)
    given("the model runs out of memory")
    with pytest.raises((ValueError, torch.OutOfMemoryError)) as raised:
        run(warmup.start, worker_with(model, new_worker))
    expect("the type of the error", BadValue, raised.type)


# Part 4: sleep and wake.


def awake_worker(model):
    worker = worker_with(model, num_blocks=9, enable_lora=True)
    worker.num_blocks = 9
    worker.asleep.clear()
    return worker


def holdings(worker):
    runner = worker.runner
    held = {
        "KV cache": bool(runner.cache),
        "LoRA slots": any(linear.lora for linear in runner.weights.projections),
        "weights": any(not weight.data.is_meta for weight in runner.weights.all),
    }
    return [name for name, is_held in held.items() if is_held]


def test_sleep_at_level_1(model, monkeypatch):
    """The cache and the LoRA slots go, and the weights move to host memory."""
    worker = awake_worker(model)
    moves = []
    spy(monkeypatch, worker.runner.weights, "offload", lambda: moves.append("offload"))
    run(sleep.sleep, worker, 1)
    expect("what it still holds", ["weights"], holdings(worker))
    expect("the calls of weights.offload", 1, len(moves))
    expect("sorted(worker.asleep)", BOTH, sorted(worker.asleep))


def test_sleep_at_level_2(model):
    """The weights go too. Sleeping twice is harmless."""
    worker = awake_worker(model)
    run(sleep.sleep, worker, 2), run(sleep.sleep, worker, 2)
    expect("what it still holds", [], holdings(worker))
    expect("sorted(worker.asleep)", BOTH, sorted(worker.asleep))


def test_sleep_empties_the_allocator_last(model, monkeypatch):
    """What is freed after that stays with the allocator, as the sampler's memory would."""
    worker = awake_worker(model)
    held = []
    spy(monkeypatch, memory, "empty_cache", lambda _: held.append(holdings(worker)))
    run(sleep.sleep, worker, 2)
    expect("what it held at its last call of memory.empty_cache", [[]], held[-1:])


def sleeping_worker(model, events):
    worker = awake_worker(model)
    run(sleep.sleep, worker, 2)
    events.clear()
    return worker


def test_wake_up(model, events):
    """The memory comes back, and then the end of warm-up is repeated."""
    worker = sleeping_worker(model, events)
    run(sleep.wake_up, worker, sleep.TAGS)
    expect("what happened", ["cache of 9", "capture_graphs", "sampler"], events)
    expect("what it holds", ["KV cache", "LoRA slots", "weights"], holdings(worker))
    expect("worker.asleep", set(), worker.asleep)


@pytest.mark.parametrize("first, second", [BOTH, BOTH[::-1]])
def test_wake_up_in_two_parts(model, events, first, second):
    """Only what is named wakes. Warm-up waits until everything is there."""
    worker = sleeping_worker(model, events)
    run(sleep.wake_up, worker, [first])
    held = ["KV cache"] if first == "kv_cache" else ["LoRA slots", "weights"]
    expect("what it holds", held, holdings(worker))
    expect("worker.asleep", {second}, worker.asleep)
    run(sleep.wake_up, worker, sleep.TAGS)
    expect("what has happened in all", ["cache of 9", "capture_graphs", "sampler"], events)


@pytest.mark.parametrize("tag", BOTH)
def test_sleep_when_half_awake(model, events, tag):
    """One tag is still asleep, but what the other has taken must be given back."""
    worker = sleeping_worker(model, events)
    run(sleep.wake_up, worker, [tag])
    run(sleep.sleep, worker, 2)
    expect("what it still holds", [], holdings(worker))
    expect("sorted(worker.asleep)", BOTH, sorted(worker.asleep))


def test_waking_twice_does_nothing(model, events):
    """What is awake is left as it is."""
    worker = sleeping_worker(model, events)
    run(sleep.wake_up, worker, sleep.TAGS)
    events.clear()
    run(sleep.wake_up, worker, sleep.TAGS)
    expect("what happened the second time", [], events)


def test_a_wake_that_fails(model, events, monkeypatch):
    """The worker must not count as awake, and a second try must finish the job."""
    worker = sleeping_worker(model, events)

    def fail(*args, **named):
        expect("whether it is inside worker.on_device()", True, torch.is_inference_mode_enabled())
        raise torch.OutOfMemoryError("A trainer has the memory.")

    given("the sampler runs out of memory, once")
    with monkeypatch.context() as patch, pytest.raises((ValueError, torch.OutOfMemoryError)):
        patch.setattr(ModelRunner, "sample", fail)
        run(sleep.wake_up, worker, sleep.TAGS)
    require(worker.asleep, "worker.asleep", "a tag, at least", worker.asleep)
    run(sleep.wake_up, worker, sleep.TAGS)
    expect("the last things to happen", ["capture_graphs", "sampler"], events[-2:])
    expect("worker.asleep", set(), worker.asleep)


def test_an_engine_says_the_same_after_sleep(model):
    """Everything at once."""
    params = tiny.greedy(4, detokenize=False)
    with dummy_engine(model, num_kv_blocks=9, **SIZES) as llm:
        before = tiny.tokens(llm, [[5, 6, 7]], params)
        given("generate, sleep(level=1), wake_up() and generate")
        llm.sleep(level=1), llm.wake_up()
        expect("the reply", before, tiny.tokens(llm, [[5, 6, 7]], params))
