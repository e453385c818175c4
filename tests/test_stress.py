"""Everything at once, on tiny pools. For a long run: pytest tests/test_stress.py --stress 10000"""

import gc
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from nanoserve import SamplingParams, StructuredOutputsParams
from tests import tiny

PER_ENGINE = 30
ROWS = torch.randn(tiny.VOCAB, 64, generator=torch.Generator().manual_seed(0)) / 5
GRAMMARS = [
    {"regex": "(cats ){1,5}[0-9]+"},
    {"choice": ["yes", "no"]},
    {"json": {"type": "boolean"}},
]


def random_engine(rng, folder):
    block_size = rng.choice([1, 3, 4, 16])
    return tiny.engine(
        folder,
        block_size=block_size,
        num_kv_blocks=rng.randint(64, 140) // block_size + 1,
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([3, 8, 17, 100]),
        enable_prefix_caching=rng.random() < 0.8,
        speculative_config=rng.choice(
            [None, tiny.DRAFTS, tiny.DRAFTS | {"num_speculative_tokens": 9}]
        ),
        enable_lora=True,
        enable_prompt_embeds=True,
        max_loras=rng.randint(1, 3),
    )


def random_request(rng, adapters, pictures=False):
    stem = tiny.prompt(rng.choice([3, 30]), rng.randrange(3)) * 10  # shared, and often repetitive
    prompt = stem[: rng.randint(0, 30)] + tiny.prompt(rng.randint(1, 4), rng.random())
    extras = [
        {"n": 3},
        {"top_k": 5},
        {"top_p": 0.7, "min_p": 0.05},
        {"stop": ["e", "ca"]},
        {"presence_penalty": -2, "repetition_penalty": 0.8},
        {"frequency_penalty": 1},
        {"stop_token_ids": list(range(20, 40))},
        {"logprobs": 1},
        {"prompt_logprobs": 1},
        {"prompt_logprobs": 0, "n": 2},
    ]
    endings = [{}, {}, {"min_tokens": 4, "logit_bias": {tiny.EOS: 5}}]
    endings += [{"structured_outputs": StructuredOutputsParams(**rng.choice(GRAMMARS))}]
    first, second = rng.sample(extras, 2)
    basics = {"temperature": rng.choice([0, 0.8]), "max_tokens": rng.randint(4, 28)}
    params = SamplingParams(
        seed=rng.randrange(10**6), **basics | first | second | rng.choice(endings)
    )
    if pictures and params.prompt_logprobs is None and rng.random() < 0.25:
        prompt = {"prompt_embeds": ROWS[prompt]}  # with the same shared stems
    return prompt, params, rng.choice([None, None, *adapters])


def disturb(rng, llm, pending):
    roll = rng.random()
    if roll < 0.02 and pending:
        llm.engine.abort_request(name := rng.choice(pending))
        return name
    if roll > 0.99:
        llm.sleep(level := rng.choice([1, 2]))
        llm.wake_up()
        if level == 2:
            llm.reload_weights()
    elif roll > 0.985:
        rng.choice([llm.reload_weights, llm.reset_prefix_cache])()


def run_engine(seed, folder, adapters, alone):
    rng, requests, outputs, aborted = random.Random(seed), {}, {}, set()
    llm = random_engine(rng, folder)
    for _ in range(20_000):  # a bound, so that a request which never ends fails the test
        while len(requests) < PER_ENGINE and rng.random() < 0.3:
            prompt, params, lora = requests[name := str(len(requests))] = random_request(
                rng, adapters, pictures=True
            )
            llm.engine.add_request(name, prompt, params, lora_request=lora)
        aborted.add(disturb(rng, llm, [name for name in requests if name not in outputs]))
        outputs |= {output.request_id: output for output in llm.engine.step() if output.finished}
        if len(outputs) == PER_ENGINE:
            break
    assert len(outputs) == PER_ENGINE and not llm.engine.has_unfinished_requests()
    tiny.assert_idle(llm)  # with nothing running, every row and adapter slot is free too

    for name, (prompt, params, lora) in requests.items():
        times = [t for t in vars(outputs[name].metrics).values() if t is not None]
        assert times == sorted(times) and (len(times) == 4 or name in aborted), (seed, name)
        if params.prompt_logprobs is not None and name not in aborted:
            (solo,) = alone.generate(prompt, params, use_tqdm=False, lora_request=lora)
            expected = pytest.approx(tiny.prompt_scores(solo), abs=1e-4)
            assert tiny.prompt_scores(outputs[name]) == expected, (seed, name)
        for sample in outputs[name].outputs:
            own = replace(params, n=1, seed=params.seed + sample.index)
            (expected,) = tiny.samples(alone, prompt, own, lora)
            if sample.finish_reason == "abort":
                assert name in aborted, (seed, name)
                assert sample.token_ids == expected.token_ids[: len(sample.token_ids)], (seed, name)
            else:
                for field in "token_ids", "text", "finish_reason", "stop_reason":
                    assert getattr(sample, field) == getattr(expected, field), (seed, name)
    return Counter(vars(llm.stats()), aborts=len(aborted) - 1)


def test_every_request_equals_its_solo_run(folder, adapters, request):
    """The stressed engines have the default back end, and the solo runs have the reference."""
    alone = tiny.engine(
        folder,
        backend="torch",
        enable_prefix_caching=False,
        enable_lora=True,
        enable_prompt_embeds=True,
    )
    totals = Counter()
    for seed in range(-(-request.config.getoption("--stress") // PER_ENGINE)):
        totals += run_engine(seed, folder, adapters, alone)
    print(dict(totals))
    assert all(
        totals[k] for k in ("preemptions", "cached_tokens", "accepted_draft_tokens", "aborts")
    )


def test_one_engine_keeps_nothing_of_finished_requests(folder, adapters):
    options = {"num_kv_blocks": 20, "speculative_config": tiny.DRAFTS, "enable_lora": True}
    llm, rng = tiny.engine(folder, **options), random.Random(0)

    def objects_after(count):
        for first in range(0, count, 20):
            for i in range(first, first + 20):
                prompt, params, lora = random_request(rng, adapters)
                llm.engine.add_request(f"{count} {i}", prompt, params, lora_request=lora)
            llm.engine.abort_request(f"{count} {first}")
            tiny.drain(llm)
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(100)
    assert objects_after(300) - settled < 100  # a leak of one object for each request would be 300
    assert len(llm.engine.scheduler.pool.block_of) <= 20
