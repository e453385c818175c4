"""The public API: its shapes, its refusals, and an engine's life and death."""

import gc
import weakref
from collections import UserList, deque

import numpy as np
import pytest

import nanoserve
from nanoserve import LLM, SamplingParams, StructuredOutputsParams
from nanoserve.refusals import BadInput
from tests import tiny

GREEDY = tiny.greedy(6)


@pytest.fixture
def llm(folder):
    return tiny.engine(folder)


def test_only_the_public_names_are_exported():
    assert nanoserve.__all__ == [
        "LLM",
        "LoRARequest",
        "SamplingParams",
        "StructuredOutputsParams",
        "RequestOutput",
        "CompletionOutput",
    ]


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("hello world")
    forms = ["hello world", ids, {"prompt_token_ids": ids}, list(np.array(ids))]
    results = llm.generate(forms, GREEDY) + [llm.generate(form, GREEDY)[0] for form in forms]
    assert all(r.outputs == results[0].outputs and r.prompt_token_ids == ids for r in results)
    assert [r.prompt for r in results[:2]] == ["hello world", None] and results[0].finished
    assert llm.generate([]) == []


def objects(items):
    """An array of any objects, as pandas holds a column. Like a Series, it is no Sequence."""
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array


@pytest.mark.parametrize("column", [tuple, UserList, deque, objects])
def test_any_column_of_a_data_set_is_a_batch(llm, column):
    texts = ["hello", "cats"]
    assert tiny.samples(llm, column(texts), column([GREEDY] * 2)) == tiny.samples(
        llm, texts, GREEDY
    )
    chats = [[{"role": "user", "content": text}] for text in texts]
    expected = [result.outputs for result in llm.chat(chats, GREEDY)]
    assert [result.outputs for result in llm.chat(column(chats), GREEDY)] == expected
    assert [result.outputs for result in llm.chat([*map(column, chats)], GREEDY)] == expected
    assert llm.chat(column(chats[0]), GREEDY)[0].outputs == expected[0]


def test_a_seed_of_minus_one_is_no_seed(llm):
    def replies(seed):
        return tiny.tokens(llm, ["a"] * 2, SamplingParams(seed=seed, ignore_eos=True))

    first, second = replies(-1)
    assert first != second
    first, second = replies(-2)
    assert first == second


def test_the_step_api_reports_growing_snapshots(llm, solo):
    params = tiny.greedy(3)
    llm.engine.add_request("a", [5, 6], params)
    params.max_tokens = 1  # the engine has its own copy
    with pytest.raises(ValueError, match="another id"):
        llm.engine.add_request("a", [7], params)
    outputs = [output for _ in range(4) for output in llm.engine.step()]
    expected = solo([5, 6], tiny.greedy(3))
    assert [o.outputs[0].token_ids for o in outputs] == [expected[:n] for n in (1, 2, 3)]
    assert [o.finished for o in outputs] == [False, False, True] and llm.stats().steps == 3


def test_abort_running_waiting_and_unknown_requests(folder, solo):
    llm = tiny.engine(folder, max_num_seqs=2)
    for name in "abc":
        llm.engine.add_request(name, [5, 6], GREEDY)
    llm.engine.step()
    for name in "a", "c", "c", "unknown":
        llm.engine.abort_request(name)
    ends = {name: output.outputs[0] for name, output in tiny.drain(llm).items()}
    assert [ends[name].finish_reason for name in "abc"] == ["abort", "length", "abort"]
    assert ends["b"].token_ids == solo([5, 6], GREEDY) and len(ends["a"].token_ids) == 1
    llm.engine.add_request("a", [5], GREEDY), llm.engine.abort_request("a")
    assert not llm.engine.has_unfinished_requests()
    tiny.assert_idle(llm)


def test_an_aborted_id_can_be_used_again_at_once(folder, solo):
    llm = tiny.engine(folder)
    llm.engine.add_request("a", [5], GREEDY), llm.engine.step(), llm.engine.abort_request("a")
    llm.engine.add_request("a", tiny.prompt(20), GREEDY)
    assert [output.finished for output in llm.engine.step()] == [False]
    assert tiny.drain(llm)["a"].outputs[0].token_ids == solo(tiny.prompt(20), GREEDY)


def test_errors_speak_of_what_the_user_typed(folder, llm):
    with pytest.raises(TypeError, match="^LLM does not take 'colour'. It takes"):
        tiny.engine(folder, colour=True)
    with pytest.raises(TypeError, match="'best_of'. It is an option of vLLM's"):
        SamplingParams(best_of=1)
    messages = [{"role": "user", "content": "hello"}]
    for name in "add_generation_prompt", "chat_template_kwargs":
        with pytest.raises(TypeError, match=name):
            llm.chat(messages, **{name: "False"})
    for name in "truncation", "max_length":
        with pytest.raises(TypeError, match=name):
            llm.get_tokenizer().apply_chat_template(messages, **{name: 1})


