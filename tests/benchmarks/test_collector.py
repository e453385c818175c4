"""List reuse and gc.freeze(), end to end: the real engine loop, 256 requests, drafts on."""

import gc
import itertools
import time

import numpy as np
import pytest

from nanoserve import LLM
from nanoserve.worker.input_batch import InputBatch
from tests import tiny


def replace_drafts(batch, request_id, drafts):
    """The other arm: keep the scheduler's list, and drop the row's own."""
    batch.spec_token_ids[batch.row_of[request_id]] = drafts or []


def start(folder, reuse, freeze, steps):
    if not reuse:
        InputBatch.set_drafts = replace_drafts
    options = {"speculative_config": tiny.DRAFTS, "max_num_batched_tokens": 2048}
    engine = LLM(folder, device="cpu", load_format="dummy", freeze_gc=freeze, **options).engine
    pauses, began, names, running = [], [0], itertools.count(), 0

    def watch(phase, info):
        if phase == "stop":
            pauses[info["generation"]].append(1000 * (time.perf_counter() - began[0]))
        began[0] = time.perf_counter()

    def run():
        nonlocal running
        times, pauses[:] = [], [[], [], []]
        gc.callbacks.append(watch)
        for _ in range(steps):
            for _, name in zip(range(256 - running), names):  # requests come and go: rows condense
                params = tiny.greedy(40 + name % 80)
                engine.add_request(str(name), tiny.prompt(4, name) * 2, params)
            start, outputs = time.perf_counter(), engine.step()
            times.append(1000 * (time.perf_counter() - start))
            running = 256 - sum(output.finished for output in outputs)
            del outputs
        gc.callbacks.remove(watch)
        assert engine.stats().accepted_draft_tokens
        figures = {f"gen {g} runs": len(ms) for g, ms in enumerate(pauses)}
        figures |= {f"gen {g} ms": sum(ms) for g, ms in enumerate(pauses)}
        percentiles = np.percentile(times, [50, 99, 100]).tolist()
        return figures | dict(zip(["p50 ms", "p99 ms", "worst ms"], percentiles))

    return run


@pytest.mark.parametrize("reuse", [True, False], ids=["reuse", "replace"])
@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "unfrozen"])
def test_collector(measure, isolated, tmp_path, toy, request, reuse, freeze):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    run = isolated(start, tiny.save_config(tmp_path, **shape), reuse, freeze, 5 if toy else 1000)
    arm = request.node.callspec.id.replace("-", ", ")
    measure("collector: 1,000 steps", arm, run)
