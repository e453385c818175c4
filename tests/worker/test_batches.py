"""What each of the three batches holds, and what a step costs for features that nobody uses."""

import gc
import pickle
import sys
from collections import Counter
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
import torch

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.scheduler.request import Request
from tests import tiny

GRAMMAR = SamplingParams(
    structured_outputs=StructuredOutputsParams(regex="[a-z]{90}"), max_tokens=6
)


def reaches(root, kind):
    seen, todo = set(), [root]
    while todo:
        if id(item := todo.pop()) not in seen and not callable(item):
            if isinstance(item, kind):
                return True
            seen.add(id(item))
            todo += gc.get_referents(item)
    return False


@pytest.fixture
def steps(folder, adapters):
    llm, steps = tiny.engine(folder, enable_lora=True), []
    llm.engine.observer = lambda *batches: steps.append(batches)
    tiny.tokens(llm, [tiny.prompt(200), "b"], [tiny.greedy(6), GRAMMAR], [adapters[0], None])
    return steps


def test_each_batch_holds_only_its_own_kind_of_data(steps):
    for scheduled, crossed, forward, _ in steps:
        assert reaches(scheduled, Request) and not reaches(scheduled, torch.Tensor)
        assert not reaches(crossed, (Request, torch.Tensor))
        assert pickle.loads(pickle.dumps(crossed)) == crossed
        assert all(isinstance(value, torch.Tensor | int | None) for value in vars(forward).values())
        for batch in crossed, forward:
            with pytest.raises(FrozenInstanceError):
                batch.anything = 1


def test_fixed_data_crosses_once(steps):
    first, *later = (crossed for _, crossed, _, _ in steps)
    assert len(first.added) == 2 and len(first.new_adapters) == 1 and len(later) == 5
    for batch in later:
        assert not batch.added and not batch.new_adapters
        assert [len(tokens) for tokens in batch.new_token_ids] == [1, 1]


def calls_in_a_decode_step(llm, count=4, length=5, waiting=0):
    """How often each function is called, C functions too."""
    calls = Counter()

    def note(frame, event, function):
        if event in ("call", "c_call"):
            calls[Path(frame.f_code.co_filename).name, getattr(function, "__name__", "")] += 1

    for i in range(count + waiting):
        llm.engine.add_request(str(i), tiny.prompt(length, i), tiny.greedy(4))
    llm.engine.step(), llm.engine.step()
    gc.disable()
    sys.setprofile(note)
    try:
        llm.engine.step()
    finally:
        sys.setprofile(None)
        gc.enable()
    for i in range(count + waiting):
        llm.engine.abort_request(str(i))
    llm.engine.step()
    return calls


def test_grammars_and_adapters_cost_nothing_once_nobody_uses_them(folder, adapters):
    plain, equipped = tiny.engine(folder), tiny.engine(folder, enable_lora=True)
    tiny.tokens(equipped, "a", GRAMMAR, adapters[0])
    calls = calls_in_a_decode_step(equipped)
    assert calls == calls_in_a_decode_step(plain)
    assert not {"grammar.py", "lora.py", "adapter_slots.py", "ngram.py"} & {f for f, _ in calls}


def test_calls_do_not_grow_with_the_context_or_the_queue(folder):
    def count(**load):
        calls = calls_in_a_decode_step(tiny.engine(folder, max_num_seqs=4), **load)
        files = "scheduler.py", "schedule_batch.py", "block_pool.py", "input_batch.py", "gather.py"
        return sum(number for (file, _), number in calls.items() if file in files)

    assert 0 < count(waiting=1) == count(waiting=300, length=5 + 96)
