"""The defaults follow a GPU's size, and a context that is of no use is refused."""

import re
from contextlib import ExitStack

import pytest
import torch

from nanoserve import LLM, SamplingParams
from nanoserve.kernels.backend import load_backend
from tests import tiny
from tests.gpu.pretended import pretended_gpu

# A "6 GB" GPU offers a little less than that, and the desktop and CUDA itself take their part.
SIX_GB = {"total_mib": 5800, "others_mib": 700}
DISTILLED = tiny.QWEN25_15B | {"tie_word_embeddings": False, "max_position_embeddings": 131072}
MODELS = {
    "Qwen2.5-1.5B": tiny.QWEN25_15B,
    "DeepSeek-R1-Distill-Qwen-1.5B": DISTILLED,
    "Qwen3-1.7B": tiny.QWEN3_06B | {"hidden_size": 2048, "intermediate_size": 6144},
}
LARGE_STEPS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """start(gpu, shapes, **options) gives an engine on a pretended GPU."""
    pytest.importorskip("triton")
    if tiny.DEVICE == "cuda":
        pytest.skip("needs Triton's interpreter")
    from tests.kernels.triton_internals import intercept_launches

    load_backend("triton", torch.device("cpu"))
    intercept_launches(monkeypatch, lambda *launch: None)  # a kernel allocates nothing
    monkeypatch.delenv("TRITON_INTERPRET")
    with ExitStack() as stack:

        def start(gpu, shapes, **options):
            stack.enter_context(pretended_gpu(monkeypatch, **gpu))
            folder = tiny.save_config(tmp_path, **shapes)
            return stack.enter_context(LLM(folder, load_format="dummy", **options))

        yield start


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_a_small_model_starts_on_6_gb_and_survives_a_heavy_load(start, model):
    llm = start(SIX_GB, MODELS[model])
    assert llm.engine.worker.runner.graphs is not None
    assert llm.engine.worker.max_model_len >= 4096
    heavy = SamplingParams(top_p=0.9, logprobs=20, repetition_penalty=1.2, max_tokens=2)
    prompts = [tiny.prompt(4094), *(tiny.prompt(60, seed) for seed in range(1, 50))]
    assert [len(reply) for reply in tiny.tokens(llm, prompts, heavy)] == [2] * 50


@pytest.mark.slow
def test_with_large_steps_it_is_refused_and_the_error_says_what_took_the_memory(start):
    with pytest.raises(ValueError, match="too little for a request of 1,024 tokens") as refusal:
        start(SIX_GB, DISTILLED, **LARGE_STEPS)
    message = str(refusal.value)
    rows = re.findall(r"(?m)^  (\D+?) +([\d,.]+) MiB", message)
    sizes = {name: float(size.replace(",", "")) for name, size in rows}
    assert 3350 < sizes["weights"] < 3450
    assert sizes["logits and sampler"] > 3 * 256 * 151936 * 4 / 2**20
    assert sizes["activations"] > 8192 * 2 * 8960 * 2 / 2**20
    assert "free some memory" in message and "other programs hold 700 MiB" in message
    assert "gpu_memory_utilization" not in message and "-1" not in message  # neither would help
    assert re.search(
        "max_num_batched_tokens shrinks the activations.*max_num_seqs the logits", message
    )


@pytest.mark.parametrize(
    "total_mib, options, step",
    [
        (5800, {}, (32, 2048)),
        (8192, {}, (32, 2048)),
        (8192, {"backend": "torch"}, (32, 512)),
        (8192, {"max_num_seqs": 256}, (256, 2048)),
        (8192, {"max_num_batched_tokens": 8192}, (32, 8192)),
        (9900, {}, (256, 8192)),
        (81559, {}, (256, 8192)),
    ],
    ids=str,
)
def test_only_a_small_gpu_gets_smaller_steps_and_the_users_choice_counts(
    start, total_mib, options, step
):
    options = {"enforce_eager": True, "num_kv_blocks": 9} | options
    llm = start({"total_mib": total_mib}, {"num_hidden_layers": 1}, **options)
    assert (llm.engine.worker.max_num_seqs, llm.engine.config.token_budget) == step


def test_a_cpu_keeps_its_steps(folder):
    engine = LLM(folder, device="cpu").engine
    assert (engine.worker.max_num_seqs, engine.config.token_budget) == (256, 512)


@pytest.fixture
def with_room_for(tmp_path, monkeypatch):
    """An engine on the CPU, whose memory is enough for a cache of so many tokens."""

    def with_room_for(num_tokens, context=8192, **options):
        monkeypatch.setattr("nanoserve.worker.memory.peak_of", lambda work, device: 0)
        folder = tiny.save_config(tmp_path, max_position_embeddings=context)
        share = num_tokens * 512 / 2**32  # a token takes 512 bytes, of the 4 GiB
        return tiny.engine(folder, load_format="dummy", gpu_memory_utilization=share, **options)

    return with_room_for


@pytest.mark.parametrize("num_tokens", [16, 64, 1008])
def test_a_short_context_that_nobody_chose_is_refused(with_room_for, num_tokens):
    told = rf"(?s)= {num_tokens:,} tokens.*Raise gpu_memory_utilization.*set it to -1"
    with pytest.raises(ValueError, match=told):
        with_room_for(num_tokens)


@pytest.mark.parametrize(
    "num_tokens, options, context",
    [
        (1024, {}, 1024),
        (64, {"max_model_len": -1}, 64),
        (64, {"max_model_len": 50}, 50),
        (64, {"num_kv_blocks": 2}, 32),
        (64, {"context": 64}, 64),
    ],
    ids=str,
)
def test_a_context_that_is_useful_or_chosen_or_the_models_own(
    with_room_for, num_tokens, options, context
):
    assert with_room_for(num_tokens, **options).engine.worker.max_model_len == context
