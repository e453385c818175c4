"""Messages as clients write them, and tokenizers as transformers saves them."""

import copy

import pytest
import torch

from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.refusals import BadInput, BadValue
from tests import tiny

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.content }}"
    "{% if 'tool_calls' in m %}!{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endif %}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "open"}}]
BILLING = "x-anthropic-billing-header: cch=1\nHi"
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
        ({"role": "assistant", "content": None}, "[]>"),
        ({"role": "assistant"}, "[]>"),
        ({"role": "assistant", "content": "", "finish_reason": "length"}, "[]>"),
        ({"role": "assistant", "content": None, "refusal": "No."}, "[No.]>"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "[No.]>"),
        ({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}, "[Hm]>"),
        ({"role": "assistant", "content": "Well.", "refusal": "No."}, "[Well.\nNo.]>"),
        ({"role": "user", "content": "Hi", "id": "m1", "name": "Al", "images": []}, "[Hi]>"),
        ({"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, "[Hi]>"),
        ({"role": "user", "content": ("a", "", {"type": "text", "text": None}, "b")}, "[a\nb]>"),
        ({"role": "system", "content": BILLING}, f"[{BILLING}]>"),
        ({"role": "assistant", "content": "a", "tool_calls": None}, "[a]>"),
        ({"role": "assistant", "content": "a", "tool_calls": []}, "[a]>"),
        ({"role": "user", "content": [{"type": "text", "text": "Hi"}]}, "[Hi]>"),
        ({"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}, "[a\nb]>"),
    ],
)
def test_messages_are_normalised(prompt_of, message, text):
    assert prompt_of([message]) == text


def test_the_openai_packages_own_objects(prompt_of):
    from openai.types.chat import ChatCompletionMessage

    calls = [{"id": "1", "type": "function", "function": {"name": "open", "arguments": '{"a": 1}'}}]
    said = ChatCompletionMessage(role="assistant", content="Hi")
    called = ChatCompletionMessage(role="assistant", tool_calls=calls)
    mixed = {"role": "assistant", "content": "", "tool_calls": called.tool_calls}
    assert prompt_of([said, called, mixed]) == '[Hi][!{"a": 1}][!{"a": 1}]>'


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_there_under_both_names(prompt_of, key):
    template = "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}"
    assert prompt_of([{"role": "assistant", "content": "", key: "Hm"}], template) == "Hm Hm"


def only(*roles):
    """A template that, like Qwen's, skips the roles that it does not know."""
    return f"{{% for m in messages if m.role in {list(roles)} %}}{{{{ m.role }}}}:{{{{ m.content | trim | tojson }}}} {{% endfor %}}"  # noqa: E501


def test_a_developer_is_the_system_unless_the_template_names_that_role(prompt_of):
    messages = [{"role": "system", "content": "A"}, *HI, {"role": "developer", "content": "B "}]
    assert prompt_of(messages, only("system", "user")) == 'system:"A\\n\\nB" user:"Hi" '
    expected = 'system:"A" user:"Hi" developer:"B" '
    assert prompt_of(messages, only("system", "user", "developer")) == expected


@pytest.mark.parametrize(
    "messages, options, cause",
    [
        (HI, {"tools": TOOLS}, "drops the tools"),
        (HI, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "drops the documents"),
        ([{"role": "human", "content": "Hi"}], {}, "drops message 1, of role 'human'"),
        ([{"role": "user", "content": "Hi", "images": ["a.png"]}], {}, "'images'"),
        ([{"role": "user", "content": "Translate", "input": "a"}], {}, "'input'"),
        ([{"role": "user", "content": [{"text": "Hi", "image": "a.png"}]}], {}, "Only text"),
        ([*HI, call("[1]")], {}, "JSON object"),
        ([*HI, {"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}], {}, "arguments"),
        ([*HI, {"role": "tool", "content": "Hi"}], {}, "drops message 2, of role 'tool'"),
        ([*HI, {"role": "User", "content": "Hi"}], {}, "drops message 2"),
        ([*HI, call("")], {}, "tool_calls"),
        ([*HI, call("{cut off")], {}, "arguments"),
        ([*HI, {"role": "assistant", "function_call": {"name": "f"}}], {}, "function_call"),
        ([*HI, {"role": "assistant", "text": "Ho"}], {}, "'text'"),
        ([{"role": "user", "content": None, "parts": ["Hi"]}], {}, "'parts'"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(prompt_of, messages, options, cause):
    with pytest.raises(BadValue, match=cause):
        prompt_of(messages, only("user", "assistant"), **options)


def test_a_template_that_loops_over_its_tools_is_checked_too(prompt_of):
    with pytest.raises(BadValue, match="drops message 1"):
        prompt_of(HI, "{% for tool in tools %}{{ tool }}{% endfor %}", tools=TOOLS)


def test_a_template_that_shows_only_one_call(prompt_of):
    template = "{{ messages[0].tool_calls[0].function.name }}"
    assert prompt_of([call("") | {"content": "\n\n"}], template) == "open"
    with pytest.raises(BadValue, match="all but the first"):
        prompt_of([call("") | {"tool_calls": call("")["tool_calls"] * 2}], template)


def test_a_key_that_the_template_knows_is_welcome(prompt_of):
    message = {"role": "assistant", "function_call": {"name": "f"}}
    assert prompt_of([message], "{{ messages[0].function_call.name }}") == "f"


def test_parts_that_come_from_an_iterator(folder):
    parts = iter([{"type": "text", "text": "cats"}])
    engine = tiny.engine(folder).engine
    expected = engine.render_chat([{"role": "user", "content": "cats"}])
    assert engine.render_chat([{"role": "user", "content": parts}]) == expected


def test_a_template_that_takes_only_parts_gets_parts(prompt_of):
    loop = "{% for part in m['content'] %}[{{ part.text }}]{% endfor %}"
    assert prompt_of(HI, "{% for m in messages %}" + loop + "{% endfor %}") == "[Hi]"


def test_what_a_template_uses_is_not_refused(prompt_of):
    messages = [*HI, call('{"a": 1}'), {"role": "tool", "content": "2"}]
    assert prompt_of(messages, tools=TOOLS).endswith('[Hi][!{"a": 1}][2]>')


@pytest.mark.parametrize("prompt", [HI, HI[0]], ids=["a list", "one"])
def test_messages_in_place_of_a_prompt(folder, prompt):
    llm = tiny.engine(folder)
    for method in llm.stream, llm.generate:
        with pytest.raises(TypeError, match="render_chat"):
            method(prompt)
    rendered = llm.engine.render_chat(HI, add_generation_prompt=True)
    (reply,) = llm.chat(HI, tiny.greedy())
    assert "".join(llm.stream(rendered, tiny.greedy())) == reply.outputs[0].text


def test_a_template_that_asks_for_none_gets_it(prompt_of):
    count = "{{ messages[0].tool_calls | length }}"
    assert prompt_of([call("")], "{{ messages[0].content is string }}" + count) == "False1"
    assert prompt_of([call("")], "{{ 'a' + messages[0].content }}" + count) == "a1"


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
        ([{"role": "user", "content": [{"image_url": "a.png"}]}], {}, "image_url"),
        ([{"role": "user", "content": [{"type": "text", "txet": "Hi"}]}], {}, "txet"),
        ([{"role": "tool", "content": [{"type": "tool_reference"}]}], {}, "tool_reference"),
        ([call("")], {"continue_final_message": True, "add_generation_prompt": False}, "cut off"),
        ([{"role": "assistant", "tool_calls": 5}], {}, "tool_calls"),
        ([{"role": "user", "contnet": "Hi"}], {}, "no content"),
        ([{"from": "human", "value": "Hi"}], {}, '"role": "user"'),
        ([{"role": "assistant", "tool_calls": [{"type": "custom"}]}], {}, "custom"),
    ],
)
def test_refusals(prompt_of, messages, options, error):
    with pytest.raises(BadInput, match=error):
        prompt_of(messages, **options)


@pytest.mark.parametrize("place", ["list", "folder"])
def test_tools_choose_the_template_for_them(tmp_path, place):
    shown = " {{ messages[0].content }} {{ (tools or []) | length }}"
    config = tiny.save_tokenizer(tmp_path) / "tokenizer_config.json"
    named = [{"name": name, "template": name + shown} for name in ("default", "tool_use")]
    tiny.edit_json(config, chat_template=named if place == "list" else named[:1])
    if place == "folder":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tool_use" + shown)
    render = Tokenizer(tmp_path).apply_chat_template
    texts = [render(HI, tokenize=False, tools=tools) for tools in (None, TOOLS)]
    assert texts == ["default Hi 0", "tool_use Hi 1"]


def test_a_token_that_only_the_settings_declare(tmp_path):
    size = Tokenizer(tiny.save_tokenizer(tmp_path)).backend.get_vocab_size()
    declared = {str(size): {"content": "<eot>", "special": True, "normalized": False}}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("<eot>", add_special_tokens=False) == [size]
    assert tokenizer.batch_decode(torch.tensor([[size], [tiny.EOS]])) == ["<eot>", "</s>"]
    assert tokenizer.batch_decode([size], skip_special_tokens=True) == [""]
