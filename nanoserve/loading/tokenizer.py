"""Text to tokens and back, and chat templates, from the files that transformers writes."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import Template, ext, sandbox

from nanoserve.loading.hub import read_json
from nanoserve.options.checks import check

TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/default.jinja"
SETTINGS_FILES = "chat_template.json", "special_tokens_map.json", "tokenizer_config.json"
TOKENIZER_FILES = "tokenizer.json", *TEMPLATE_FILES, *SETTINGS_FILES
# Arguments of transformers' apply_chat_template, which must not pass for template variables.
REFUSED = "chat_template|continue_final_message|padding|truncation|max_length|tokenizer_kwargs"


def read_tokenizer(folder: Path) -> "Tokenizer | None":
    """A model without one still takes and gives token ids."""
    return Tokenizer(folder) if (folder / "tokenizer.json").exists() else None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        try:
            self.backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing more precise
            raise ValueError(f"{path} cannot be read ({error}). Download it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._settings = _read_settings(folder)
        self._special = _special_tokens(self._settings)
        self.eos_token: str | None = self._special.get("eos_token")
        self.eos_token_id = self.backend.token_to_id(self.eos_token) if self.eos_token else None
        self._anchor = self._any_word()
        self._anchor_length = len(self.decode(self._anchor))

    def _any_word(self) -> list[int]:
        for token in range(self.backend.get_vocab_size()):
            if self.decode([token]).isalnum():
                return [token]
        return []

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check("text", text, str)
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(token_ids, skip_special_tokens)

    def decode_continuation(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """Decode tokens that follow others.

        SentencePiece drops a text's first space. So put a word in front, and cut it off again.
        """
        text = self.decode(self._anchor + token_ids, skip_special_tokens)
        return text[self._anchor_length :]

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> Any:
        """The conversation as token ids, or as text. Further arguments go to the template."""
        if not check("messages", conversation, list):
            raise ValueError('messages is empty. Give one like {"role": "user", "content": "Hi"}.')
        for message in conversation:
            check("a message", message, dict)
            check("a message's role", message.get("role"), str)
            if "tool_calls" not in message:
                check("a message's content", message.get("content"), str)
        for name in variables:
            if re.fullmatch(f"{REFUSED}|return_.*", name):
                raise TypeError(
                    f"{name} is not supported. Edit the text of tokenize=False instead."
                )
        check("add_generation_prompt", add_generation_prompt, bool)
        given = {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            text = self._template.render(given | self._special | variables, messages=conversation)
        except Exception as error:  # a template can fail in any way that Python can
            raise ValueError(f"The chat template failed: {error}") from None
        # The template writes BOS itself where the model wants one.
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @cached_property
    def _template(self) -> Template:
        paths = [path for name in TEMPLATE_FILES if (path := self._folder / name).is_file()]
        source = paths[0].read_text("utf-8-sig") if paths else self._settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise ValueError("the model has none. Use `generate`, or --raw.")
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


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = {}
    for name in SETTINGS_FILES:  # a later file overrides an earlier one
        for key, value in read_json(folder / name, required=False).items():
            if value is not None:
                settings[key] = value
    return settings


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token and its like. Each is saved as its text, or as an object that has the text."""
    special = {}
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            special[name] = value["content"] if isinstance(value, dict) else value
    return special


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
