"""Reads a tokenizer from the files that transformers writes: tokenizer.json, and its settings."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from nanoserve.loading.hub import read_json
from nanoserve.refusals import BadValue, refusing

SETTINGS_FILES = "chat_template.json", "special_tokens_map.json", "tokenizer_config.json"
TRAITS = {"single_word", "lstrip", "rstrip", "normalized", "special"}
# The order in which transformers gives ids to special tokens that are only named.
NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"


def read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in SETTINGS_FILES:  # a later file overrides an earlier one
        saved = read_json(folder / name, required=False)
        settings |= {key: value for key, value in saved.items() if value is not None}
    if isinstance(settings.get("extra_special_tokens"), dict):  # then each has a name of its own
        settings |= settings.pop("extra_special_tokens")
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token and its like."""
    names = [*NAMES, *(name for name in settings if name.endswith("_token"))]
    return {n: _text_of(settings[n]) for n in names if isinstance(settings.get(n), str | dict)}


def _text_of(token: str | dict) -> str:
    """A token is saved as its text, or as an object that has the text."""
    return token["content"] if isinstance(token, dict) else token


def read_backend(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """The settings may declare tokens that tokenizer.json lacks, with their ids or only by name."""
    # The library raises nothing more precise.
    with refusing(Exception, f"{path} cannot be read. Download it again."):
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    declared = settings.get("added_tokens_decoder", {})
    is_special = _added_tokens(backend)
    for token in sorted(declared, key=int):
        text = declared[token]["content"]
        if text not in is_special or (declared[token].get("special") and not is_special[text]):
            traits = {name: declared[token][name] for name in TRAITS & declared[token].keys()}
            backend.add_tokens([AddedToken(text, **traits)])
            if backend.token_to_id(text) != int(token):
                raise BadValue(
                    f"tokenizer_config.json makes {text!r} token {token}, which does not fit "
                    f"{path}. Take both files from the same training run."
                )
    is_special = _added_tokens(backend)
    named = [text for text in named_tokens(settings).values() if not is_special.get(text)]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    listed = [text for text in map(_text_of, extra) if text and text not in is_special]
    backend.add_special_tokens(named + listed)
    return backend


def _added_tokens(backend: Tokenizer) -> dict[str, bool]:
    """Whether each is special, by its text."""
    return {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
