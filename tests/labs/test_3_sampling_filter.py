"""Lab 3: top-nσ, a new filter. Change kernels/sampling.py, and carry its setting there."""

import numpy as np
import pytest
import torch

from nanoserve import SamplingParams
from nanoserve.kernels.noise import noise_keys
from tests import tiny
from tests.kernels import oracles

PROMPT = [5, 6]


def expected_token(logits, params):
    logits, finite = logits.double(), logits[logits.isfinite()].double()
    if params.top_n_sigma:
        cut = finite.max() - params.top_n_sigma * finite.std(correction=0)
        logits = logits.masked_fill(logits < cut, -torch.inf)
    weights = oracles.distribution(logits, params.temperature, top_k=params.top_k)
    (key,) = noise_keys(np.array([params.seed], np.uint64), np.array([len(PROMPT)])).tolist()
    return int((weights / oracles.exponential_noise(key, len(logits))).argmax())


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=tiny.needs_triton)])
def test_each_row_gets_its_own_filter(folder, backend):
    llm = tiny.engine(folder, backend=backend)
    masked = {"min_tokens": 1, "stop_token_ids": list(range(100, 150))}  # those logits are -inf
    params = [
        SamplingParams(top_n_sigma=n, temperature=4, seed=seed + 10 * i, max_tokens=1, **more)
        for seed, n in enumerate([0, 0.5, 1, 2])
        for i, more in enumerate([{}, {}, {"top_k": 30}, masked])
    ]
    seen = tiny.record_logits(llm)
    tokens = [token for (token,) in tiny.tokens(llm, [PROMPT] * len(params), params)]
    assert tokens == list(map(expected_token, torch.cat(seen), params))


def test_a_negative_n_is_refused():
    with pytest.raises(ValueError, match="top_n_sigma"):
        SamplingParams(top_n_sigma=-1)


@tiny.needs_triton
def test_bytes_loaded(folder, score, monkeypatch):
    from tests.kernels.triton_internals import count_loads

    llm, watched = tiny.engine(folder, backend="triton"), []
    runner, loads = llm.engine.worker.runner, count_loads(monkeypatch, watched)
    sample = runner.kernels.sample
    tiny.replace_sampling(
        llm, lambda logits, *args, **named: watched.append(logits) or sample(logits, *args, **named)
    )

    def run():
        tiny.tokens(llm, [PROMPT], SamplingParams(top_n_sigma=1, seed=0, max_tokens=1))
        assert loads, "the Triton kernel has to read the logits itself"
        return sum(loads) / tiny.VOCAB

    score(run, "bytes loaded per logit", at_most=8)
