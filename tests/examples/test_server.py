"""The server's own process, driven by the openai client, against the offline API."""

import asyncio
import json
from contextlib import closing
from itertools import accumulate

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from nanoserve import SamplingParams, StructuredOutputsParams
from tests import tiny
from tests.examples.test_server_process import CONTEXT, ENDLESS, serve_tiny, until
from tests.examples.test_tool_calls import WEATHER, named, strict, tool

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = "the quick 你好 é🙂 fox\n\ndata: [DONE]\u2028"
MESSAGES = [{"role": "system", "content": "cats"}, {"role": "user", "content": PROMPT}]
SCHEMA = {
    "type": "object",
    "properties": {"age": {"enum": [1, 2]}},
    "required": ["age"],
    "additionalProperties": False,
}
FORCED = {"tools": [WEATHER], "tool_choice": "required"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with serve_tiny(folder, tmp_path_factory.mktemp("server")) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def llm(folder):
    with tiny.engine(folder) as llm:
        yield llm


def offline(llm, path, **options):
    run, given = (llm.chat, MESSAGES) if path == CHAT else (llm.generate, PROMPT)
    return run(given, SamplingParams(**options), use_tqdm=False)[0]


def validate(kind, reply):
    """Strictly, but for two nulls in a text completion that the package's types have no room for:
    the finish_reason of a chunk that is not the last, and the scores of a prompt's first token."""
    reply = json.loads(json.dumps(reply, allow_nan=False))
    for choice in reply["choices"] if kind is Completion else ():
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        logprobs = choice["logprobs"]
        if logprobs and logprobs["token_logprobs"][0] is None:
            assert logprobs["top_logprobs"].pop(0) is logprobs["token_logprobs"].pop(0) is None
    kind.model_validate(reply, strict=True, extra="forbid")


def ask(server, path, stream, **fields):
    """The choices and the usage. A stream is joined into the form of a whole reply."""
    create, kind, given = server.complete, Completion, {"prompt": fields.pop("prompt", PROMPT)}
    if path == CHAT:
        create, kind = server.chat, ChatCompletionChunk if stream else ChatCompletion
        given = {"messages": fields.pop("messages", MESSAGES)}
    if stream:
        given |= {"stream": True, "stream_options": {"include_usage": True}}
    response = create(**given, extra_body=fields)
    replies = [reply.to_dict(warnings=False) for reply in (response if stream else [response])]
    assert len({reply["id"] for reply in replies}) == 1
    assert not stream or replies[-1]["choices"] == []
    choices = {}
    for reply in replies:
        validate(kind, reply)
        for part in reply["choices"]:
            is_first = part["index"] not in choices
            choice = choices.setdefault(part["index"], {"text": "", "logprobs": {}})
            assert not choice.get("finish_reason")
            choice["finish_reason"] = part["finish_reason"]
            if path == CHAT:
                message = part["delta" if stream else "message"]
                assert message.get("role") == ("assistant" if is_first else None)
            choice["text"] += message["content"] if path == CHAT else part["text"]
            for name, values in (part["logprobs"] or {}).items():
                choice["logprobs"].setdefault(name, []).extend(values)
    assert all(choice["finish_reason"] for choice in choices.values())
    return [choices[index] for index in range(len(choices))], replies[-1]["usage"]


def assert_same(choices, samples):
    got = [(choice["text"], choice["finish_reason"]) for choice in choices]
    assert got == [(sample.text, sample.finish_reason) for sample in samples]


def close_to(values):
    return pytest.approx(values, abs=1e-4)


def test_models(server):
    (model,) = server.client.models.list()
    assert Model.model_validate(model.to_dict(), strict=True, extra="forbid").id == server.model
    assert "/" in server.model and server.client.models.retrieve(server.model) == model
    assert server.refusal("/v1/models/other/name")[0] == 404


@both_ways
@pytest.mark.parametrize("path", [TEXT, CHAT])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 1, "n": 3, "temperature": 0.8, "top_p": 0.7},
        {"seed": 2, "presence_penalty": 2, "frequency_penalty": -1, "logit_bias": {70: 4}},
        {"seed": 3, "top_k": 5, "min_p": 0.3, "repetition_penalty": 1.5},
        {"seed": 4, "n": 2, "logit_bias": {tiny.EOS: 100}, "min_tokens": 3},
        {
            "seed": 5,
            "logit_bias": {tiny.EOS: 100},
            "ignore_eos": True,
            "skip_special_tokens": False,
        },
        {"seed": 6, "n": 2, "logit_bias": {70: 5}, "stop_token_ids": [70]},
    ],
)
def test_answers_equal_the_offline_ones(server, llm, path, stream, options):
    choices, usage = ask(server, path, stream, max_tokens=24, **options)
    expected = offline(llm, path, max_tokens=24, **options)
    assert_same(choices, expected.outputs)
    assert all(choice["logprobs"] == {} for choice in choices)
    assert usage["prompt_tokens"] == len(expected.prompt_token_ids)
    assert usage["completion_tokens"] == sum(len(sample.token_ids) for sample in expected.outputs)
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


