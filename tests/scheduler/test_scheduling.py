"""The promise: scheduling never changes the answer."""

import pytest
import torch

from nanoserve import SamplingParams
from tests import tiny

SEEDED = SamplingParams(seed=7, max_tokens=24, ignore_eos=True, top_p=0.9)
GREEDY = tiny.greedy(24)
both = pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])


def watch(llm):
    """A list that gains each step's token counts."""
    steps = []
    llm.engine.observer = lambda batch, *rest: steps.append(batch.num_tokens)
    return steps


@both
def test_batched_beside_unseeded_requests_in_too_few_rows(folder, solo, params):
    llm, prompts = (
        tiny.engine(folder, max_num_seqs=3),
        [tiny.prompt(3 + 9 * i, i) for i in range(8)],
    )
    steps, others = watch(llm), SamplingParams(max_tokens=7)
    outputs = tiny.tokens(llm, prompts, [params, others] * 4)
    assert outputs[::2] == [solo(prompt, params) for prompt in prompts[::2]]
    assert max(map(len, steps)) == 3 and any(min(s) == 1 < max(s) for s in steps)
    tiny.assert_idle(llm)


@pytest.mark.parametrize("budget", [1, 7, 16, 49])
def test_chunks_give_the_unchunked_logits(folder, budget):
    logits = []
    for llm in tiny.engine(folder), tiny.engine(folder, max_num_batched_tokens=budget):
        logits.append(tiny.record_logits(llm))
        steps = watch(llm)
        tiny.tokens(llm, [tiny.prompt(50)], SEEDED)
    assert max(map(sum, steps)) == budget and sum(map(sum, steps)) == 50 + 23
    torch.testing.assert_close(torch.cat(logits[0]), torch.cat(logits[1]), atol=1e-4, rtol=0)


@both
@pytest.mark.parametrize("length, hit", [(15, 0), (16, 0), (17, 16), (32, 16), (33, 32)])
def test_the_same_prompt_twice(folder, solo, params, length, hit):
    llm, prompt = tiny.engine(folder), tiny.prompt(length)
    results = [llm.generate(prompt, params)[0] for _ in range(2)]
    assert [r.num_cached_tokens for r in results] == [0, hit] and llm.stats().cached_tokens == hit
    assert [r.outputs[0].token_ids for r in results] == [solo(prompt, params)] * 2


def test_a_reply_is_cached_for_the_next_turn(folder, solo):
    llm, prompt = tiny.engine(folder), tiny.prompt(10)
    prompt += tiny.tokens(llm, prompt, GREEDY)[0] + [5]
    (result,) = llm.generate(prompt, GREEDY)
    assert result.num_cached_tokens == 32 and result.outputs[0].token_ids == solo(prompt, GREEDY)


def test_a_block_is_found_only_after_the_same_prefix(folder):
    llm, (a, b, c) = tiny.engine(folder), (tiny.prompt(16, seed) for seed in range(3))
    prompts = [a + b + [5], c + b + [5], b + [5], a + c + [5]]
    assert [r.num_cached_tokens for r in llm.generate(prompts, GREEDY)] == [0, 0, 0, 16]


def test_the_least_recently_used_prefix_is_evicted(folder, solo):
    llm, params = tiny.engine(folder, num_kv_blocks=5), tiny.greedy(4)
    a, b, c = (tiny.prompt(33, seed) for seed in range(3))
    results = [llm.generate(prompt, params)[0] for prompt in (a, b, a, c, a, b, c, a)]
    assert [r.num_cached_tokens for r in results] == [0, 0, 32, 0, 32, 0, 0, 0]
    assert results[-1].outputs[0].token_ids == solo(a, params)


@pytest.mark.parametrize("budget", [512, 20])
@pytest.mark.parametrize("caching", [True, False])
def test_requests_that_arrive_together_compute_their_prefix_once(folder, solo, budget, caching):
    llm = tiny.engine(folder, max_num_batched_tokens=budget, enable_prefix_caching=caching)
    prompts, steps = [tiny.prompt(48) + [5 + i] for i in range(3)], watch(llm)
    outputs = tiny.tokens(llm, prompts, tiny.greedy(3, n=2))
    assert outputs == [solo(prompt, tiny.greedy(3)) for prompt in prompts for _ in range(2)]
    assert sum(map(sum, steps)) == 48 * (1 if caching else 6) + 6 * 3


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("seed", [None, 7])
def test_preemption(folder, solo, caching, seed):
    llm = tiny.engine(folder, num_kv_blocks=12, enable_prefix_caching=caching)
    params = tiny.greedy(60, seed=seed, temperature=0 if seed is None else 1)
    prompts = [tiny.prompt(20, i) for i in range(8)]
    assert tiny.tokens(llm, prompts, params) == [solo(prompt, params) for prompt in prompts]
    assert llm.stats().preemptions > 0
    tiny.assert_idle(llm)


def test_a_prompt_that_can_never_fit_is_refused(folder, solo):
    llm = tiny.engine(folder, num_kv_blocks=4)
    with pytest.raises(ValueError, match="100 tokens.*max_model_len=64"):
        llm.generate(tiny.prompt(100))
    assert tiny.tokens(llm, tiny.prompt(5), GREEDY) == [solo(tiny.prompt(5), GREEDY)]


@pytest.mark.parametrize(
    "options, length, count", [({"num_kv_blocks": 2}, 30, 2), ({"max_model_len": 64}, 63, 1)]
)
def test_the_end_of_the_context_is_a_length_finish(folder, options, length, count):
    llm = tiny.engine(folder, **options)
    (sample,) = tiny.samples(llm, tiny.prompt(length), tiny.greedy(20))
    assert (len(sample.token_ids), sample.finish_reason) == (count, "length")
    with pytest.raises(ValueError, match="room for a reply"):
        llm.generate(tiny.prompt(length + count))


def test_unwritten_slots_may_hold_nan(folder, solo):
    llm, prompts = tiny.engine(folder, num_kv_blocks=20), [tiny.prompt(n, n) for n in (3, 21, 40)]
    with torch.inference_mode():
        for keys, values in llm.engine.worker.runner.cache:
            keys.fill_(torch.nan), values.fill_(torch.nan)
    assert tiny.tokens(llm, prompts, GREEDY) == [solo(prompt, GREEDY) for prompt in prompts]
