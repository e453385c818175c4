"""The model folders that people bring: each either loads right, or is refused by name."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def edit_tensors(folder, **changes):
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in (load_file(path) | changes).items() if t is not None}
    save_file(tensors, path, {"format": "pt"})


def test_shards_and_a_missing_one(tmp_path):
    folder = tiny.save_model(tmp_path, save={"max_shard_size": "100KB"})
    tiny.assert_matches(tiny.engine(folder), tiny.reference(folder), tiny.prompt(9))
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        tiny.engine(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside_its_folder(copy, absolute):
    outside = (copy / "model.safetensors").rename(copy.parent / "outside.safetensors")
    (copy / "model.safetensors.index.json").write_text("{}")
    target = str(outside) if absolute else "../outside.safetensors"
    tiny.edit_json(copy / "model.safetensors.index.json", weight_map={UP: target})
    with pytest.raises(ValueError, match="own folder"):
        tiny.engine(copy)


def test_tied_embeddings_with_and_without_lm_head(tmp_path, caplog):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=True)
    model = tiny.reference(folder)
    embedding = model.lm_head.weight.detach().clone()
    for changes in {"lm_head.weight": embedding}, {"model.embed_tokens.weight": None}:
        edit_tensors(folder, **changes)
        llm = tiny.engine(folder)
        tiny.assert_matches(llm, model, tiny.prompt(9))
    edit_tensors(folder, **{"model.embed_tokens.weight": embedding + 1})
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        llm.reload_weights(load_file(folder / "model.safetensors"))
    model.model.embed_tokens.weight = torch.nn.Parameter(embedding + 1)
    tiny.assert_matches(tiny.engine(folder), model, tiny.prompt(9))
    assert "they differ" in caplog.text


@pytest.mark.parametrize(
    "name, tensor",
    [
        (UP, None),
        (UP, torch.zeros(3, 64)),
        (UP + "_scale", torch.ones(1)),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(16)),
        ("lm_head.bias", torch.ones(tiny.VOCAB)),
        (UP, torch.ones(90, 64).char()),
    ],
)
def test_a_bad_tensor_is_named(copy, name, tensor):
    edit_tensors(copy, **{name: tensor})
    with pytest.raises((ValueError, TypeError), match=name):
        tiny.engine(copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_cut_off_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-50])
    with pytest.raises(ValueError, match=name):
        tiny.engine(copy)


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"model_max_length": "8k"}, "model_max_length"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_named(copy, changes, named):
    tiny.edit_json(copy / "config.json", **changes)
    with pytest.raises((ValueError, TypeError), match=named):
        tiny.engine(copy)


def test_the_length_is_cut_to_a_sliding_window(copy):
    tiny.edit_json(copy / "config.json", model_type="mistral", sliding_window=32)
    assert len(tiny.tokens(tiny.engine(copy), [tiny.prompt(10)], tiny.greedy(None))[0]) == 22
    with pytest.raises(ValueError, match="sliding window.* 32"):
        tiny.engine(copy, max_model_len=33)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_a_tied_model_that_automodel_saved(tmp_path, family):
    model = tiny.reference(tiny.save_model(tmp_path, family, tie_word_embeddings=True))
    model.model.save_pretrained(tmp_path)
    assert "embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    tiny.assert_matches(tiny.engine(tmp_path), tiny.reference(tmp_path), tiny.prompt(9), count=2)


def test_a_model_whose_layers_were_compiled_one_by_one(copy, folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace(".0.", ".0._orig_mod."): tensor for name, tensor in tensors.items()}
    save_file(renamed, copy / "model.safetensors")
    tiny.assert_matches(tiny.engine(copy), tiny.reference(folder), tiny.prompt(9), count=2)


@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.", "module.", "pretrained_model."])
def test_a_model_that_was_saved_inside_a_wrapper(copy, folder, prefix):
    tensors = load_file(folder / "model.safetensors")
    save_file({prefix + name: t for name, t in tensors.items()}, copy / "model.safetensors")
    tiny.assert_matches(tiny.engine(copy), tiny.reference(folder), tiny.prompt(9), count=2)


@pytest.mark.parametrize("name", ["v_head.summary.weight", "score.weight", "model.position_ids"])
def test_another_head_is_left_out_with_a_warning(copy, caplog, name):
    edit_tensors(copy, **{name: torch.ones(1, 64).long()})
    tiny.assert_matches(tiny.engine(copy), tiny.reference(copy), tiny.prompt(9), count=2)
    assert f"does not use 1 tensor(s), '{name.removeprefix('model.')}'" in caplog.text


def test_so_are_the_layers_that_the_config_has_cut_off(copy, caplog):
    tiny.edit_json(copy / "config.json", num_hidden_layers=1)
    tiny.assert_matches(tiny.engine(copy), tiny.reference(copy), tiny.prompt(9), count=2)
    assert "does not use 9 tensor(s)" in caplog.text


LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "rope_theta": 1e4}
LLAMA3 = {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
WINDOW = {"sliding_window": 32, "use_sliding_window": True}


@pytest.mark.parametrize(
    "family, changes, context",
    [
        ("llama", LINEAR, 256),
        ("llama", LLAMA3, 64),
        ("mistral", LINEAR | {"sliding_window": 100}, 100),
        ("mistral", {"sliding_window": None}, 64),
        ("ministral", {"sliding_window": 32, "layer_types": ["full_attention"] * 2}, 64),
        ("qwen2", WINDOW | {"max_window_layers": 2, "layer_types": None}, 64),
        ("qwen2", WINDOW | {"max_window_layers": 1, "layer_types": None}, 32),
        ("qwen3", WINDOW | {"layer_types": ["full_attention"] * 2}, 64),
        ("qwen3", WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}, 32),
    ],
)
def test_the_context_is_as_long_as_the_model_computes_rightly(tmp_path, family, changes, context):
    folder = tiny.save_model(tmp_path, family, max_position_embeddings=64)
    tiny.edit_json(folder / "config.json", **changes)
    llm = tiny.engine(folder, max_model_len=-1)
    assert llm.engine.worker.max_model_len == context
    tiny.assert_matches(llm, tiny.reference(folder), tiny.prompt(context - 2), count=2)


def test_model_max_length_lets_the_context_be_raised(copy):
    tiny.edit_json(copy / "config.json", model_max_length=600)
    assert tiny.engine(copy).engine.worker.max_model_len == 512
    assert tiny.engine(copy, max_model_len=600).engine.worker.max_model_len == 600
    with pytest.raises(ValueError, match="600"):
        tiny.engine(copy, max_model_len=601)


def test_a_tiny_projection_before_a_huge_one(copy):
    model = tiny.reference(copy)
    for name, weight in model.named_parameters():
        scale = 2**-22 if "v_proj" in name else 2**22 if "o_proj" in name else 1
        weight.data = weight.data.bfloat16().float() * scale
    model.save_pretrained(copy)
    tiny.assert_matches(tiny.engine(copy, backend="numba"), model, tiny.prompt(9))


def test_nothing_is_unpickled_or_executed(copy):
    class Trap:
        def __reduce__(self):
            return open, (str(copy / "ran"), "w")

    (copy / "model.safetensors").unlink()
    (copy / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    (copy / "model.gguf").write_bytes(b"GGUF")
    (copy / "custom.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    tiny.edit_json(copy / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    with pytest.raises(FileNotFoundError, match="not .bin or GGUF"):
        tiny.engine(copy)
    (copy / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="config.json"):
        tiny.engine(copy)
    assert not (copy / "ran").exists()


def test_files_that_were_saved_with_a_bom(copy, folder):
    for path in copy.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    runs = [tiny.samples(tiny.engine(f), ["hello"], tiny.greedy()) for f in (copy, folder)]
    assert runs[0] == runs[1]


def test_dummy_weights_need_only_a_config(tmp_path):
    llm = tiny.engine(tiny.save_config(tmp_path), load_format="dummy")
    (sample,) = tiny.samples(llm, {"prompt_token_ids": [5, 6]}, tiny.greedy(4, logprobs=0))
    assert len(sample.token_ids) == 4 and sample.text == "" and -30 < sample.cumulative_logprob < 0
    for prompt, params in ("text", None), ([5], tiny.greedy(stop="x")):
        with pytest.raises(ValueError, match="no tokenizer.json"):
            llm.generate(prompt, params)


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        tiny.engine(tmp_path / "absent")
