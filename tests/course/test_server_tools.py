"""An agent's requests, through the openai client, to a tiny model with a template in Qwen's style.

The model is random. Where it must choose a call by itself, `structured_outputs` spells its reply.
"""

import json
import shutil
from typing import Literal

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests import tiny
from tests.examples.test_server import CHAT, both_ways, schema_of, validate
from tests.examples.test_server_process import ENDLESS, serve_tiny, until
from tests.examples.test_tool_calls import (
    CLOSE,
    CONTINUE,
    DRAFT,
    END_THINK,
    OPEN,
    OPENS_THINKING,
    OSLO,
    OSLO_CALL,
    QWEN_STYLE,
    THINK,
    WEATHER,
    add_tags,
    named,
    only,
    strict,
    tool,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
QUESTION = [{"role": "user", "content": "Rain?"}]
OPEN_ID, CLOSE_ID, LESS_THAN_ID = 327, 328, 29


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(BaseModel):
    to: Place


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("agent")
    model = shutil.copytree(folder, scratch / "original")
    tiny.edit_json(model / "tokenizer_config.json", chat_template=QWEN_STYLE)
    add_tags(model, special=True)
    with serve_tiny(model, scratch, "--served-model-name", "tiny/qwen", "alias") as server:
        server.folder, server.model = server.model, "tiny/qwen"
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def thinker(folder, tmp_path_factory):
    """Its template opens the thinking, whose tags are special tokens. A call's tags are text."""
    scratch = tmp_path_factory.mktemp("thinker")
    model = shutil.copytree(folder, scratch / "original")
    tiny.edit_json(model / "tokenizer_config.json", chat_template=OPENS_THINKING)
    add_tags(model, special=True, texts=[THINK, END_THINK])
    with serve_tiny(model, scratch) as server:
        yield server


def thinking(text, **fields):
    """Fields that force this reply from the thinker."""
    literal = json.dumps(text).replace(THINK, '" <[327]> "').replace(END_THINK, '" <[328]> "')
    return {"extra_body": {"structured_outputs": {"grammar": f"start: {literal}"}} | fields}


def saying(text, tags_as_tokens=True):
    """Fields that force this reply."""
    literal = json.dumps(text)
    if tags_as_tokens:
        literal = literal.replace(OPEN, f'" <[{OPEN_ID}]> "').replace(CLOSE, f'" <[{CLOSE_ID}]> "')
    else:
        literal = literal.replace("<", f'" <[{LESS_THAN_ID}]> "')
    return {"extra_body": {"structured_outputs": {"grammar": f"start: {literal}"}}}


def choices(server, stream, messages=QUESTION, tools=(WEATHER,), **fields):
    """A stream is joined by the openai package, once each chunk has passed its types."""
    fields |= {"messages": messages, "tools": list(tools), "seed": 1}
    if not stream:
        reply = server.chat(**fields)
        validate(ChatCompletion, reply.to_dict())
        return reply.choices
    state = ChatCompletionStreamState()
    for chunk in server.chat(**fields, stream=True, stream_options={"include_usage": True}):
        validate(ChatCompletionChunk, chunk.to_dict())
        state.handle_chunk(chunk)
    assert state.current_completion_snapshot.usage.completion_tokens > 0
    return state.current_completion_snapshot.choices


def summary(choice):
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    return choice.message.content or "", calls, choice.finish_reason


def prompt_of(server, **fields):
    reply = server.chat(max_tokens=1, **fields)
    return "".join(
        entry["decoded_token"] for e in reply.prompt_logprobs[1:] for entry in e.values()
    )


@both_ways
@pytest.mark.parametrize("tags_as_tokens", [True, False])
def test_a_round_of_call_result_and_answer(server, stream, tags_as_tokens):
    (choice,) = choices(server, stream, **saying(f"Wait.\n{OSLO}\n{OSLO}", tags_as_tokens))
    assert summary(choice) == ("Wait.", [OSLO_CALL] * 2, "tool_calls")
    messages = [*QUESTION, choice.message]
    for call, result in zip(choice.message.tool_calls, ["Yes", "No"]):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert messages[-1]["tool_call_id"] != messages[-2]["tool_call_id"]
    (choice,) = choices(server, stream, messages, **saying("It may rain."))
    assert summary(choice) == ("It may rain.", [], "stop")

    fields = {"prompt_logprobs": 0, "chat_template_kwargs": {"enable_thinking": False}}
    prompt = prompt_of(server, messages=messages, tools=[WEATHER], extra_body=fields)
    assert json.dumps(WEATHER) in prompt
    assert prompt.endswith(f"{OSLO}\n{OSLO}\ntool: Yes\ntool: No\nassistant:<think></think>")


@both_ways
def test_a_broken_call_stays_in_the_content(server, stream):
    text = f'So {OPEN}\n{{"name": "weather", "arguments": {{city}}\n{CLOSE} there'
    assert summary(choices(server, stream, **saying(text))[0]) == (text, [], "stop")


@both_ways
def test_none_and_one_call_at_most(server, stream):
    two = saying(f"{OSLO}\n{OSLO}", tags_as_tokens=False)
    (choice,) = choices(server, stream, tool_choice="none", **two)
    assert summary(choice) == (f"{OSLO}\n{OSLO}", [], "stop")
    (choice,) = choices(server, stream, parallel_tool_calls=False, **two)
    assert summary(choice) == ("", [OSLO_CALL], "tool_calls")


@both_ways
@pytest.mark.parametrize("parallel", [True, False])
def test_a_call_in_the_thinking_is_no_call(server, stream, parallel):
    thought = f"{THINK}{DRAFT}{END_THINK}"
    (choice,) = choices(server, stream, parallel_tool_calls=parallel, **saying(thought + OSLO))
    assert summary(choice) == (thought, [OSLO_CALL], "tool_calls")


@both_ways
def test_thinking_that_the_prompt_opens_with_special_tokens(thinker, stream):
    reply = f"{DRAFT}{END_THINK}{OSLO}{THINK}{DRAFT}"
    (choice,) = choices(thinker, stream, **thinking(reply))
    assert summary(choice) == (DRAFT + DRAFT, [OSLO_CALL], "tool_calls")
    (choice,) = choices(thinker, stream, **thinking(reply, skip_special_tokens=False))
    assert choice.message.content == reply.replace(OSLO, "")
    closed = {"chat_template_kwargs": {"enable_thinking": False}}
    assert summary(choices(thinker, stream, **thinking(OSLO, **closed))[0])[1] == [OSLO_CALL]


def test_a_reasoning_effort_of_none_turns_the_thinking_off(thinker):
    fields = {"messages": QUESTION, "reasoning_effort": "none"}
    prompt = prompt_of(thinker, **fields, extra_body={"prompt_logprobs": 0})
    assert prompt.endswith(THINK + END_THINK)
    fields["messages"] = [*QUESTION, {"role": "assistant", "content": THINK}]
    status, message = thinker.refusal(CHAT, fields | CONTINUE)
    assert status == 400 and "has the model think" in message


def test_a_forced_call_is_no_thinking(thinker):
    (choice,) = choices(thinker, False, tools=[tool("time")], tool_choice=named("time"))
    assert summary(choice) == ("", [("time", "{}")], "stop")


@both_ways
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [strict(WEATHER)]},
        {"tools": [strict(WEATHER), tool("time")], "tool_choice": only("auto", "weather")},
    ],
    ids=["strict", "allowed_tools"],
)
def test_under_auto_a_strict_tool_keeps_to_its_schema(server, stream, fields):
    bias = {OPEN_ID: 5, CLOSE_ID: 5, tiny.EOS: 5}
    found = choices(server, stream, n=16, logit_bias=bias, max_tokens=2000, **fields)
    contents, calls, _ = zip(*map(summary, found))
    assert {call for each in calls for call in each} == {OSLO_CALL, ("weather", '{"city": "Lima"}')}
    assert [] in calls and any(contents) and OPEN not in "".join(contents)


