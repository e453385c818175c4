"""Chat templates: a conversation, as clients write it, becomes the text that the model expects."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, ext, sandbox

from nanoserve.loading.messages import read_messages
from nanoserve.options.checks import check
from nanoserve.options.engine_config import log
from nanoserve.refusals import BadValue

TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/*.jinja"
DEVELOPER = "['\"]developer['\"]"
LOOP_OVER_PARTS = r"for \w+ in \w+(\.content|\[.content.\])"
END_MARK = "NANOSERVE_GOES_ON_HERE "  # with its space, to see whether a template trims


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


def render(
    source: str, conversation: Any, variables: dict[str, Any], continue_final_message: bool
) -> str:
    messages = read_messages(conversation, knows_developers=bool(re.search(DEVELOPER, source)))
    if continue_final_message:
        messages[-1]["content"] = (messages[-1]["content"] or "") + END_MARK
    if any("tool_calls" in message for message in messages):
        messages = _as_the_template_wants(source, messages, variables)
    text = _render(source, messages, variables)
    with suppress(BadValue):  # it may not take the changed conversations
        _warn_of_what_is_dropped(source, messages, variables, text)
    return _cut_at_mark(text) if continue_final_message else text


def _as_the_template_wants(source: str, messages: list[dict], variables: dict) -> list[dict]:
    """Some templates tell a tool call by its content of None. Others fail on that, or print it."""
    emptied = [message | {"content": message["content"] or ""} for message in messages]
    try:
        with_none = _render(source, messages, variables)
    except BadValue:
        return emptied
    with suppress(BadValue):
        with_empty_text = _render(source, emptied, variables)
        if with_none.count("None") > with_empty_text.count("None"):  # the template has printed it
            return emptied
    return messages


def _warn_of_what_is_dropped(source: str, messages: list[dict], variables: dict, text: str) -> None:
    """A template skips what it does not know. Change each thing, and see if the prompt changes."""
    if variables["tools"] and _render(source, messages, variables | {"tools": []}) == text:
        log.warning("The chat template ignores tools, so the model is not told of them.")
    marked = []
    for i, message in enumerate(messages):
        is_text = bool(message["content"])
        marked.append(message | {"content": f"{message['content']}@{i}@"} if is_text else message)
    marks_seen = set(re.findall(r"@(\d+)(?=@)", _render(source, marked, variables)))
    for i, message in enumerate(messages):
        if message["content"] and str(i) not in marks_seen:
            log.warning("The chat template drops message %d, of role %r.", i + 1, message["role"])
    no_calls = [{key: m[key] for key in m if key != "tool_calls"} for m in messages]
    if no_calls != messages and _render(source, no_calls, variables) == text:
        log.warning("The chat template drops the messages' tool_calls.")


def _render(source: str, messages: list[dict], variables: dict[str, Any]) -> str:
    if re.search(LOOP_OVER_PARTS, source) and "string" not in source:  # it takes no plain text
        messages = [
            m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages
        ]
    try:
        return _compile(source).render(variables, messages=messages)
    except Exception as error:  # a template can fail in any way that Python can
        raise BadValue(f"The chat template failed: {error}") from None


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
