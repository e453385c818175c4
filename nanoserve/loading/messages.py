"""Chat messages as clients write them, put into the form that templates expect, as vLLM does."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from reprlib import repr as show
from typing import Any

from nanoserve.options.checks import as_list, check
from nanoserve.refusals import BadType, BadValue

SHAPE = '[{"role": "user", "content": "Hi"}, ...]'
TEXT_TYPES = "text", "input_text", "output_text", "refusal", "thinking"  # of a content's parts
CALL_LABELS = {"name", "id", "type", "index"}


def read_messages(conversation: Any, knows_developers: bool) -> list[dict[str, Any]]:
    """Copies. Only a message with tool calls may be left with a content of None."""
    messages = [_read_message(given) for given in check("messages", as_list(conversation), list)]
    if not messages:
        raise BadValue(f"messages is empty. Give a list like {SHAPE}.")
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
    calls = as_list(message.pop("tool_calls", None))  # a template may only ask if the key is there
    if calls:
        message["tool_calls"] = [_read_call(call) for call in check("tool_calls", calls, Iterable)]
    elif "content" not in message and message["role"] != "assistant":
        raise BadType(f"Messages must be like {SHAPE}, and {show(given)} has no content.")
    content: Any = message.get("content")
    is_list = isinstance(content, Iterable) and not isinstance(content, str | Mapping)
    parts = [*(content if is_list else [content]), message.pop("refusal", None)]
    texts = [_text_of(_as_dict(part)) for part in parts if part is not None]
    message["content"] = None if calls and not texts else "\n".join(filter(None, texts))
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning:  # templates look for it under either name
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return message


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        return check("a message's content", part, str)
    kind = part.get("type", "text" if "text" in part else None)
    if kind not in TEXT_TYPES or part.get("image", part.get("image_url")) is not None:
        raise BadValue(f"A message has a part {show(part)}. Only text is supported.")
    key = kind.removeprefix("input_").removeprefix("output_")
    text = part.get(key, "" if len(part) == 1 else part)
    return "" if text is None else check(f"the {key} of a part", text, str)


def _read_call(given: Any) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON text, and templates encode them themselves."""
    call = check("each of tool_calls", _as_dict(given), dict)
    check("the type of a tool call", call.get("type") or "function", str, ("function", "tool_call"))
    if call.get("function"):
        return call | {"function": _read_call(call["function"])}
    if "arguments" not in call and call.keys() - CALL_LABELS:
        raise BadValue(f'A tool call is {show(call)}. Put its arguments under "arguments".')
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise BadValue(f"A tool call's arguments are {show(arguments)}. Make them a JSON object.")
    return call | {"arguments": arguments}