@both_ways
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_characters_and_stop_strings_that_span_tokens(server, path, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "é🙂a🙃b"}}}
    fields = {"response_format": schema, "max_tokens": 40, "logprobs": True if path == CHAT else 0}
    (choice,), _ = ask(server, path, stream, **fields, stop=["🙂b", "a🙃"])
    assert (choice["text"], choice["finish_reason"]) == ('"é🙂', "stop")
    if path == CHAT:
        tokens = [bytes(entry["bytes"]).decode() for entry in choice["logprobs"]["content"]]
    else:
        tokens = choice["logprobs"]["tokens"]
    assert "".join(tokens) == '"é🙂a🙃' and "" in tokens
    (choice,), _ = ask(server, path, stream, **fields, stop="a🙃", include_stop_str_in_output=True)
    assert choice["text"] == '"é🙂a🙃'


@both_ways
@pytest.mark.parametrize("count", [0, 3])
def test_chat_logprobs(server, llm, stream, count):
    fields = {"seed": 1, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": count}
    (choice,), _ = ask(server, CHAT, stream, **fields)
    (sample,) = offline(llm, CHAT, seed=1, max_tokens=12, logprobs=count).outputs
    content = choice["logprobs"]["content"]
    for got, token, entries in zip(content, sample.token_ids, sample.logprobs, strict=True):
        assert got["token"] == entries[token].decoded_token
        assert got["logprob"] == close_to(entries[token].logprob)
        best = sorted((entry.logprob for entry in entries.values()), reverse=True)[:count]
        assert [rival["logprob"] for rival in got["top_logprobs"]] == close_to(best)


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 1, 9])
def test_echo_scores_the_prompt(server, llm, stream, max_tokens):
    options = {"seed": 1, "n": 2, "logprobs": 2, "ignore_eos": True}
    choices, usage = ask(server, TEXT, stream, echo=True, max_tokens=max_tokens, **options)
    expected = offline(llm, TEXT, prompt_logprobs=2, max_tokens=max_tokens or 1, **options)
    assert usage["completion_tokens"] == 2 * max_tokens
    for choice, sample in zip(choices, expected.outputs, strict=True):
        assert choice["text"] == PROMPT + (sample.text if max_tokens else "")
        assert choice["finish_reason"] == "length"
        positions = expected.prompt_logprobs[1:] + sample.logprobs[:max_tokens]
        token_ids = expected.prompt_token_ids[1:] + sample.token_ids
        logprobs = choice["logprobs"]
        own = [entries[token].logprob for entries, token in zip(positions, token_ids)]
        assert logprobs["token_logprobs"] == close_to([None, *own])
        best = [max(entry.logprob for entry in entries.values()) for entries in positions]
        assert [next(iter(top.values())) for top in logprobs["top_logprobs"][1:]] == close_to(best)
        bos, *tokens = logprobs["tokens"]
        assert (bos, "".join(tokens)) == ("<s>", choice["text"])
        assert all(token in top for token, top in zip(tokens, logprobs["top_logprobs"][1:]))
        assert logprobs["text_offset"] == [0, 0, *accumulate(map(len, tokens[:-1]))]


