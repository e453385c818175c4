"""What the released server offered. A client that was written for it must keep working.

Add to these lists when the API grows. Never change or remove what they hold.
"""

import json

import pytest

from tests import tiny
from tests.examples.test_server_process import EXAMPLES, serve_tiny

pytestmark = pytest.mark.slow
FLAGS = "--model --host --port --api-key --max-samples --engine-options"
FLAGS += " --served-model-name"
SHARED = {
    "n": 2,
    "stream": False,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "text"},
    "logit_bias": {"70": 1},
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 1,
    "stop": ["cats"],
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "top_k": 5,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "min_tokens": 1,
    "ignore_eos": True,
    "stop_token_ids": [3],
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "max_tokens": 2,
}
ASKS_FOR_NOTHING = {
    "best_of": 1,
    "suffix": "",
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "modalities": ["text"],
    "service_tier": "auto",
    "store": False,
    "metadata": {},
    "user": "a",
    "safety_identifier": "b",
    "prompt_cache_key": "c",
    "anything": None,
}
CHAT = {"messages": [{"role": "user", "content": "hello"}], "logprobs": True, "top_logprobs": 1}
CHAT |= {"max_completion_tokens": 2}
TEXT = {"prompt": ["hello", [5, 6]], "logprobs": 1, "echo": True}
REPLY = "id object created model choices.index choices.finish_reason"
USAGE = """usage.prompt_tokens usage.completion_tokens usage.total_tokens
    usage.prompt_tokens_details.cached_tokens"""
CHAT_LOGPROBS = " ".join(
    f"choices.logprobs.content.{rival}{key}"
    for rival in ("", "top_logprobs.")
    for key in ("token", "logprob", "bytes")
)
TEXT_CHOICE = """choices.text choices.logprobs.tokens choices.logprobs.token_logprobs
    choices.logprobs.top_logprobs choices.logprobs.text_offset"""


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with serve_tiny(folder, tmp_path_factory.mktemp("server")) as server:
        yield server


def keys(value, prefix=""):
    """Every key, with the keys that lead to it."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if isinstance(value, dict):
        inner = {key for name, item in value.items() for key in keys(item, f"{prefix}{name}.")}
        return inner | {prefix + name for name in value}
    return set()


def assert_gives(server, path, body, expected):
    status, text = server.ask(path, body)
    assert status == 200, text
    parts = [text]
    if body and body["stream"]:
        *parts, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        assert last == "[DONE]"
    assert set(expected.split()) - keys(list(map(json.loads, parts))) == set()


def test_flags():
    assert set(FLAGS.split()) <= set(tiny.python(EXAMPLES / "server.py", "--help").stdout.split())


@pytest.mark.parametrize("stream", [False, True])
def test_the_two_routes_that_generate(server, stream):
    shared = SHARED | ASKS_FOR_NOTHING | {"stream": stream}
    message = "choices.delta" if stream else "choices.message"
    chat = f"{REPLY} {USAGE} {CHAT_LOGPROBS} {message}.role {message}.content"
    assert_gives(server, "/v1/chat/completions", shared | CHAT, chat)
    assert_gives(server, "/v1/completions", shared | TEXT, f"{REPLY} {USAGE} {TEXT_CHOICE}")


def test_the_two_routes_that_report(server):
    assert_gives(server, "/v1/models", None, "object data.id data.created data.owned_by")
    counts = "steps preemptions cached_tokens draft_tokens accepted_draft_tokens"
    assert_gives(server, "/health", None, f"{counts} free_blocks total_blocks open_samples")
