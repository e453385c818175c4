"""Text to tokens and back, from the files that transformers writes."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from nanoserve.loading import chat
from nanoserve.loading.hub import read_json
from nanoserve.options.checks import check, check_list
from nanoserve.options.engine_config import log
from nanoserve.refusals import BadType, BadValue

SETTINGS_FILES = "chat_template.json", "special_tokens_map.json", "tokenizer_config.json"
LONG_TEXT = 10_000  # characters, which take several milliseconds to tokenise
TOKENIZER_FILES = "tokenizer.json", *chat.TEMPLATE_FILES, *SETTINGS_FILES
# Arguments of transformers' apply_chat_template, which must not pass for template variables.
REFUSED = "padding|truncation|max_length|tokenizer_kwargs|return_.*"
TOKEN_TRAITS = "single_word", "lstrip", "rstrip", "normalized", "special"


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
            raise BadValue(f"{path} cannot be read ({error}). Download it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._settings = _read_settings(folder)
        self._special = _special_tokens(self._settings)
        self._add_declared_tokens()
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
        if len(text) < LONG_TEXT:
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        # Unlike `encode`, this lets go of the GIL, so that another thread's steps can go on.
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(token_ids, skip_special_tokens)

    def decode_continuation(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """Decode tokens that follow others.

        SentencePiece drops a text's first space. So put a word in front, and cut it off again.
        """
        text = self.decode(self._anchor + token_ids, skip_special_tokens)
        return text[self._anchor_length :]

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False) -> list[str]:
        """Each of `sequences` is a list of token ids, or one id. Tensors and arrays do too."""
        texts = []
        for given in sequences:
            ids = given.tolist() if hasattr(given, "tolist") else given
            texts.append(self.decode([ids] if isinstance(ids, int) else ids, skip_special_tokens))
        return texts

    @cached_property
    def special_texts(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items() if entry.special}

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        **variables: Any,
    ) -> Any:
        """The conversation as token ids, or as text. Further arguments go to the template."""
        for name in variables:
            if re.fullmatch(REFUSED, name):
                raise BadType(f"{name} is not supported. Edit the text of tokenize=False instead.")
        check("add_generation_prompt", add_generation_prompt, bool)
        check("continue_final_message", continue_final_message, bool)
        if add_generation_prompt and continue_final_message:
            raise BadValue("continue_final_message needs add_generation_prompt=False.")
        if tools is not None:
            check_list("tools", tools, dict, most=10_000)
        source = chat.choose_template(self._templates, chat_template, has_tools=tools is not None)
        given = {"tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
        variables = given | self._special | variables
        text = chat.render(source, conversation, variables, continue_final_message)
        # The template writes BOS itself where the model wants one.
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @cached_property
    def _templates(self) -> dict[str, str]:
        return chat.read_templates(self._folder, self._settings.get("chat_template"))

    def _add_declared_tokens(self) -> None:
        """tokenizer_config.json may declare tokens that tokenizer.json lacks."""
        known = {entry.content for entry in self.backend.get_added_tokens_decoder().values()}
        declared = self._settings.get("added_tokens_decoder", {})
        for token in sorted(declared, key=int):
            entry = declared[token]
            if entry["content"] not in known:
                traits = {name: entry[name] for name in TOKEN_TRAITS if name in entry}
                self.backend.add_tokens([tokenizers.AddedToken(entry["content"], **traits)])
                given = self.backend.token_to_id(entry["content"])
                if given != int(token):
                    log.warning(
                        "%r is declared as token %s, but is %s.", entry["content"], token, given
                    )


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