@pytest.mark.parametrize(
    "bad",
    [[], [-1], [tiny.VOCAB], [True], [1.0], "a\ud800", None, b"ab", {"text": "a"}, {}],
    ids=ascii,
)
def test_a_bad_prompt_is_named_and_nothing_is_queued(llm, bad):
    with pytest.raises((ValueError, TypeError), match="^Prompt 1: "):
        llm.generate([[5], bad, [6]])
    tiny.assert_idle(llm)


def test_a_huge_prompt_is_refused_before_it_is_tokenised(llm, monkeypatch):
    monkeypatch.setattr(llm.get_tokenizer(), "encode", pytest.fail)
    for call in llm.generate, lambda text: llm.chat([{"role": "user", "content": text}]):
        with pytest.raises(ValueError, match="characters. Shorten"):
            call("word " * 2_000_000)


def test_other_refusals(llm, folder):
    changed, grammar = SamplingParams(), StructuredOutputsParams(regex="a")
    changed.top_p = 7
    refusals = {
        "Did you mean 'temperature'": lambda: SamplingParams(temprature=1),
        "Did you mean 'max_num_seqs'": lambda: LLM(folder, max_num_seq=1),
        "one of ngram": lambda: LLM(folder, speculative_config={"method": "eagle"}),
        "no bfloat16 on cpu": lambda: tiny.engine(folder, backend="triton", dtype="bfloat16"),
        "exactly one": lambda: StructuredOutputsParams(regex="a", choice=["a"]),
        "Drop min_tokens": lambda: SamplingParams(min_tokens=2, structured_outputs=grammar),
        "top_p": lambda: llm.generate("a", changed),
        "one for each": lambda: llm.generate(["a", "b"], [GREEDY]),
        "logit_bias": lambda: llm.generate("a", SamplingParams(logit_bias={tiny.VOCAB: 1})),
        "stop_token_ids": lambda: llm.generate("a", SamplingParams(stop_token_ids=[-1])),
        "n must be 1": lambda: llm.stream("a", SamplingParams(n=2)),
        "messages": lambda: llm.chat("hello"),
        "content": lambda: llm.chat([{"role": "user", "text": "a"}]),
        "level": lambda: llm.sleep(3),
        "weights, kv_cache": lambda: llm.wake_up(["cache"]),
        "request_id": lambda: llm.engine.add_request(1, "a", GREEDY),
    }
    for message, call in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message) as refusal:
            call()
        assert isinstance(refusal.value, BadInput)


def test_a_closed_engine_says_so(llm):
    with llm:
        llm.generate("a")
    llm.close()
    for call in llm.stats, llm.sleep, llm.wake_up, llm.engine.step, lambda: llm.generate("a"):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_the_last_engine_to_go_unfreezes(folder):
    baseline = gc.get_freeze_count()
    first, second = tiny.engine(folder, freeze_gc=True), tiny.engine(folder, freeze_gc=True)
    lists = second.engine.worker.input_batch.spec_token_ids
    first.close()
    assert gc.get_freeze_count() > baseline and not any(o is lists[0] for o in gc.get_objects())
    del second
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("how", ["close", "drop"])
def test_memory_is_given_back_without_the_collector(folder, adapters, how):
    llm = LLM(folder, device="cpu", enable_lora=True, speculative_config=tiny.DRAFTS)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"), logprobs=1)
    llm.engine.add_request("left running", "a", params, lora_request=adapters[0])
    llm.engine.step()
    cache = weakref.ref(llm.engine.worker.runner.cache[0][0].untyped_storage())
    parts = [
        weakref.ref(part) for part in (llm.engine, llm.engine.worker, llm.engine.input_processor)
    ]
    gc.disable()
    try:
        if how == "close":
            llm.close()
            assert cache() is None
        del llm
        assert cache() is None and [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_default_sampling_params_are_the_models_own(tmp_path):
    path = tiny.save_config(tmp_path) / "generation_config.json"
    with tiny.engine(tmp_path, load_format="dummy") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        path.write_text('{"temperature": 0.6, "top_k": null, "max_new_tokens": 7, "x": 1}')
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, max_tokens=7)
        path.write_text('{"top_p": 2}')
        with pytest.raises(ValueError, match="generation_config.json.*top_p"):
            llm.get_default_sampling_params()