@both_ways
@pytest.mark.parametrize("prompt", [["cats", "123"], [5, 6, 7], [[5, 6], tiny.prompt(400)]])
def test_the_forms_of_a_prompt(server, llm, stream, prompt):
    choices, usage = ask(server, TEXT, stream, prompt=prompt, n=2, seed=1, echo=True)
    results = llm.generate(prompt, SamplingParams(n=2, seed=1), use_tqdm=False)
    starts = [each.prompt or llm.get_tokenizer().decode(each.prompt_token_ids) for each in results]
    texts = [start + s.text for start, each in zip(starts, results) for s in each.outputs]
    assert [choice["text"] for choice in choices] == texts
    assert usage["prompt_tokens"] == sum(len(each.prompt_token_ids) for each in results)


@both_ways
def test_usage_counts_cached_tokens(server, stream):
    prompt = tiny.prompt(40, seed=100 + stream)
    usages = [ask(server, TEXT, stream, prompt=prompt)[1] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_response_format(server, llm, kind):
    response_format, grammar = {"type": kind}, StructuredOutputsParams(json_object=True)
    if kind == "json_schema":
        response_format["json_schema"] = {"name": "person", "strict": True, "schema": SCHEMA}
        grammar = StructuredOutputsParams(json=SCHEMA)
    choices, _ = ask(server, CHAT, False, seed=1, max_tokens=99, response_format=response_format)
    expected = offline(llm, CHAT, seed=1, max_tokens=99, structured_outputs=grammar)
    assert_same(choices, expected.outputs)
    assert kind == "json_object" or json.loads(choices[0]["text"])["age"] in (1, 2)


def test_text_parts_nulls_and_neutral_values(server, llm):
    messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    fields = dict.fromkeys(["n", "stop", "temperature", "logprobs", "audio", "stream_options"])
    fields |= {"tools": [], "tool_choice": "none", "store": False, "user": "me", "logit_bias": {}}
    fields |= {"response_format": {"type": "text"}, "top_logprobs": 0}
    fields |= {"safety_identifier": "me", "prompt_cache_key": "mine", "metadata": {"run": "7"}}
    choices, _ = ask(server, CHAT, False, messages=messages, seed=1, max_tokens=16, **fields)
    assert_same(choices, offline(llm, CHAT, seed=1).outputs)


@pytest.mark.parametrize("path", [TEXT, CHAT])
@pytest.mark.parametrize("top_p", [0, 0.0, 1e-99])
def test_a_top_p_of_0_keeps_only_the_likeliest_token(server, llm, path, top_p):
    choices, _ = ask(server, path, False, top_p=top_p, temperature=2, n=2, max_tokens=16)
    assert_same(choices, offline(llm, path, temperature=0, n=2).outputs)


@pytest.mark.parametrize(
    "path, fields",
    [
        (TEXT, {"stop": ""}),
        (TEXT, {"stop": []}),
        (CHAT, {"stop": ["", "never written"]}),
        (TEXT, {"best_of": 2}),
        (TEXT, {"structured_outputs": {"json": None, "structural_tag": None}}),
        (CHAT, {"response_format": {"type": "text", "schema": None}}),
        (CHAT, {"functions": [], "function_call": "none", "modalities": [], "verbosity": "medium"}),
        (CHAT, {"prediction": {"type": "content", "content": "a"}, "service_tier": "flex"}),
        (CHAT, {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}),
        (CHAT, {"reasoning_effort": "none"}),
    ],
    ids=str,
)
def test_values_that_change_no_reply(server, llm, path, fields):
    choices, _ = ask(server, path, False, seed=1, n=2, max_tokens=16, **fields)
    assert_same(choices, offline(llm, path, seed=1, n=2).outputs)


@pytest.mark.parametrize("json_schema", [{"name": "a"}, {"name": "a", "schema": None}])
def test_a_json_schema_without_a_schema_is_any_object(server, llm, json_schema):
    response_format = {"type": "json_schema", "json_schema": json_schema}
    choices, _ = ask(server, CHAT, False, seed=1, max_tokens=16, response_format=response_format)
    grammar = StructuredOutputsParams(json_object=True)
    assert_same(choices, offline(llm, CHAT, seed=1, structured_outputs=grammar).outputs)


def test_obfuscation_hides_the_lengths_of_the_tokens(server):
    body = {"stream": True, "stream_options": {"include_obfuscation": True}, "seed": 1}
    assert server.ask(TEXT, body | {"prompt": "a"})[0] == 200
    _, text = server.ask(CHAT, body | {"messages": MESSAGES, "max_tokens": 30})
    events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]]
    chunks = [ChatCompletionChunk.model_validate_json(event) for event in events]
    assert len({len(chunk.obfuscation) for chunk in chunks}) > 1
    assert len({len(event) % 128 for event in events}) == 1


