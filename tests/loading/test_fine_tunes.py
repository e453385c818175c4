"""What a trainer leaves in a folder, made with transformers and peft as people make it."""

import shutil

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nanoserve import LoRARequest, StructuredOutputsParams
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.refusals import BadValue, MissingFile
from tests import tiny

END = "<|im_end|>"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def save_again(folder, target=None, **options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **options)
    tokenizer.save_pretrained(target or folder)
    return tokenizer


def test_the_tokenizers_eos_ends_a_reply_though_no_config_names_it(copy):
    end = save_again(copy, eos_token=END).eos_token_id
    llm = tiny.engine(copy)

    def reply(token=end, **options):
        params = tiny.greedy(8, **{"ignore_eos": False, "logit_bias": {token: 99}} | options)
        return tiny.samples(llm, "hello", params)[0]

    assert (reply().token_ids, reply().finish_reason) == ([end], "stop")
    assert reply(tiny.EOS).token_ids == [tiny.EOS]
    assert reply(min_tokens=3).token_ids.index(end) == 3
    assert reply(ignore_eos=True).token_ids == [end] * 8
    chosen = reply(structured_outputs=StructuredOutputsParams(regex="a+"))
    assert (chosen.text, chosen.token_ids[-1]) == ("a", end)


@pytest.mark.parametrize("bos", [[], [tiny.BOS]])
def test_a_prompt_gets_no_eos_that_its_text_lacks(copy, bos):
    save_again(copy, add_bos_token=bool(bos), add_eos_token=True)
    theirs = PreTrainedTokenizerFast.from_pretrained(copy)
    assert theirs.encode("hello")[-1] == tiny.EOS
    llm = tiny.engine(copy)
    for text in "hello", "hello</s>":
        (result,) = llm.generate(text, tiny.greedy(1))
        assert result.prompt_token_ids == bos + theirs.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"additional_special_tokens": ["<b>", "<a>"]},
        {"extra_special_tokens": ["<b>", "<a>"], "pad_token": "<pad>"},
        {"extra_special_tokens": {"image_token": "<a>"}},
        {"mask_token": "<a>", "pad_token": "<pad>", "unk_token": "<b>"},
        {"pad_token": "cats"},
    ],
    ids=str,
)
def test_settings_that_change_the_ids_are_honoured(copy, settings):
    tiny.edit_json(copy / "tokenizer_config.json", **settings)
    ours, theirs = Tokenizer(copy), PreTrainedTokenizerFast.from_pretrained(copy)
    text = "<a> hello<b></s><pad> cats"
    assert ours.encode(text) == theirs.encode(text)
    messages = [{"role": "user", "content": "Hi"}]
    expected = theirs.apply_chat_template(messages, return_dict=False)
    assert ours.apply_chat_template(messages) == expected


@pytest.mark.parametrize("how", ["named", "declared"])
def test_an_added_token_that_only_the_settings_make_special(copy, how):
    theirs = PreTrainedTokenizerFast.from_pretrained(copy)
    theirs.add_tokens([END])
    theirs.save_pretrained(copy)
    end = theirs.convert_tokens_to_ids(END)
    declared = {"added_tokens_decoder": {end: {"content": END, "special": True}}}
    settings = {"eos_token": END} if how == "named" else declared
    tiny.edit_json(copy / "tokenizer_config.json", **settings)
    ours = Tokenizer(copy)
    assert ours.encode(END, add_special_tokens=False) == [end]
    assert end not in ours.apply_chat_template([{"role": "user", "content": END}])


def test_a_template_that_is_not_utf_8(copy):
    (copy / "chat_template.jinja").write_text(tiny.TEMPLATE, encoding="utf-16")
    with pytest.raises(BadValue, match="not UTF-8"):
        Tokenizer(copy).apply_chat_template([{"role": "user", "content": "Hi"}])


def test_a_token_that_cannot_have_the_id_that_it_was_trained_with(copy):
    declared = {"329": {"content": END, "special": True}}
    tiny.edit_json(copy / "tokenizer_config.json", added_tokens_decoder=declared)
    with pytest.raises(BadValue, match="im_end.*token 329"):
        tiny.engine(copy)


@pytest.mark.parametrize("has_settings", [False, True])
def test_a_tokenizer_in_the_older_files_is_refused_and_the_advice_works(copy, has_settings):
    Tokenizer(copy).backend.model.save(str(copy))  # as vocab.json and merges.txt
    (copy / "tokenizer.json").unlink()
    settings = (copy / "tokenizer_config.json").rename(copy.parent / "settings.json")
    tiny.edit_json(settings, tokenizer_class="GPT2Tokenizer", unk_token="</s>")
    if has_settings:
        shutil.copy(settings, copy / "tokenizer_config.json")
    with pytest.raises(MissingFile, match="no tokenizer.json.*save_pretrained"):
        tiny.engine(copy)
    shutil.copy(settings, copy / "tokenizer_config.json")
    AutoTokenizer.from_pretrained(copy).save_pretrained(copy)
    assert tiny.samples(tiny.engine(copy), "hello", tiny.greedy())[0].text


@pytest.mark.parametrize("beside", [[], ["tokenizer.json"], ["tokenizer.json", "config.json"]])
def test_an_adapter_given_as_the_model(folder, adapters, tmp_path, beside):
    adapter = shutil.copytree(adapters[0].lora_path, tmp_path / "adapter")
    for name in beside:
        shutil.copy(folder / name, adapter)
    with pytest.raises(MissingFile, match=f"is an adapter.*{folder.name}.*--lora .*adapter"):
        tiny.engine(adapter)


def test_an_adapter_beside_the_weights_may_be_merged_already(copy, adapters, solo, caplog):
    shutil.copytree(adapters[0].lora_path, copy, dirs_exist_ok=True)
    llm = tiny.engine(copy, enable_lora=True)
    assert "also has an adapter" in caplog.text and "--lora" in caplog.text
    adapted = tiny.tokens(llm, "hello", tiny.greedy(), LoRARequest("a", 1, copy))
    assert adapted == [solo("hello", tiny.greedy(), adapters[0])]


@pytest.mark.parametrize(
    "changes, fits",
    [
        ({}, True),
        ({"pad_token": "</s>", "chat_template": "{# marked #}" + tiny.TEMPLATE}, True),
        ({"pad_token": "<pad>"}, True),
        ({"eos_token": END}, False),
        ({"extra_special_tokens": ["<think>"]}, False),
        ({"split_special_tokens": True}, False),
        ({"chat_template": "### Question: {{ messages[0].content }}"}, False),
    ],
)
def test_an_adapter_with_a_tokenizer_of_its_own(folder, adapters, tmp_path, solo, changes, fits):
    lora = LoRARequest("a", 1, shutil.copytree(adapters[0].lora_path, tmp_path / "adapter"))
    save_again(folder, lora.lora_path, **changes)
    if fits:
        assert solo("hello", tiny.greedy(), lora) == solo("hello", tiny.greedy(), adapters[0])
    else:
        with pytest.raises(BadValue, match="another chat template, EOS or added"):
            solo("hello", tiny.greedy(), lora)