def test_with_a_strict_tool_the_model_may_write_the_thinkings_special_tokens(thinker):
    fields = {"tools": [strict(WEATHER)], "max_tokens": 3, "logit_bias": {327: 100}}
    (choice,) = choices(thinker, False, **fields, extra_body={"skip_special_tokens": False})
    assert summary(choice) == (THINK * 3, [], "length")


@pytest.mark.parametrize(
    "field", [{"structured_outputs": {"regex": "a"}}, {"min_tokens": 1}, {"ignore_eos": True}]
)
def test_what_cannot_go_with_a_strict_tool(server, field):
    body = {"messages": QUESTION, "tools": [strict(WEATHER)]} | field
    status, message = server.refusal(CHAT, body)
    assert status == 400 and "strict" in message and f"Leave {next(iter(field))} out" in message


def test_no_allowed_tools_means_no_call(server):
    (choice,) = choices(server, False, tool_choice=only("auto"), **saying(OSLO, False))
    assert summary(choice) == (OSLO, [], "stop")


@both_ways
def test_required_calls_parse_in_every_sample(server, stream):
    tools = tool("travel", **Trip.model_json_schema()), {"function": {"name": "time"}}
    found = choices(server, stream, tools=tools, tool_choice="required", n=16, logprobs=True)
    names = set()
    for choice in found:
        content, calls, finish_reason = summary(choice)
        assert (content, finish_reason) == ("", "tool_calls")
        tokens = [entry.token for entry in choice.logprobs.content]
        assert tokens.count(OPEN) == tokens.count(CLOSE) == len(calls) > 0
        for name, arguments in calls:
            names.add(name)
            assert arguments == "{}" if name == "time" else Trip.model_validate_json(arguments)
    assert len(found) == 16 and names == {"travel", "time"}
    assert max(len(choice.message.tool_calls) for choice in found) > 1


