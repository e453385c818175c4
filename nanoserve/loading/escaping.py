"""Keeps a message's text from becoming a special token, such as the one that ends a turn.

A template writes its own special tokens and the users' words into one string. So the words are
escaped first: where they spell a special token, its "<" gives way to a code. A tokenizer looks for
special tokens before it normalises the rest, and so a normaliser can put the "<" back too late.
"""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, normalizers

from nanoserve.options.checks import as_list
from nanoserve.refusals import BadValue

MARK = str(secrets.randbits(128))  # nobody can guess it, and no template's filter changes digits


class Escaper:
    def __init__(self, backend: Tokenizer, special_texts: dict[int, str]) -> None:
        self.backend = backend
        self.special_texts = special_texts
        self.pattern = re.compile("|".join(map(re.escape, special_texts.values())))
        self.codes = {ord(text[0]): f"{MARK}{ord(text[0]):07}" for text in special_texts.values()}

    def escape(self, value: Any) -> Any:
        """A copy of messages or tools, with every text in them escaped."""
        value = as_list(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            return self.pattern.sub(lambda match: match[0].translate(self.codes), value)
        return value

    @cached_property
    def unescaping_backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.backend.to_str())
        steps = [normalizers.Replace(code, chr(first)) for first, code in self.codes.items()]
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
        added = backend.get_added_tokens_decoder().values()
        # These would be looked for after the normaliser. Added again, they are looked for before.
        backend.add_special_tokens([t.content for t in added if t.special and t.normalized])
        return backend

    def encode(self, text: str) -> list[int]:
        (encoding,) = self.unescaping_backend.encode_batch([text], add_special_tokens=False)
        # A special token of one character, as with pad_token="!", may be its only spelling.
        found = [token for token in encoding.ids if len(self.special_texts.get(token, "")) > 1]
        if len(found) > len(self.pattern.findall(text)):
            raise BadValue("A message spells a special token that has no other form. Reword it.")
        return encoding.ids
