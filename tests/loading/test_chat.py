"""Messages as clients write them, and tokenizers as transformers saves them."""

import copy

import pytest
import torch

from nanoserve.loading.tokenizer import Tokenizer
from tests import tiny

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.content }}"
    "{% if 'tool_calls' in m %}!{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endif %}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "open"}}]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def prompt_of(folder):
    llm = tiny.engine(folder)

    def prompt_of(messages, chat_template=TEMPLATE, **options):
        before = copy.deepcopy(messages)
        (result,) = llm.chat(messages, tiny.greedy(1), chat_template=chat_template, **options)
        assert messages == before
        return result.prompt

    return prompt_of


def call(arguments):
    calls = [{"function": {"name": "open", "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    "message, text",
    [
        (call('{"port": 3}'), '[!{"port": 3}]>'),
        (call({"port": 3}), '[!{"port": 3}]>'),
        (call(""), "[!{}]>"),
        (call("{cut off"), '[!"{cut off"]>'),
        ({"role": "assistant", "content": "a", "tool_calls": None}, "[a]>"),
        ({"role": "assistant", "content": "a", "tool_calls": []}, "[a]>"),
        ({"role": "user", "content": [{"type": "text", "text": "Hi"}]}, "[Hi]>"),
        ({"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}, "[a\nb]>"),
    ],
)
def test_messages_are_normalised(prompt_of, message, text):
    assert prompt_of([message]) == text


def test_a_template_that_asks_for_none_gets_it(prompt_of):
    assert prompt_of([call("")], "{{ messages[0].content is string }}") == "False"
    assert prompt_of([call("")], "{{ 'a' + messages[0].content }}") == "a"


@pytest.mark.parametrize("content", ["content", "content | trim"])
def test_continuing_the_last_message_as_transformers_does(folder, prompt_of, content):
    from transformers import PreTrainedTokenizerFast

    messages = [*HI, {"role": "assistant", "content": "Hi, I am "}]
    options = {"chat_template": TEMPLATE.replace("content", content), "tools": TOOLS}
    options |= {"continue_final_message": True, "add_generation_prompt": False}
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, tokenize=False, **options)
    assert prompt_of(messages, **options) == expected and "open" in expected


@pytest.mark.parametrize(
    "messages, options, error",
    [
        (HI, {"continue_final_message": True}, "add_generation_prompt=False"),
        (HI, {"chat_template": "template.jinja"}, "read it first"),
        (HI, {"tools": [print]}, "tools"),
        (HI, {"mm_processor_kwargs": {}}, "an option of vLLM's"),
        (HI, {"tool": []}, "Did you mean 'tools'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
    ],
)
def test_refusals(prompt_of, messages, options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        prompt_of(messages, **options)


@pytest.mark.parametrize("place", ["list", "folder"])
def test_tools_choose_the_template_for_them(tmp_path, place):
    config = tiny.save_tokenizer(tmp_path) / "tokenizer_config.json"
    named = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("default", "tool_use")]
    tiny.edit_json(config, chat_template=named if place == "list" else named[:1])
    if place == "folder":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tool_use")
    render = Tokenizer(tmp_path).apply_chat_template
    texts = [render(HI, tokenize=False, tools=tools) for tools in (None, TOOLS)]
    assert texts == ["default", "tool_use"]


def test_a_token_that_only_the_settings_declare(tmp_path):
    size = Tokenizer(tiny.save_tokenizer(tmp_path)).backend.get_vocab_size()
    declared = {str(size): {"content": "<eot>", "special": True, "normalized": False}}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("<eot>", add_special_tokens=False) == [size]
    assert tokenizer.batch_decode(torch.tensor([[size], [tiny.EOS]])) == ["<eot>", "</s>"]
    assert tokenizer.batch_decode([size], skip_special_tokens=True) == [""]
