"""Text to tokens and back."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nanoserve.loading import chat, tokenizer_files
from nanoserve.loading.escaping import MARK, Escaper
from nanoserve.loading.messages import read_messages
from nanoserve.options.checks import as_list, check, check_list
from nanoserve.refusals import BadType, BadValue, MissingFile, refusing

LONG_TEXT = 10_000  # characters, which take several milliseconds to tokenise
TOKENIZER_FILES = "tokenizer.json", *chat.TEMPLATE_FILES, *tokenizer_files.SETTINGS_FILES
# Arguments of transformers' apply_chat_template, which must not pass for template variables.
REFUSED = "padding|truncation|max_length|tokenizer_kwargs|return_.*"
# Any of these shows that a model has a tokenizer, if only in a form that we do not read.
OLDER_FILES = "tokenizer_config.json", "vocab.json", "tokenizer.model", "tekken.json"
DEVELOPER = "['\"]developer['\"]"  # in a template that knows that role


def read_tokenizer(folder: Path) -> "Tokenizer | None":
    """A model without one still takes and gives token ids."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer(folder)
    if any((folder / name).exists() for name in OLDER_FILES):
        raise MissingFile(
            f"{folder} has a tokenizer, but no tokenizer.json. Convert it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    return None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings = tokenizer_files.read_settings(folder)
        self.named = tokenizer_files.named_tokens(self._settings)
        self.backend = tokenizer_files.read_backend(folder / "tokenizer.json", self._settings)
        added = self.backend.get_added_tokens_decoder()
        self.special_texts = {token: each.content for token, each in added.items() if each.special}
        self._escaper = Escaper(self.backend, self.special_texts)
        self.eos_token: str | None = self.named.get("eos_token")
        self.eos_token_id = self.backend.token_to_id(self.eos_token) if self.eos_token else None
        tokens = range(self.backend.get_vocab_size())
        self._anchor = next(([token] for token in tokens if self.decode([token]).isalnum()), [])
        self._anchor_length = len(self.decode(self._anchor))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check("text", text, str)
        if len(text) < LONG_TEXT:
            encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
        else:  # Unlike `encode`, this lets go of the GIL, so that another thread's steps can go on.
            (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        # Training ends each text with EOS. After a prompt, it would have the model start another.
        has_gained_an_end = len(ids) > 1 and encoding.special_tokens_mask[-1]
        return ids[:-1] if has_gained_an_end else ids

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
        lists = [[ids] if isinstance(ids, int) else ids for ids in map(as_list, sequences)]
        return [self.decode(ids, skip_special_tokens) for ids in lists]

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
        messages = read_messages(conversation, knows_developers=bool(re.search(DEVELOPER, source)))
        supplied = {"tools": tools, "documents": as_list(variables.pop("documents", None))}
        if tokenize and not self.backend.encode_special_tokens:  # or else no text is special
            with refusing(RecursionError, "A message or a tool is nested too deeply. Flatten it."):
                messages, supplied = self._escaper.escape([messages, supplied])
        variables = self.named | variables | supplied
        variables["add_generation_prompt"] = add_generation_prompt
        text = chat.render(source, messages, variables, go_on=continue_final_message)
        if not tokenize:
            return text
        if MARK in text:
            return self._escaper.encode(text)
        return self.encode(text, add_special_tokens=False)  # the template writes any BOS itself

    @cached_property
    def _templates(self) -> dict[str, str]:
        with refusing(UnicodeError, f"A chat template in {self._folder} is not UTF-8. Save it so."):
            return chat.read_templates(self._folder, self._settings.get("chat_template"))