def test_developers_null_content_and_refusals_reach_the_engine(server, llm):
    messages = [
        {"role": "developer", "content": "Be terse."},
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
    ]
    expected = "<s>system: Be terse.\nassistant: \nassistant: No.\nassistant: Never.\nassistant:"
    assert_prompt_is(server, llm, expected, messages=messages)


def assert_prompt_is(server, llm, expected, messages, **fields):
    """The keys of prompt_logprobs are the prompt's tokens, but for the first."""
    reply = server.chat(messages=messages, max_tokens=1, extra_body=fields | {"prompt_logprobs": 0})
    token_ids = [int(token) for (token,) in reply.prompt_logprobs[1:]]
    assert llm.get_tokenizer().decode([tiny.BOS, *token_ids]) == expected
    return reply


def test_how_the_prompt_ends(server, llm):
    fields = {"messages": [{"role": "user", "content": "Once"}], "add_generation_prompt": False}
    assert_prompt_is(server, llm, "<s>user: Once\n", **fields)
    reply = assert_prompt_is(server, llm, "<s>user: Once", continue_final_message=True, **fields)
    assert reply.choices[0].message.role == "user"


def test_chat_template_kwargs(server, llm):
    variables = {"bos_token": "<s>cats "}
    messages = [{"role": "user", "content": "a"}]
    expected = "<s>cats user: a\nassistant:"
    assert_prompt_is(server, llm, expected, messages, chat_template_kwargs=variables)


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_structured_outputs(server, path):
    grammar = {"choice": ["cats", "dog"], "regex": None}
    choices, _ = ask(server, path, False, n=8, seed=1, structured_outputs=grammar)
    assert {choice["text"] for choice in choices} == {"cats", "dog"}


