"""Chat templates: a conversation, as clients write it, becomes the text that the model expects."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, ext, sandbox

from nanoserve.loading.escaping import MARK
from nanoserve.options.checks import as_list, check
from nanoserve.refusals import BadValue, refusing

TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/*.jinja"
LOOP_OVER_PARTS = r"for \w+ in \w+(\.content|\[.content.\])"
END_MARK = "NANOSERVE_GOES_ON_HERE "  # with its space, to see whether a template trims
# A message's keys that say something to the model. Others, such as an id, are labels.
SAYING = {"tool_calls", "tool_call", "function_call", "tools", "functions", "context", "documents"}
SAYING |= {"text", "parts", "value", "input", "prompt", "message"}
SAYING |= {"audio", "image", "images", "image_url", "files", "attachments"}
# All that a message without content may have. Under any other key, its text has gone astray.
LABELS = {"role", "content", "name", "id", "tool_call_id", "reasoning", "reasoning_content"}
LABELS |= {"type", "status", "finish_reason", "model", "timestamp", "created_at", "weight"}


def read_templates(folder: Path, saved: Any) -> dict[str, str]:
    """By name. Files of their own come before what the tokenizer's settings have saved."""
    templates = {}
    if isinstance(saved, str):
        templates["default"] = saved
    elif isinstance(saved, list):
        templates = {entry["name"]: entry["template"] for entry in saved}
    for path in folder.glob("additional_chat_templates/*.jinja"):
        templates[path.stem] = path.read_text("utf-8-sig")
    if (folder / "chat_template.jinja").is_file():
        templates["default"] = (folder / "chat_template.jinja").read_text("utf-8-sig")
    return templates


def choose_template(templates: dict[str, str], given: str | None, has_tools: bool) -> str:
    """`given` is the name of one of the model's templates, or a template itself."""
    if given is None:
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if not templates.get(name):
            raise BadValue(
                "The chat template failed: the model has none. Give plain text in place of "
                "messages, as `generate` and --raw do."
            )
        return templates[name]
    check("chat_template", given, str)
    if given in templates:
        return templates[given]
    if "{" not in given:
        raise BadValue(
            f"chat_template must be Jinja text or one of {sorted(templates)}, not {given!r}. If "
            "that is a file, read it first."
        )
    return given


def render(source: str, messages: list[dict], variables: dict[str, Any], go_on: bool) -> str:
    """`go_on` leaves the last message open, for the model to continue."""
    if go_on:
        last = messages[-1]
        if "tool_calls" in last:
            raise BadValue("continue_final_message would cut off the last message's tool_calls.")
        messages = [*messages[:-1], last | {"content": (last["content"] or "") + END_MARK}]
    if any("tool_calls" in message for message in messages):
        messages = _as_the_template_wants(source, messages, variables)
    text = _render(source, messages, variables)
    for dropped in _what_is_dropped(source, messages, variables, text):
        raise BadValue(
            f"The chat template drops {dropped}, which the model would never see. Say it in the "
            "content of a user's message, or leave it out, or use a template that knows it."
        )
    return _cut_at_mark(text) if go_on else text


def _as_the_template_wants(source: str, messages: list[dict], variables: dict) -> list[dict]:
    """Some templates tell a tool call by its content of None. Others fail on that, or print it."""
    emptied = [message | {"content": message["content"] or ""} for message in messages]
    with_none = _try_to_render(source, messages, variables)
    with_empty_text = _try_to_render(source, emptied, variables) or with_none or ""
    if with_none is None or with_none.count("None") > with_empty_text.count("None"):
        return emptied
    return messages


def _what_is_dropped(source: str, messages: list[dict], variables: dict, text: str) -> Iterator:
    """A template skips what it does not know. Change each thing, and see if the prompt changes."""
    for name in "tools", "documents":
        if variables[name] and _try_to_render(source, messages, variables | {name: []}) == text:
            yield f"the {name}"
    marked = []
    with_text = []
    keys = set()
    for i, message in enumerate(messages):
        is_text = bool((message["content"] or "").strip())
        if is_text:
            with_text.append(i)
            message = message | {"content": f"{message['content']}{MARK}-{i}."}
        marked.append(message)
        filled = {key for key in message if as_list(message[key])}
        keys |= filled & SAYING if is_text or "tool_calls" in message else filled - LABELS
    with_marks = _try_to_render(source, marked, variables)
    marks_seen = set(re.findall(rf"{MARK}-(\d+)", with_marks or ""))
    for i in with_text:
        if with_marks is not None and str(i) not in marks_seen:
            yield f"message {i + 1}, of role {messages[i]['role']!r}"
    for key in keys:
        without = [{name: m[name] for name in m if name != key} for m in messages]
        if _try_to_render(source, without, variables) == text:
            yield f"a message's {key!r}"
    fewer = [m | {"tool_calls": m["tool_calls"][:1]} if "tool_calls" in m else m for m in messages]
    if fewer != messages and _try_to_render(source, fewer, variables) == text:
        yield "all but the first of a message's tool_calls"


def _try_to_render(source: str, messages: list[dict], variables: dict[str, Any]) -> str | None:
    """None if the template does not take a conversation that we have changed."""
    try:
        return _render(source, messages, variables)
    except BadValue:
        return None


def _render(source: str, messages: list[dict], variables: dict[str, Any]) -> str:
    if re.search(LOOP_OVER_PARTS, source) and "string" not in source:  # it takes no plain text
        messages = [
            m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages
        ]
    with refusing(Exception, "The chat template failed."):  # it can in any way that Python can
        return _compile(source).render(variables, messages=messages)


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(END_MARK.strip())
    if not mark:
        raise BadValue("continue_final_message is set, but the template drops the last message.")
    return before if after.startswith(" ") else before.rstrip()


@lru_cache(16)
def _compile(source: str) -> Template:
    # {% generation %} marks the assistant's text for training. A plain scope renders the same.
    source = re.sub(r"(\{%[-+]?\s*(end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    # A template is a stranger's code, hence the sandbox. The rest is what transformers offers.
    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols]
    )
    jinja.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    jinja.globals["raise_exception"] = _raise
    return jinja.from_string(source)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
