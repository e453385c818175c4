"""Logits and greedy tokens against transformers."""

import json

import pytest
import torch

from tests import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 24, "sliding_window": 100}),
    "ministral": ("ministral", {"layer_types": ["full_attention", "sliding_attention"]}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 0.01}),
}


@pytest.mark.parametrize(
    "backend", ["torch", "numba", pytest.param("triton", marks=tiny.needs_triton)]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tmp_path, name, backend):
    family, changes = FAMILIES[name]
    folder = tiny.save_model(tmp_path, family, **changes)
    device, count = ("cpu", 20) if backend != "triton" else (tiny.DEVICE, 3)
    llm = tiny.engine(folder, backend=backend, device=device, dtype="float32", num_kv_blocks=9)
    tiny.assert_matches(llm, tiny.reference(folder), tiny.prompt(18), count)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_in_both_spellings(tmp_path, key):
    folder = tiny.save_model(tmp_path, rope_parameters=LLAMA3 | {"rope_theta": 500000.0})
    model = tiny.reference(folder)
    if key == "rope_scaling":
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        config |= {"rope_theta": 500000.0, "rope_scaling": LLAMA3}
        (folder / "config.json").write_text(json.dumps(config))
    tiny.assert_matches(tiny.engine(folder), model, tiny.prompt(5), 200)


@pytest.mark.parametrize("dtype, tolerance", [("float16", 0.03), (torch.bfloat16, 0.25)])
def test_half_precision_on_a_cpu(folder, dtype, tolerance):
    logits = []
    for llm in tiny.engine(folder), tiny.engine(folder, dtype=dtype):
        logits.append(tiny.record_logits(llm))
        tiny.tokens(llm, [tiny.prompt(20)], tiny.greedy(3, logit_bias={7: 50}))
    assert 0 < (torch.cat(logits[0]) - torch.cat(logits[1])).abs().max() < tolerance


def test_the_real_model():
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Name three rivers in Europe. 你好"}]
    ids = AutoTokenizer.from_pretrained(tiny.SMOLLM2).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with tiny.engine(tiny.SMOLLM2) as llm:
        assert llm.chat(messages, tiny.greedy(1), use_tqdm=False)[0].prompt_token_ids == ids
        tiny.assert_matches(llm, tiny.reference(tiny.SMOLLM2), ids, 24, tolerance=5e-4)