@pytest.mark.parametrize("count, echo_count", [(2, 0), (0, 2)])
def test_prompt_logprobs_beside_an_echo(server, llm, count, echo_count):
    fields = {"prompt": PROMPT, "echo": True, "logprobs": echo_count, "max_tokens": 0, "n": 2}
    choices = server.complete(**fields, extra_body={"prompt_logprobs": count}).choices
    expected = offline(llm, TEXT, prompt_logprobs=count).prompt_logprobs
    assert choices[0].prompt_logprobs == choices[1].prompt_logprobs
    assert choices[0].prompt_logprobs[0] is None
    for got, entries in zip(choices[0].prompt_logprobs[1:], expected[1:], strict=True):
        assert got == {
            str(i): vars(e) | {"logprob": close_to(e.logprob)} for i, e in entries.items()
        }
    assert max(map(len, choices[0].logprobs.top_logprobs[1:])) == echo_count + 1


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_continuous_usage_counts_each_choice_so_far(server, llm, path):
    create, given = server.complete, {"prompt": PROMPT, "logprobs": 0}
    if path == CHAT:
        create, given = server.chat, {"messages": MESSAGES, "logprobs": True}
    given |= {"n": 2, "max_tokens": 9, "extra_body": {"ignore_eos": True}, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = create(**given, stream_options=options)
    prompt_tokens = len(offline(llm, path).prompt_token_ids)
    counts = [0, 0]
    for chunk in chunks:
        (choice,) = chunk.choices
        if choice.logprobs:
            tokens = choice.logprobs.content if path == CHAT else choice.logprobs.tokens
            counts[choice.index] += len(tokens)
        assert chunk.usage.prompt_tokens == prompt_tokens
        assert chunk.usage.completion_tokens == counts[choice.index]
    assert counts == [9, 9] and last.usage.total_tokens == prompt_tokens + 18


def test_a_round_of_call_result_and_answer_with_a_template_that_has_no_tools(server, llm):
    messages = [{"role": "user", "content": "Rain?"}]
    (choice,) = server.chat(messages=messages, parallel_tool_calls=False, seed=1, **FORCED).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Yes"}]
    expected = f"<s>user: Rain?\nassistant: I call weather with {call.function.arguments}.\n"
    expected += "user: The function returned: Yes\nUse this to answer me.\nassistant:"
    reply = assert_prompt_is(server, llm, expected, messages, tools=[WEATHER], tool_choice="none")
    assert reply.choices[0].message.tool_calls is None


def test_a_chat_without_max_tokens_goes_on_to_its_end(server):
    options = {"seed": 1, "min_tokens": 30, "logit_bias": {tiny.EOS: 100}}
    choices, usage = ask(server, CHAT, False, **options)
    assert (choices[0]["finish_reason"], usage["completion_tokens"]) == ("stop", 31)


def test_the_openai_packages_helper_joins_a_stream(server):
    fields = {"model": server.model, "messages": MESSAGES, "n": 2, "max_tokens": 5, "seed": 1}
    fields |= {"logprobs": True}
    with server.client.chat.completions.stream(**fields) as stream:
        joined = stream.until_done().current_completion_snapshot
    whole = server.client.chat.completions.create(**fields)
    for got, expected in zip(joined.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", expected.message.content)
        assert len(got.logprobs.content) == len(expected.logprobs.content)


def test_the_stream_on_the_wire(server):
    with closing(server.send(TEXT, {"prompt": PROMPT, "echo": True, "stream": True})) as connection:
        response = connection.getresponse()
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert chunks[0]["choices"][0]["text"].startswith(PROMPT)
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)


def schema_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(key, depth):
    return {key: nested(key, depth - 1)} if depth else {}


BAD_FIELDS = [
    (TEXT, {"model": None}, "model: Field required"),
    (TEXT, {"prompt": None}, "prompt: Field required"),
    (TEXT, {"prompt": 5}, "prompt must be a text"),
    (TEXT, {"prompt": {"prompt": "a"}}, "prompt must be a text"),
    (TEXT, {"prompt": ["a", 5]}, "prompt must be a text"),
    (TEXT, {"prompt": []}, "has 0 tokens"),
    (TEXT, {"prompt": [[5], [tiny.VOCAB]], "max_tokens": CONTEXT, "ignore_eos": True}, "0 to 329"),
    (TEXT, {"prompt": [5] * CONTEXT}, f"max_model_len={CONTEXT}"),
    (TEXT, {"prompt": "a\ud800"}, "lone surrogate"),
    (TEXT, {"\ud800": 1}, "does not support"),
    (TEXT, {"best_of": 2}, "does not support 'best_of'"),
    (TEXT, {"suffix": "end"}, "does not support 'suffix'"),
    (TEXT, {"detokenize": False}, "does not support 'detokenize'"),
    (TEXT, {"n": 0}, "n: Input should be greater"),
    (TEXT, {"n": 10**9}, "at most 1024"),
    (TEXT, {"n": "2"}, "n: Input should be a valid integer"),
    (TEXT, {"max_tokens": -1}, "max_tokens: Input should be greater"),
    (TEXT, {"logprobs": True}, "logprobs: Input should be a valid integer"),
    (TEXT, {"logprobs": 21}, "logprobs must be from 0 to 20"),
    (TEXT, {"temperature": "hot"}, "temperature must be of type float"),
    (TEXT, {"temperature": float("nan")}, "temperature must be from"),
    (TEXT, {"stop": [1]}, "stop must be of type str"),
    (TEXT, {"logit_bias": {"cats": 1}}, "logit_bias.cats"),
    (TEXT, {"logit_bias": {"\ud800": 1}}, "logit_bias"),
    (TEXT, {"stream_options": {"include_usages": True}}, "stream_options.include_usages"),
    (TEXT, {"top_p": -0.1}, "top_p must be from"),
    (TEXT, {"top_p": False}, "top_p must be of type float"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort: Input should be 'none'"),
    (CHAT, {"messages": []}, "messages is empty"),
    (CHAT, {"messages": "hi"}, "messages: Input should be a valid list"),
    (CHAT, {"messages": [{"role": "user"}]}, "has no content"),
    (CHAT, {"messages": [{"role": "user", "content": "\udfff"}]}, "lone surrogate"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 2**21}]}, "Shorten it"),
    (TEXT, {"tools": [WEATHER]}, "does not support 'tools'"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools.0.function: Field required"),
    (CHAT, {"tools": [WEATHER | {"type": "custom"}]}, "tools.0.type"),
    (CHAT, {"tools": [WEATHER]}, 'has no tools, so tool_choice "auto"'),
    (CHAT, {"tool_choice": "required"}, "Give tools"),
    (CHAT, {"tools": [WEATHER], "tool_choice": "any"}, "tool_choice must be"),
    (CHAT, {"tools": [WEATHER], "tool_choice": named("rain")}, "the name of one of the tools"),
    (CHAT, FORCED | {"tools": [strict(WEATHER), tool("weather")]}, "Two tools are named"),
    (CHAT, FORCED | {"tool_choice": {"type": "allowed_tools"}}, "with a mode and a list"),
    (CHAT, FORCED | {"structured_outputs": {"regex": "a"}}, "Leave structured_outputs out"),
    (CHAT, FORCED | {"tools": [tool("f", type="string")]}, "parameters of 'f' must"),
    (CHAT, FORCED | {"messages": [{"role": "assistant", "tool_calls": [5]}]}, "each of tool_calls"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set 'chat_template'"),
    (CHAT, {"chat_template_kwargs": {"self": 1}}, "may not set 'self'"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [nested("function", 600)]}]}, "deep"),
    (CHAT, FORCED | {"tools": [tool("f", **nested("items", 300))]}, "Keep to 200 levels"),
    (CHAT, FORCED | {"tools": [tool("f", title="\ud800")]}, "not valid Unicode"),
    (TEXT, {"structured_outputs": {"cls": "a"}}, "does not take 'cls'"),
    (CHAT, {"continue_final_message": True}, "needs add_generation_prompt=False"),
    (TEXT, {"structured_outputs": {"regexp": "a"}}, "Did you mean 'regex'"),
    (TEXT, {"structured_outputs": {"regex": "a"}} | schema_of({}), "only one of response_format"),
    (TEXT, {"prompt_logprobs": 1, "stream": True}, "Set stream to false"),
    (TEXT, {"prompt_logprobs": -1}, "prompt_logprobs: Input should be greater"),
    (TEXT, {"logit_bias": dict.fromkeys(range(20_001), "")}, "has 20,001 keys"),
    (CHAT, {"echo": True}, "does not support 'echo'"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "Give both"),
    (CHAT, schema_of({"type": "wibble"}), "invalid or not supported"),
    (CHAT, schema_of({"const": "\ud800"}), "invalid or not supported"),
]


