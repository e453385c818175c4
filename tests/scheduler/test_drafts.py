"""Speculation gives plain decoding's output, whatever is drafted."""

import pytest

from nanoserve.options.engine_config import SpeculativeConfig
from nanoserve.scheduler.ngram import NgramProposer
from tests import tiny

PROMPT = tiny.prompt(6) * 4


def foretell(monkeypatch, text, wrong_every=None):
    """Propose the tokens of `text`, with some of them spoilt."""
    text = [t ^ 1 if wrong_every and i % wrong_every == 0 else t for i, t in enumerate(text)]
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: text[len(ids) : len(ids) + 4])


def test_the_proposer_follows_the_longest_and_latest_match():
    def propose(ids):
        return NgramProposer(SpeculativeConfig(num_speculative_tokens=3)).propose(ids)

    assert propose([1, 2, 3, 4, 5, 6, 2, 3, 7, 8, 1, 2, 3]) == [4, 5, 6]
    assert propose([2, 3, 4, 5, 6, 2, 3, 7, 8, 9, 2, 3]) == [7, 8, 9]
    assert propose([1, 2, 1, 2]) == [1, 2, 1]
    assert propose([1, 2, 3, 2]) == propose([1]) == []


def test_the_proposers_cost_does_not_grow_with_the_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += len(range(len(self))[index]) if isinstance(index, slice) else 1
            return super().__getitem__(index)

    costs = []
    for length in 100, 10_000:
        proposer, ids = NgramProposer(SpeculativeConfig()), Counted(range(length))
        proposer.propose(ids)
        ids.append(7)
        ids.reads = 0
        proposer.propose(ids)
        costs.append(ids.reads)
    assert 0 < costs[0] == costs[1]


@pytest.mark.parametrize("wrong_every", [None, 3, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1, "seed": 3, "top_k": 20},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -2},
        {"min_tokens": 7, "logit_bias": {tiny.EOS: 50}, "ignore_eos": False},
        {"stop": ["e", "o"], "min_tokens": 6, "logit_bias": dict.fromkeys(range(260, 320), 2)},
    ],
    ids=["greedy", "seeded", "penalties", "min_tokens", "stop"],
)
def test_output_equals_plain_decoding(folder, monkeypatch, options, wrong_every):
    params = tiny.greedy(40, logprobs=2, **options)
    (plain,) = tiny.samples(tiny.engine(folder), PROMPT, params)
    foretell(monkeypatch, PROMPT + plain.token_ids + [5, 6], wrong_every)
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS)
    (sample,), stats = tiny.samples(llm, PROMPT, params), llm.stats()
    for field in "token_ids", "text", "finish_reason", "stop_reason":
        assert getattr(sample, field) == getattr(plain, field)
    for ours, theirs in zip(sample.logprobs, plain.logprobs, strict=True):
        expected = {token: entry.logprob for token, entry in theirs.items()}
        assert {t: e.logprob for t, e in ours.items()} == pytest.approx(expected, abs=1e-4)
    assert stats.draft_tokens and bool(stats.accepted_draft_tokens) == (wrong_every != 1)
    assert (stats.steps < len(plain.token_ids)) == (wrong_every != 1)
    assert (plain.finish_reason == "stop") == ("min_tokens" in options)


@pytest.mark.parametrize("left, count, reason", [(9, 3, "stop"), (3, 3, "stop"), (1, 2, "length")])
def test_an_end_among_accepted_drafts(folder, monkeypatch, solo, left, count, reason):
    text = solo(PROMPT, tiny.greedy(6, frequency_penalty=2))
    assert text[2] not in text[:2]
    foretell(monkeypatch, PROMPT + text)
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS)
    (sample,) = tiny.samples(
        llm, PROMPT, tiny.greedy(1 + left, frequency_penalty=2, stop_token_ids=[text[2]])
    )
    assert (sample.token_ids, sample.finish_reason, llm.stats().steps) == (text[:count], reason, 2)


def test_drafts_stop_at_the_end_of_the_context(folder, solo):
    llm = tiny.engine(folder, max_model_len=64, speculative_config={"num_speculative_tokens": 5})
    for length in 62, 58:
        prompt, bias = [7] * length, {7: 50}
        expected = solo(prompt, tiny.greedy(64 - length, logit_bias=bias))
        assert tiny.tokens(llm, prompt, tiny.greedy(20, logit_bias=bias)) == [expected]
    assert llm.stats().accepted_draft_tokens == 4


def test_rejected_drafts_never_enter_the_prefix_cache(folder, monkeypatch, solo):
    prompt, params = tiny.prompt(13), tiny.greedy(8)
    monkeypatch.setattr(NgramProposer, "propose", lambda self, ids: [5] * 4)
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS)
    (output,) = tiny.tokens(llm, prompt, params)
    for follow_up, hit in (prompt + output[:1] + [5] * 4, 0), (prompt + output, 16):
        (result,) = llm.generate(follow_up, params)
        assert result.num_cached_tokens == hit
        assert result.outputs[0].token_ids == solo(follow_up, params)


@pytest.mark.parametrize("budget", [12, 64])
def test_drafts_with_preemption_and_a_small_budget(folder, solo, budget):
    options = {"num_kv_blocks": 9, "max_num_batched_tokens": budget}
    llm = tiny.engine(folder, speculative_config=tiny.DRAFTS, **options)
    prompts = [PROMPT[:18] + tiny.prompt(3, i) for i in range(6)]
    params = tiny.greedy(50, presence_penalty=-2)
    assert tiny.tokens(llm, prompts, params) == [solo(prompt, params) for prompt in prompts]
    assert llm.stats().preemptions and llm.stats().accepted_draft_tokens
    tiny.assert_idle(llm)
