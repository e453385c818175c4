"""Adapters: against peft, in mixed batches, in scarce slots, and as people save them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve import LoRARequest
from tests import tiny

PROMPT, GREEDY = tiny.prompt(40), tiny.greedy()


def with_peft(folder, lora):
    from peft import PeftModel

    return PeftModel.from_pretrained(tiny.reference(folder), lora.lora_path).eval()


def test_against_peft_while_adapters_take_turns_in_one_slot(folder, adapters):
    llm = tiny.engine(folder, enable_lora=True, max_loras=1)
    for lora in adapters:
        tiny.assert_matches(llm, with_peft(folder, lora), PROMPT, lora=lora)
    tiny.assert_matches(llm, tiny.reference(folder), PROMPT)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.0.mlp.up_proj": 40}},
    ],
)
def test_options_that_change_the_scale_are_honoured(folder, tmp_path, options):
    lora = tiny.save_adapter(folder, tmp_path, 5, target_modules="all-linear", **options)
    tiny.assert_matches(
        tiny.engine(folder, enable_lora=True), with_peft(folder, lora), PROMPT, 4, lora
    )


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [4]},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "OLoRA"},
        {"layer_replication": [[0, 2], [0, 2]]},
        {"lora_alpha": "12"},
    ],
    ids=str,
)
def test_other_options_are_refused_by_name(folder, adapters, tmp_path, option):
    copy = shutil.copytree(adapters[0].lora_path, tmp_path / "copy")
    tiny.edit_json(copy / "adapter_config.json", **option)
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        tiny.tokens(
            tiny.engine(folder, enable_lora=True), PROMPT, GREEDY, LoRARequest("a", 1, copy)
        )


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("model.layers.0.self_attn.q_proj", torch.zeros(4, 65), "wrong shape"),
        ("model.layers.0.self_attn.q_proj", torch.full((4, 64), torch.nan), "not finite"),
        ("model.layers.7.self_attn.q_proj", torch.zeros(4, 64), "layers.7"),
        ("lm_head", torch.zeros(4, 64), "lm_head"),
    ],
)
def test_bad_tensors_are_refused(folder, adapters, tmp_path, name, tensor, message):
    copy = shutil.copytree(adapters[0].lora_path, tmp_path / "copy")
    tensors = load_file(f"{adapters[0].lora_path}/adapter_model.safetensors")
    tensors[f"base_model.model.{name}.lora_A.weight"] = tensor
    save_file(tensors, copy / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        tiny.tokens(
            tiny.engine(folder, enable_lora=True), PROMPT, GREEDY, LoRARequest("a", 1, copy)
        )


@pytest.mark.parametrize("tied", [False, True])
def test_saved_embeddings_are_accepted_only_unchanged(tmp_path, tied):
    from peft import LoraConfig, get_peft_model

    folder = tiny.save_model(tmp_path, tie_word_embeddings=tied)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights="orthogonal")
    model = get_peft_model(tiny.reference(folder), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1)  # as training would
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    llm, lora = tiny.engine(folder, enable_lora=True), LoRARequest("a", 1, tmp_path / "adapter")
    tiny.assert_matches(llm, with_peft(folder, lora), PROMPT, 4, lora)
    model.get_input_embeddings().weight.data[5] += 1
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with pytest.raises(ValueError, match="changes (model.embed_tokens|lm_head)"):
        tiny.tokens(llm, PROMPT, GREEDY, lora)


@pytest.mark.parametrize(
    "option",
    [
        {"unsloth_training_method": "lora"},
        {"bias": "all"},  # on a model without biases
        {"fan_in_fan_out": True},  # PEFT turns it off for a linear layer
        {"init_lora_weights": "Gaussian", "lora_dropout": 0.1},
        {"loftq_config": {"loftq_bits": 4}},  # it counts only with that initialisation
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_options_that_change_nothing(folder, adapters, tmp_path, option):
    lora = LoRARequest("a", 1, shutil.copytree(adapters[0].lora_path, tmp_path / "copy"))
    tiny.edit_json(lora.lora_path / "adapter_config.json", **option)
    llm = tiny.engine(folder, enable_lora=True)
    tiny.assert_matches(llm, with_peft(folder, lora), PROMPT, 2, lora)


@pytest.mark.parametrize("name", ["lora_velora_embed", "lora_monteclora_sampler.std_prior"])
def test_tensors_that_only_training_uses(folder, adapters, tmp_path, name):
    lora = LoRARequest("a", 1, shutil.copytree(adapters[0].lora_path, tmp_path / "copy"))
    tensors = load_file(f"{adapters[0].lora_path}/adapter_model.safetensors")
    tensors[f"base_model.model.model.layers.0.self_attn.q_proj.{name}"] = torch.ones(3)
    save_file(tensors, lora.lora_path / "adapter_model.safetensors")
    llm = tiny.engine(folder, enable_lora=True)
    tiny.assert_matches(llm, with_peft(folder, adapters[0]), PROMPT, 2, lora)


@pytest.mark.parametrize(
    "old, new",
    [
        ("base_model.model.", ""),
        ("base_model.model.model.", "base_model.model."),
        ("base_model.", "_orig_mod.base_model."),
        (".weight", ".default.weight"),
    ],
)
def test_tensors_as_other_tools_name_them(folder, adapters, tmp_path, old, new):
    lora = LoRARequest("a", 1, shutil.copytree(adapters[0].lora_path, tmp_path / "copy"))
    tensors = load_file(f"{adapters[0].lora_path}/adapter_model.safetensors")
    renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(renamed, lora.lora_path / "adapter_model.safetensors")
    llm = tiny.engine(folder, enable_lora=True)
    tiny.assert_matches(llm, with_peft(folder, adapters[0]), PROMPT, 2, lora)


@pytest.mark.parametrize("option", [{"bias": "all"}, {"modules_to_save": ["lm_head", "norm"]}])
def test_other_saved_tensors_are_accepted_only_unchanged(tmp_path, option):
    folder = tiny.save_model(tmp_path, "qwen2")
    lora = tiny.save_adapter(folder, tmp_path / "a", 1, target_modules=["q_proj"], **option)
    llm, model = tiny.engine(folder, enable_lora=True), with_peft(folder, lora)
    tiny.assert_matches(llm, model, PROMPT, 2, lora)
    for weight in model.parameters():
        weight.data += 0.1  # as training would
    model.save_pretrained(lora.lora_path)
    with pytest.raises(ValueError, match=next(iter(option))):
        tiny.tokens(llm, PROMPT, GREEDY, lora)


def test_a_stream_takes_an_adapter(folder, adapters):
    llm = tiny.engine(folder, enable_lora=True)
    plain, adapted = tiny.samples(llm, [PROMPT] * 2, GREEDY, [None, adapters[0]])
    assert (
        "".join(llm.stream(PROMPT, GREEDY, lora_request=adapters[0])) == adapted.text != plain.text
    )


def test_the_engine_must_have_room_for_it(folder, adapters):
    for options, message in (
        ({}, "enable_lora"),
        ({"enable_lora": True, "max_lora_rank": 8}, "rank 16"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny.tokens(tiny.engine(folder, **options), PROMPT, GREEDY, adapters[1])


def test_an_adapter_is_known_by_its_content_not_its_name_or_path(folder, adapters, solo, tmp_path):
    llm, same_name = tiny.engine(folder, enable_lora=True), LoRARequest("A", 1, tmp_path)
    outputs = tiny.tokens(llm, PROMPT, GREEDY)
    for lora in adapters[0], adapters[2]:
        shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
        outputs += tiny.tokens(llm, PROMPT, GREEDY, same_name)
    assert outputs == [solo(PROMPT, GREEDY, lora) for lora in (None, adapters[0], adapters[2])]
    assert len(set(map(tuple, outputs))) == 3 and llm.stats().cached_tokens == 0
    assert llm.generate(PROMPT, GREEDY, lora_request=adapters[0])[0].num_cached_tokens == 32


def test_a_mixed_batch_with_too_few_slots_and_blocks_and_a_sleep(folder, adapters, solo):
    options = {"max_num_batched_tokens": 24, "num_kv_blocks": 10, "speculative_config": tiny.DRAFTS}
    llm = tiny.engine(folder, enable_lora=True, max_loras=2, **options)
    loras, params = [None, *adapters] * 2, tiny.greedy(40)
    for i, lora in enumerate(loras):
        llm.engine.add_request(str(i), PROMPT, params, lora_request=lora)
    for _ in range(30):
        llm.engine.step()
        assert len({r.adapter for r in llm.engine.scheduler.running.values()} - {None}) <= 2
    llm.sleep(), llm.wake_up()
    outputs = tiny.drain(llm)
    assert len(outputs) >= 7 and llm.stats().draft_tokens
    for i, output in outputs.items():
        assert output.outputs[0].token_ids == solo(PROMPT, params, loras[int(i)])


def test_the_least_recently_used_adapter_is_evicted(folder, adapters):
    llm, loads = tiny.engine(folder, enable_lora=True, max_loras=2), []
    llm.engine.observer = lambda _, batch, *rest: loads.append(len(batch.new_adapters))
    for index in 0, 1, 0, 2, 0, 1:
        tiny.tokens(llm, PROMPT, tiny.greedy(1), adapters[index])
    assert loads == [1, 1, 0, 1, 0, 1]