@pytest.mark.parametrize("path, fields, cause", BAD_FIELDS, ids=[row[2] for row in BAD_FIELDS])
def test_a_bad_field_gets_a_400_before_any_stream(server, path, fields, cause):
    body = {"messages": MESSAGES} if path == CHAT else {"prompt": "cats"}
    for stream in False, True:
        status, message = server.refusal(path, body | {"stream": stream} | fields)
        assert status == 400 and cause in message
    server.assert_becomes_idle()


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'"\xff"', b"[" * 10**5], ids=lambda b: b[:3])
def test_a_body_that_is_no_json_object(server, body):
    status, message = server.refusal(TEXT, body)
    assert status == 400 and "JSON object" in message


def test_unknown_models_routes_and_methods(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="other", prompt="a")
    assert caught.value.param == "model" and repr(server.model) in caught.value.body["message"]
    for path, expected in ("/v1/embeddings", 404), (TEXT, 405):
        status, message = server.refusal(path)
        assert status == expected and f"POST {CHAT}" in message


def test_an_oversized_body(server):
    limit = 4 * 2**20
    body = json.dumps({"model": server.model, "prompt": "a"}).encode().ljust(limit)
    assert server.ask(TEXT, body)[0] == server.ask(TEXT, iter([body]))[0] == 200
    assert server.refusal(TEXT, iter([body, b" "]))[0] == 413  # in chunks, with no length
    assert server.refusal(TEXT, b"", {"Content-Length": str(limit + 1)})[0] == 413  # none is sent


