"""The first question on a GPU: does the engine give the reference's values, at real sizes?

The model has two of Qwen3-0.6B's layers. It runs in the 16-bit format that a user would get. The
GPU command runs `test_a_part` only when the whole has failed, to find the part that is at fault.
"""

from typing import NamedTuple

import pytest
import torch

from nanoserve import SamplingParams
from nanoserve.kernels import reference
from nanoserve.kernels.backend import load_backend
from tests import tiny
from tests.gpu import weights
from tests.gpu.diagnosis import KERNELS, NO_KERNEL, PARTS, WITHOUT_GRAPHS

pytestmark = [pytest.mark.gpu, tiny.needs_triton]
SETTINGS = [{"temperature": 0}, {}, {"temperature": 0.7, "top_k": 50, "top_p": 0.9}]
LOGITS_KEPT = 2048  # of each row. PyTorch computes them all alike, and a whole row has 600 KB.


class Sizes(NamedTuple):
    shapes: dict
    contexts: list[int]  # of the requests that decode
    prompt_length: int  # of the one that joins them
    token_budget: int


class Run(NamedTuple):
    logits: torch.Tensor  # every step's rows
    tokens: list[int]  # what the back end sampled from them
    expected_tokens: list[int]  # what the reference samples from the same logits


@pytest.fixture
def sizes(machine):
    num_decodes = 16 if tiny.gpu_gigabytes() < 10 else 64  # the reference's cache is in fp32
    real = Sizes(
        shapes=tiny.QWEN3_06B | {"num_hidden_layers": 2},
        contexts=[1900 + 3 * i for i in range(num_decodes)],
        prompt_length=2048,
        token_budget=8192,
    )
    toy = Sizes(
        shapes={"model_type": "qwen3", "num_hidden_layers": 1},
        contexts=[3, 2, 5],
        prompt_length=17,
        token_budget=32,
    )
    return machine.size(real, toy)


@pytest.fixture
def run(machine, sizes, tmp_path, monkeypatch):
    """run(**options) plays the same steps on a new engine."""
    weights.make_up_on(machine.device, monkeypatch)
    folder = tiny.save_config(tmp_path, **sizes.shapes)
    num_requests = len(sizes.contexts) + 1
    longest = max(*sizes.contexts, sizes.prompt_length) + 32
    basics = {
        "device": machine.device,
        "dtype": machine.size("auto", "float16"),
        "load_format": "dummy",
        "max_model_len": longest,
        "max_num_seqs": num_requests,
        "max_num_batched_tokens": sizes.token_budget,
        "num_kv_blocks": num_requests * (longest // 16 + 1),
    }

    def run(**options):
        with tiny.engine(folder, **basics | options) as llm:
            steps = record_steps(llm)
            play(llm.engine, sizes)
        return Run(
            logits=torch.cat([step.logits for step in steps]),
            tokens=[token for step in steps for token in step.tokens],
            expected_tokens=[token for step in steps for token in step.expected_tokens],
        )

    return run


def record_steps(llm):
    """Every engine is also made to take the same tokens, so that a near-tie cannot part two."""
    sample, steps = llm.engine.worker.runner.kernels.sample, []

    def record(logits, *settings):
        tokens = sample(logits, *settings)
        expected = reference.sample(logits, *settings)
        steps.append(Run(logits[:, :LOGITS_KEPT].cpu().clone(), tokens.tolist(), expected.tolist()))
        return tokens.new_tensor(tiny.prompt(len(tokens), seed=len(steps)))

    tiny.replace_sampling(llm, record)
    return steps


def play(engine, sizes):
    """Prompts in chunks, then decodes alone, then beside a prompt, and then fewer and fewer."""

    def add(number, length):
        settings = SETTINGS[number % len(SETTINGS)]
        params = SamplingParams(max_tokens=None, ignore_eos=True, seed=number, **settings)
        engine.add_request(str(number), tiny.prompt(length, seed=number), params)

    num_decodes = len(sizes.contexts)
    for number, length in enumerate(sizes.contexts):
        add(number, length)
    while len(engine.step()) < num_decodes:
        pass
    engine.step()
    add(num_decodes, sizes.prompt_length)
    engine.step()
    # These leave padding in their graphs. The fewer they are, the more each context is split.
    for num_left in 37, 9, 3, 1:
        if num_left <= num_decodes:
            for number in range(num_left, num_decodes + 1):
                engine.abort_request(str(number))
            engine.step()


def errors(actual, exact):
    """Each row's distance from the exact one, as a share of that row's own size."""
    return (actual.logits - exact.logits).norm(dim=1) / exact.logits.norm(dim=1)


def check(ours, run):
    """16-bit floats round, so the measure is how far the reference itself strays in them.

    In bf16 that is about 3%. A decode that loses 64 tokens of its context strays by up to 40%.
    """
    exact = run(backend="torch", dtype="float32")
    rounding = errors(run(backend="torch"), exact)
    assert rounding.max() < 0.2, "the reference in 16 bits is far from the reference in fp32"
    for name, pick in ("worst", torch.max), ("median", torch.median):
        error, allowed = pick(errors(ours, exact)), 2 * pick(rounding)
        assert error < allowed, f"the {name} row is off by {error:.2%}, and may be by {allowed:.2%}"
    assert ours.tokens == ours.expected_tokens, "the reference samples other tokens"


def test_graphs_and_every_kernel(run, replays):
    ours = run(backend="triton")
    assert len(replays) >= 3, "the decodes did not run as graphs"
    check(ours, run)


@pytest.mark.parametrize("part", PARTS)
def test_a_part(run, machine, monkeypatch, part):
    """Without graphs, and with the reference in place of the other kernels."""
    if part == NO_KERNEL:
        return check(run(backend="torch"), run)
    backend = load_backend("triton", torch.device(machine.device))
    for kernel, functions in KERNELS.items():
        if part not in (kernel, WITHOUT_GRAPHS):
            for name in functions:
                monkeypatch.setattr(backend, name, getattr(reference, name))
    check(run(backend="triton", enforce_eager=True), run)
