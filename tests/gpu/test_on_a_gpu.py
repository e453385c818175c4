"""What only a GPU can show. Needs no network and no model files."""

import pytest
import torch

from nanoserve import LLM, SamplingParams
from nanoserve.runner.cuda_graphs import DecodeGraphs
from tests import tiny

pytestmark = [pytest.mark.gpu, tiny.needs_gpu]
PROMPTS = [tiny.prompt(5 + 17 * i, i) for i in range(12)]
PARAMS = [tiny.greedy(4 + 2 * i) for i in range(12)]  # the batch shrinks through every bucket
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def logits(folder, lora=None, **options):
    options = {
        "device": "cuda",
        "dtype": "float32",
        "num_kv_blocks": 200,
        "max_num_seqs": 12,
    } | options
    with tiny.engine(folder, enable_lora=lora is not None, **options) as llm:
        seen = tiny.record_logits(llm)
        tiny.tokens(llm, PROMPTS, PARAMS, lora)
    return torch.cat(seen)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.fixture
def dummy(tmp_path):
    return tiny.save_config(tmp_path, **tiny.QWEN3_06B | {"num_hidden_layers": 4})


def test_graphs_equal_eager_and_the_cpu(tmp_path, monkeypatch):
    folder, replays, replay = tiny.save_config(tmp_path), [], DecodeGraphs.replay
    monkeypatch.setattr(DecodeGraphs, "replay", lambda *args: replays.append(1) or replay(*args))
    with_graphs = logits(folder, load_format="dummy")
    assert len(replays) >= 20
    for options in {"enforce_eager": True}, {"backend": "torch"}, {"device": "cpu"}:
        assert_same(with_graphs, logits(folder, load_format="dummy", **options))


def test_adapters_in_graphs_and_drafts(request):
    pytest.importorskip("peft")
    folder, loras = (
        request.getfixturevalue("folder"),
        [None, *request.getfixturevalue("adapters")] * 3,
    )
    for options in {}, {"speculative_config": tiny.DRAFTS}:
        options["max_num_batched_tokens"] = 512
        assert_same(
            logits(folder, loras, **options), logits(folder, loras, device="cpu", **options)
        )


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_logits_against_transformers(tmp_path, family):
    pytest.importorskip("transformers")
    folder = tiny.save_model(tmp_path, family)
    with tiny.engine(folder, device="cuda", dtype="float32", num_kv_blocks=20) as llm:
        tiny.assert_matches(llm, tiny.reference(folder), tiny.prompt(100), tolerance=2e-4)
    with tiny.engine(folder, device="cuda", num_kv_blocks=20) as llm, torch.no_grad():
        seen, dtype = tiny.record_logits(llm), llm.engine.worker.runner.dtype
        ids = torch.tensor([PROMPTS[5] + tiny.tokens(llm, PROMPTS[5], tiny.greedy(8))[0][:-1]])
        exact = tiny.reference(folder)(ids).logits[0, -8:]
        theirs = tiny.reference(folder).to("cuda", dtype)(ids.cuda()).logits[0, -8:].cpu()
    # In half precision, our error is no worse than twice that of transformers.
    assert (torch.cat(seen) - exact).abs().mean() < 2 * (theirs - exact).abs().mean()


def test_the_worst_load_needs_no_more_memory_than_warm_up_left(dummy):
    with LLM(dummy, load_format="dummy", max_model_len=512, speculative_config=tiny.DRAFTS) as llm:
        torch.cuda.reset_peak_memory_stats()
        options = {
            "top_k": 50,
            "top_p": 0.9,
            "logprobs": 20,
            "presence_penalty": -2,
            "max_tokens": 12,
        }
        prompts = [tiny.prompt(20, i) * 10 for i in range(300)]
        tiny.tokens(llm, prompts, SamplingParams(logit_bias={7: 30}, **options))
        assert llm.stats().accepted_draft_tokens
        assert torch.cuda.max_memory_reserved() <= 0.9 * torch.cuda.mem_get_info()[1]


def test_sleep_gives_everything_back_fifty_times(dummy):
    torch.cuda.empty_cache()
    before, asleep = torch.cuda.memory_reserved(), []
    with LLM(dummy, load_format="dummy", max_num_seqs=4, gpu_memory_utilization=0.3) as llm:
        expected = tiny.tokens(llm, PROMPTS[0], PARAMS[0])
        for _ in range(50):
            awake = torch.cuda.memory_reserved() - before
            llm.sleep()
            asleep.append(torch.cuda.memory_reserved() - before)
            assert asleep[-1] < 0.05 * awake
            llm.wake_up()
            assert tiny.tokens(llm, PROMPTS[0], PARAMS[0]) == expected
        assert asleep[-1] <= asleep[0]
        llm.sleep(level=2), llm.wake_up(), llm.reload_weights()
        assert tiny.tokens(llm, PROMPTS[0], PARAMS[0]) == expected


@needs_two
@pytest.mark.parametrize("options", [{"device": "cuda:1"}, {"tensor_parallel_size": 2}], ids=str)
def test_a_second_gpu(tmp_path, options):
    folder = tiny.save_config(tmp_path)
    assert_same(logits(folder, load_format="dummy", **options), logits(folder, load_format="dummy"))