def test_64_clients_share_the_batch_and_a_third_leave(server, llm):
    prompts = [tiny.prompt(5 + i, seed=i) for i in range(64)]
    params = [SamplingParams(seed=i, max_tokens=60, ignore_eos=True) for i in range(64)]
    expected = [sample.text for sample in tiny.samples(llm, prompts, params)]

    async def one(client, i):
        leaves = i % 3 == 0
        fields = ENDLESS | {"prompt": prompts[i], "max_tokens": CONTEXT if leaves else 60}
        text = ""
        stream = await client.completions.create(model=server.model, seed=i, stream=True, **fields)
        async with stream:
            async for chunk in stream:
                text += chunk.choices[0].text
                if leaves and len(text) >= 10:
                    return text[:10]
        return text

    async def everyone():
        async with openai.AsyncOpenAI(**server.options) as client:
            return await asyncio.gather(*(one(client, i) for i in range(64)))

    first = server.health()["steps"]
    texts = asyncio.run(everyone())
    assert texts == [text[:10] if i % 3 == 0 else text for i, text in enumerate(expected)]
    server.assert_becomes_idle()
    assert server.health()["steps"] - first < 42 * 60  # what the 42 who stay would need, in turn


def test_a_client_that_waits_for_a_whole_reply_may_leave(server):
    with closing(server.send(TEXT, {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True})):
        until(server.used_blocks)
    server.assert_becomes_idle()


def test_a_client_may_leave_in_the_middle_of_its_body(server):
    server.send(TEXT, b"{", {"Content-Length": "100"}).close()
    assert server.complete(prompt="a").choices
    assert "Traceback" not in server.log.read_text()


def test_a_client_that_does_not_read_stalls_nobody(server):
    body = {"messages": MESSAGES, "n": 32, "max_tokens": 200, "ignore_eos": True, "stream": True}
    body |= {"logprobs": True, "top_logprobs": 20}  # 8 MB, which the sockets' buffers cannot hold
    first = server.health()["steps"]
    with closing(server.send(CHAT, body)) as slow:
        until(lambda: server.health()["steps"] >= first + 200 and not server.used_blocks())
        assert server.complete(prompt="a").choices
        assert server.health()["open_samples"] == 32  # so the server is still waiting to send
        events = slow.getresponse().read().decode().split("\n\n")[:-2]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    choices = choices[32:]  # these open the stream
    assert sum(len(choice["logprobs"]["content"]) for choice in choices) == 32 * 200
    assert len(choices) < 32 * 200  # what it had missed came in large pieces
    server.assert_becomes_idle()
