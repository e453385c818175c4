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


@pytest.mark.parametrize("error", [PermissionError("403: gated"), ConnectionError("no route")])
def test_a_gated_or_unreachable_model(monkeypatch, error):
    def refuse(*args, **options):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(FileNotFoundError, match=f"some/model.*hf auth login.*{error}"):
        tiny.engine("some/model")


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        tiny.engine(tmp_path / "absent")