@both_ways
def test_a_named_function_is_called_once(server, stream):
    tools = WEATHER, tool("time")
    for choice in choices(server, stream, tools=tools, tool_choice=named("time"), n=8):
        assert summary(choice) == ("", [("time", "{}")], "stop")


def test_the_clients_own_parser(server):
    tools = [openai.pydantic_function_tool(Trip)]
    fields = {"model": server.model, "messages": QUESTION, "tools": tools}
    (choice,) = server.client.chat.completions.parse(**fields, tool_choice=named("Trip")).choices
    assert choice.message.content is None
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Trip)


@both_ways
def test_a_call_that_is_cut_short_comes_as_content(server, stream):
    fields = {"tool_choice": "required", "max_tokens": 9}
    content, calls, finish_reason = summary(choices(server, stream, **fields)[0])
    assert (calls, finish_reason) == ([], "length")
    assert content.startswith(OPEN + '\n{"') and OSLO.startswith(content)


def test_with_a_response_format_the_model_calls_or_answers(server):
    found = choices(server, False, n=32, temperature=100, **schema_of({"const": 7}))
    kinds = {(content, bool(calls), reason) for content, calls, reason in map(summary, found)}
    assert kinds == {("7", False, "stop"), ("", True, "tool_calls")}


def test_served_model_names(server):
    assert [model.id for model in server.client.models.list()] == ["tiny/qwen", "alias"]
    assert server.client.models.retrieve("tiny/qwen").id == "tiny/qwen"
    assert server.client.completions.create(model="alias", prompt="a").model == "tiny/qwen"
    with pytest.raises(openai.NotFoundError, match="tiny/qwen"):
        server.client.completions.create(model=server.folder, prompt="a")


RUINOUS = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
RUINOUS_TOOL = tool("f", properties={"a": RUINOUS}, required=["a"])
LONG_TEXT = {"type": "string", "pattern": "^[ab]{150}$"}
LATE_RUINOUS_TOOL = tool("f", properties={"a": LONG_TEXT, "b": RUINOUS}, required=["a", "b"])


@pytest.mark.parametrize(
    "fields, cause",
    [
        (schema_of(RUINOUS) | {"n": 512, "stream": True}, "counts of repeats"),
        ({"tools": [RUINOUS_TOOL], "tool_choice": "required"}, "counts of repeats"),
        # The engine's trial does not get this far into a reply.
        ({"tools": [LATE_RUINOUS_TOOL], "tool_choice": "required"}, "cut short: grammar failed"),
    ],
    ids=["response_format", "tool", "late in a tool"],
)
def test_a_ruinous_schema_gets_a_400_and_harms_nobody(server, fields, cause):
    with server.complete(**ENDLESS, stream=True) as bystander:
        next(bystander)
        status, message = server.refusal(CHAT, {"messages": QUESTION} | fields)
        assert status == 400 and cause in message
        until(lambda: server.health()["open_samples"] == 1)
        assert server.used_blocks() > 0
    server.assert_becomes_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_heavy_echo_comes_in_full(server, stream):
    """About 5 MB, so in several parts."""
    body = {"prompt": tiny.prompt(300), "echo": True, "logprobs": 20, "n": 32, "max_tokens": 0}
    status, text = server.ask("/v1/completions", body | {"stream": stream})
    assert status == 200 and len(text) > 3 * 2**20
    replies = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]] or [text]
    found = [choice for reply in replies for choice in json.loads(reply)["choices"]]
    assert [choice.pop("index") for choice in found] == list(range(32))
    assert found == [found[0]] * 32 and len(found[0]["logprobs"]["top_logprobs"]) == 300
