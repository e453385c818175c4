"""Bias, penalties, min_tokens and logprobs, against a plain loop over transformers' logits."""

import pytest
import torch

from nanoserve import SamplingParams
from tests import tiny


@pytest.fixture(scope="module")
def model(folder):
    return tiny.reference(folder).requires_grad_(False)


def expected_logits(model, prompt, output, params):
    x = model(torch.tensor([prompt + output])).logits[0, -1]
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    if len(output) < params.min_tokens:
        x[[tiny.EOS, *params.stop_token_ids]] = -torch.inf
    for token in set(prompt + output):
        x[token] *= params.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token in set(output):
        x[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    return x


def test_each_row_of_a_mixed_batch_gets_its_own_edits(folder, model):
    params = [
        tiny.greedy(repetition_penalty=1.7),
        tiny.greedy(),
        tiny.greedy(presence_penalty=-1.5, frequency_penalty=0.4),
        tiny.greedy(logit_bias={9: 8, 4: -3}, repetition_penalty=1.2, frequency_penalty=2),
        tiny.greedy(min_tokens=16, stop_token_ids=[9], logit_bias={9: 50}),
    ]
    prompts, llm = [tiny.prompt(30 - 5 * i, i) for i in range(5)], tiny.engine(folder)
    seen = tiny.record_logits(llm)
    for row, output in enumerate(tiny.tokens(llm, prompts, params)):
        for step in range(16):
            expected = expected_logits(model, prompts[row], output[:step], params[row])
            torch.testing.assert_close(seen[step][row], expected, atol=1e-4, rtol=0)


def test_min_tokens_holds_off_the_end_exactly(folder):
    params = SamplingParams(min_tokens=5, logit_bias={tiny.EOS: 100})
    (sample,) = tiny.samples(tiny.engine(folder), "hello", params)
    assert sample.token_ids.index(tiny.EOS) == 5 and sample.finish_reason == "stop"


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_the_raw_models(folder, model, count):
    llm, prompt = tiny.engine(folder), tiny.prompt(9)
    params = SamplingParams(logprobs=count, temperature=3, logit_bias={8: 9}, seed=1, max_tokens=8)
    plain, sample = tiny.samples(llm, [prompt] * 2, [tiny.greedy(), params])
    assert plain.logprobs is None and plain.cumulative_logprob is None
    raw = model(torch.tensor([prompt + sample.token_ids])).logits[0, 8:-1].log_softmax(1)
    for token, found, row in zip(sample.token_ids, sample.logprobs, raw, strict=True):
        ranking = row.argsort(descending=True).tolist()
        assert set(found) == {token, *ranking[:count]}
        for i, entry in found.items():
            assert entry.logprob == pytest.approx(float(row[i]), abs=1e-4)
            assert entry.rank == ranking.index(i) + 1
            assert i == token or entry.decoded_token == llm.get_tokenizer().decode([i])
    chosen = [found[token].decoded_token for token, found in zip(sample.token_ids, sample.logprobs)]
    assert "".join(chosen) == llm.get_tokenizer().decode(sample.token_ids)
    total = sum(float(row[token]) for row, token in zip(raw, sample.token_ids))
    assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_seeds(folder, solo):
    prompt = tiny.prompt(5)
    three = tiny.tokens(tiny.engine(folder), [prompt], SamplingParams(n=3, seed=2**64 - 1))
    assert three == [solo(prompt, SamplingParams(seed=seed)) for seed in (2**64 - 1, 0, 1)]
    runs = [tiny.tokens(tiny.engine(folder, seed=s), [prompt] * 2, None) for s in (5, 5, 6)]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


@tiny.needs_triton
def test_both_back_ends_draw_the_same_tokens(folder, solo):
    params = SamplingParams(seed=3, max_tokens=6, top_k=50, top_p=0.9, temperature=1.3)
    llm = tiny.engine(
        folder, backend="triton", device=tiny.DEVICE, dtype="float32", num_kv_blocks=9
    )
    assert tiny.tokens(llm, [[4, 5]], params) == [solo([4, 5], params)]
