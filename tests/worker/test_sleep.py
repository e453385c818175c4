"""Sleep, waking and new weights."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from nanoserve import SamplingParams
from nanoserve.runner.linear import Weight
from nanoserve.worker import warmup
from tests import tiny

PROMPT, GREEDY = tiny.prompt(40), tiny.greedy()


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def pair(request, tmp_path_factory):
    """A checkpoint that fp16 holds, so that it is packed, and another model of its shape."""
    old, new = (
        tiny.save_model(tmp_path_factory.mktemp("m"), "qwen2", s, tie_word_embeddings=request.param)
        for s in (1, 2)
    )
    tiny.reference(old).bfloat16().save_pretrained(old)
    return old, tiny.reference(new)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("tags", [[None], [["weights"], ["kv_cache"]], [["kv_cache"], None]])
def test_requests_in_flight_finish_as_they_would_have(folder, solo, level, tags):
    llm, params = tiny.engine(folder), SamplingParams(seed=4, ignore_eos=True)
    llm.engine.add_request("a", PROMPT, params)
    for _ in range(5):
        llm.engine.step()
    llm.sleep(level), llm.sleep(level)
    for group in tags:
        assert llm.is_sleeping()
        for call in llm.engine.step, lambda: llm.generate("x"), lambda: next(llm.stream("x")):
            with pytest.raises(RuntimeError, match="wake_up"):
                call()
        llm.wake_up(group), llm.wake_up(group)
    assert not llm.is_sleeping()
    if level == 2:
        with pytest.raises(RuntimeError, match="reload_weights"):
            llm.engine.step()
        llm.reload_weights()
    assert tiny.drain(llm)["a"].outputs[0].token_ids == solo(PROMPT, params)
    assert llm.stats().preemptions == 1
    tiny.assert_idle(llm)


def test_no_prefix_hit_survives(folder):
    llm = tiny.engine(folder)
    expected = tiny.tokens(llm, PROMPT, GREEDY)
    for forget in lambda: (llm.sleep(), llm.wake_up()), llm.reload_weights, llm.reset_prefix_cache:
        forget()
        assert tiny.tokens(llm, PROMPT, GREEDY) == expected and llm.stats().cached_tokens == 0


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_level_2_holds_no_tensor_of_any_size(pair, backend):
    llm = tiny.engine(pair[0], enable_lora=True, backend=backend)
    runner = llm.engine.worker.runner
    tensors = [*runner.cache[0], *runner.weights.projections[0].lora]
    for weight in runner.weights.all:
        tensors.append(weight.matrix.panels if getattr(weight, "is_packed", False) else weight.data)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    llm.sleep(level=2)
    assert not any(storage() is not None for storage in storages)
    assert not any(linear.is_packed for linear in runner.weights.projections)


@pytest.mark.parametrize("stage", [(warmup, "place_weights"), (warmup, "run_sampler")])
def test_a_wake_that_runs_out_of_memory_can_be_tried_again(folder, solo, monkeypatch, stage):
    def exhausted(worker):
        raise torch.OutOfMemoryError("out of memory")

    llm = tiny.engine(folder)
    llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(*stage, exhausted)
        llm.wake_up()
    assert llm.is_sleeping()
    llm.wake_up()
    assert tiny.tokens(llm, PROMPT, GREEDY) == [solo(PROMPT, GREEDY)]


@pytest.mark.parametrize("level", [None, 1, 2])
@pytest.mark.parametrize("form", ["named_parameters", "state_dict"])
def test_new_weights_awake_or_asleep(pair, level, form):
    llm, model = tiny.engine(pair[0]), pair[1]
    tiny.tokens(llm, PROMPT, GREEDY)
    if level:
        llm.sleep(level)
    llm.reload_weights(
        model.state_dict().items() if form == "state_dict" else model.named_parameters()
    )
    llm.wake_up()
    tiny.assert_matches(llm, model, PROMPT)
    llm.reload_weights()
    tiny.assert_matches(llm, tiny.reference(pair[0]), PROMPT)


def test_weights_may_come_over_several_calls_and_are_copied(pair):
    llm, model = tiny.engine(pair[0]), pair[1]
    for name, weight in sorted(model.named_parameters(), key=lambda item: item[0][::-1]):
        llm.reload_weights([(name, buffer := weight.detach().clone())])
        buffer.zero_()
        if missing := llm.engine.worker.runner.weights.missing():
            with pytest.raises(RuntimeError, match=missing[0]):
                llm.generate(PROMPT)
    tiny.assert_matches(llm, model, PROMPT)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_state_dict_may_come_one_tensor_at_a_time_again_and_again(pair, order):
    llm = tiny.engine(pair[0])
    for model in pair[1], tiny.reference(pair[0]), tiny.reference(pair[0]):
        for item in order(model.state_dict().items()):  # a tied weight comes under both its names
            llm.reload_weights([item])
        tiny.assert_matches(llm, model, PROMPT)
    for item in model.named_parameters():  # and here under one, unchanged
        llm.reload_weights([item])
    tiny.assert_matches(llm, model, PROMPT)


def test_only_pairs_are_weights(pair):
    llm = tiny.engine(pair[0])
    for wrong in iter([]), pair[1].parameters(), "a/folder":
        with pytest.raises(TypeError, match="named_parameters"):
            llm.reload_weights(wrong)
    tiny.assert_matches(llm, tiny.reference(pair[0]), PROMPT)


@tiny.needs_linux
def test_sleep_has_glibc_return_what_was_freed(folder, monkeypatch):
    llm, trims = tiny.engine(folder), []
    runner = llm.engine.worker.runner
    libc = SimpleNamespace(malloc_trim=lambda _: trims.append(runner.cache))
    monkeypatch.setattr("nanoserve.worker.memory.ctypes.CDLL", lambda name: libc)
    llm.sleep()
    assert trims == [[]]


@pytest.mark.parametrize(
    "name, tensor", [("model.nrom.weight", torch.ones(64)), ("model.norm.weight", torch.ones(65))]
)
def test_a_refused_reload_changes_nothing(pair, name, tensor):
    llm = tiny.engine(pair[0])
    with pytest.raises(ValueError, match=name):
        llm.reload_weights([*pair[1].named_parameters(), (name, tensor)])
    tiny.assert_matches(llm, tiny.reference(pair[0]), PROMPT)


def test_an_interrupted_reload_leaves_no_half_loaded_model(pair, monkeypatch):
    llm, load, calls = tiny.engine(pair[0]), Weight.load, iter(range(99))

    def interrupted(*args):
        if next(calls) == 9:
            raise KeyboardInterrupt
        load(*args)

    monkeypatch.setattr(Weight, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.reload_weights(pair[1].named_parameters())
    with pytest.raises(RuntimeError, match="reload_weights"):
        llm.generate(PROMPT)
    llm.reload_weights(pair[1].named_parameters())
    tiny.assert_matches(llm, pair[1], PROMPT)
