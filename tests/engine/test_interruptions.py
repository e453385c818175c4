"""Ctrl-C at any line, abandoned streams, nested calls and threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.scheduler.ngram import NgramProposer
from tests import tiny
from tests.engine.ctrl_c import interrupt_at

GREEDY = tiny.greedy(12)


@pytest.mark.slow
def test_ctrl_c_at_every_line_of_a_step_loses_nothing(folder, adapters, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: [7])
    options = {"speculative_config": tiny.DRAFTS, "enable_lora": True, "max_num_seqs": 3}
    llm = tiny.engine(folder, block_size=2, num_kv_blocks=12, **options)
    grammar = StructuredOutputsParams(regex="[你世]好cats")
    requests = {
        "ended earlier": ([3], tiny.greedy(1), None),
        "ends now": ([5, 6], tiny.greedy(3, logprobs=1, logit_bias={7: 50}), None),
        "goes on": ([8], SamplingParams(seed=1, structured_outputs=grammar, stop="s"), None),
        "starts now": ([5, 6, 9], tiny.greedy(2, prompt_logprobs=0), adapters[2]),
    }

    def run(target):
        llm.reset_prefix_cache()
        for name, (prompt, params, lora) in requests.items():
            llm.engine.add_request(name, prompt, params, lora_request=lora)
        llm.engine.step()
        with interrupt_at(target) as raised:
            llm.engine._run_batch_safely()
        results = tiny.drain(llm)
        assert len(tiny.prompt_scores(results["starts now"])) == 2
        outputs = {name: result.outputs[0] for name, result in results.items()}
        tiny.assert_idle(llm)
        summaries = {name: (s.token_ids, s.text, s.finish_reason) for name, s in outputs.items()}
        return raised, summaries, outputs["ends now"]

    _, expected, sample = run(None)
    assert len(expected) == 3
    for target in count():
        raised, summaries, again = run(target)
        assert summaries == expected and len(again.logprobs) == 3
        assert again.cumulative_logprob == pytest.approx(sample.cumulative_logprob, abs=1e-4)
        if not raised:
            break
    assert target > 300


def test_ctrl_c_anywhere_in_generate_then_a_new_prompt(folder, solo):
    llm, prompt, params = tiny.engine(folder), tiny.prompt(20), tiny.greedy(2)
    expected = [solo(prompt, params)]
    for target in count(0, 3):
        llm.reset_prefix_cache()
        with interrupt_at(target) as raised:
            llm.generate(prompt, params, use_tqdm=False)
        tiny.assert_idle(llm)
        assert tiny.tokens(llm, prompt, params) == expected
        if not raised:
            break
    assert target > 300


def test_a_failed_step_leaves_no_unwritten_block_in_the_cache(folder, solo, monkeypatch):
    llm, prompt = tiny.engine(folder), tiny.prompt(40)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.engine.worker.runner.decoder.layers[0], "down", lambda *args: 1 / 0)
        llm.generate(prompt, GREEDY)
    (result,) = llm.generate(prompt, GREEDY)
    assert result.num_cached_tokens == 0 and result.outputs[0].token_ids == solo(prompt, GREEDY)


def test_an_abandoned_stream_frees_its_blocks_even_in_mid_step(folder, solo):
    llm = tiny.engine(folder)
    streams = [llm.stream("hello", tiny.greedy(400)) for _ in range(3)]
    next(streams[0]), next(streams[1])  # the third never starts
    llm.engine.observer = lambda *batches: streams.clear()  # as the collector might
    assert tiny.tokens(llm, [5], GREEDY) == [solo([5], GREEDY)]
    tiny.assert_idle(llm)


def test_calls_inside_a_stream_and_beside_the_step_api(folder, solo):
    llm, text = tiny.engine(folder), ""
    (expected,) = tiny.samples(llm, "hello", GREEDY)
    llm.engine.add_request("0", [9], GREEDY)
    for piece in llm.stream("hello", GREEDY):
        text += piece
        assert tiny.tokens(llm, [5], tiny.greedy(3)) == [solo([5], tiny.greedy(3))]
    assert text == expected.text
    assert [o.outputs[0].token_ids for o in tiny.drain(llm).values()] == [solo([9], GREEDY)]


def test_threads_share_the_engine_and_keep_their_own_results(folder):
    llm, prompts = tiny.engine(folder), [tiny.prompt(5 + i, i) for i in range(24)]
    expected = [sample.text for sample in tiny.samples(llm, prompts, GREEDY)]

    def call(index):
        if index % 2:
            return "".join(llm.stream(prompts[index], GREEDY))
        llm.reset_prefix_cache()
        return tiny.samples(llm, prompts[index], GREEDY)[0].text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(24))) == expected
    tiny.assert_idle(llm)


def test_the_step_in_which_an_observer_aborts_reports_it(folder):
    engine = tiny.engine(folder).engine
    engine.add_request("a", [5], GREEDY)
    engine.observer = lambda *batches: engine.abort_request("a")
    (result,) = engine.step()
    assert result.finished and result.outputs[0].finish_reason == "abort"


def test_an_observer_may_look_and_queue_and_abort(folder, solo):
    """None of these is taken for a sign that the step was interrupted."""
    llm, prompt, steps_seen = tiny.engine(folder, max_num_batched_tokens=8), tiny.prompt(40), []

    def observer(*batches):
        steps_seen.append(llm.stats().steps)
        assert len(steps_seen) < 50, "the prompt is getting nowhere"
        if len(steps_seen) == 2:
            llm.engine.add_request("kept", [5], GREEDY)
            llm.engine.add_request("dropped", [6], GREEDY)
            llm.engine.abort_request("dropped")

    llm.engine.observer = observer
    assert tiny.tokens(llm, prompt, GREEDY) == [solo(prompt, GREEDY)]
    assert tiny.drain(llm)["kept"].outputs[0].token_ids == solo([5], GREEDY)
    assert steps_seen == list(range(1, len(steps_seen) + 1)) and llm.stats().preemptions == 0
    tiny.assert_idle(llm)


@pytest.mark.parametrize("call", ["step", "generate", "sleep", "reload_weights", "reset"])
def test_a_step_refuses_the_calls_that_would_undo_it(folder, solo, call):
    llm = tiny.engine(folder)
    calls = {"step": llm.engine.step, "generate": lambda: llm.generate([7], use_tqdm=False)}
    calls |= {"sleep": llm.sleep, "reload_weights": llm.reload_weights}
    calls |= {"reset": llm.reset_prefix_cache}

    def observer(*batches):
        with pytest.raises(RuntimeError, match="A step is running"):
            calls[call]()

    llm.engine.observer = observer
    assert tiny.tokens(llm, [5], GREEDY) == [solo([5], GREEDY)] and llm.stats().preemptions == 0
    tiny.assert_idle(llm)
