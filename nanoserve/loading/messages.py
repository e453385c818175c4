"""Chat messages as clients write them, put into the form that templates expect, as vLLM does."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from reprlib import repr as show
from typing import Any

from nanoserve.options.checks import check
from nanoserve.options.engine_config import log
from nanoserve.refusals import BadType, BadValue

SHAPE = '[{"role": "user", "content": "Hi"}, ...]'
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text"}  # by the type of a part
TEXT_KEYS |= {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}
BILLING_LINE = r"\Ax-anthropic-billing-header.*\n?"  # a client's; it would defeat the prefix cache


def read_messages(conversation: Any, knows_developers: bool) -> list[dict[str, Any]]:
    """Copies. Only a message with tool calls may be left with a content of None."""
    if not check("messages", conversation, list):
        raise BadValue(f"messages is empty. Give a list like {SHAPE}.")
    messages = [_read_message(message) for message in conversation]
    if knows_developers or all(message["role"] != "developer" for message in messages):
        return messages
    # Instructions become one system message at the start, where every template looks for them.
    roles = "system", "developer"
    texts = [m["content"] for m in messages if m["role"] in roles and m["content"]]
    others = [message for message in messages if message["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _as_dict(given: Any) -> Any:
    """The openai package has objects where JSON has dicts."""
    if hasattr(given, "model_dump"):
        return given.model_dump(exclude_none=True)
    return dict(given) if isinstance(given, Mapping) else given


def _read_message(given: Any) -> dict[str, Any]:
    message = _as_dict(given)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadType(f"Messages must be like {SHAPE}, and one is {show(given)}.")
    calls = message.pop("tool_calls", None)  # a template may only ask whether the key is there
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    content = message.get("content") or message.get("refusal") or message.get("content")
    if content is None and not calls:
        if "content" not in message and message["role"] != "assistant":
            raise BadType(f"Messages must be like {SHAPE}, and {show(given)} has no content.")
        content = ""
    message["content"] = None if content is None else _join_parts(content, message["role"])
    unread = message.keys() & {"function_call", "audio"}
    if not message["content"] and not calls:  # then its text may be under some other key
        unread = message.keys() - {"role", "name", "tool_call_id", "reasoning", "reasoning_content"}
    for key in unread:
        if message[key]:
            log.warning("A message's %r does not reach the model.", key)
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning:  # templates look for it under either name
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return message


def _join_parts(content: Any, role: str) -> str:
    is_list = isinstance(content, Iterable) and not isinstance(content, str | Mapping)
    texts = [_text_of(_as_dict(part)) for part in (content if is_list else [content])]
    if role == "system":
        texts = [re.sub(BILLING_LINE, "", text) for text in texts]
    return "\n".join(text for text in texts if text)


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        return check("a message's content", part, str)
    kind = part.get("type", "text" if "text" in part else show(part))
    if kind not in list(TEXT_KEYS):
        raise BadValue(f"A message has a part of type {kind!r}. Only text is supported.")
    text = part.get(TEXT_KEYS[kind], "" if len(part) == 1 else part)
    return "" if text is None else check(f"the {TEXT_KEYS[kind]} of a part", text, str)


def _read_call(given: Any) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON text, and templates encode them themselves."""
    call = check("each of tool_calls", _as_dict(given), dict)
    check("the type of a tool call", call.get("type") or "function", str, ("function", "tool_call"))
    if call.get("function"):
        return call | {"function": _read_call(call["function"])}
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model may have written them wrongly
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        log.warning("A tool call's arguments, %s, are not an object and are left out.", show(given))
        arguments = {}
    return call | {"arguments": arguments}
