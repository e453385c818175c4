"""Constrained decoding, through llguidance. A matcher stays with its request; only masks cross."""

import json
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.sampling_params import StructuredOutputsParams

MAX_SIZE = 200_000  # characters
WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"  # unbounded, a model can pad its JSON for ever


class Matcher:
    """How far one reply has come through its grammar."""

    def __init__(self, start: Any, eos_token_ids: tuple[int, ...]) -> None:
        self.start = start
        self.eos_token_ids = eos_token_ids
        self.reset()

    def reset(self) -> None:
        self.state = self.start.deep_copy()

    def advance(self, token: int) -> str:
        """Take a sampled token. Returns an error, if any: a failed matcher allows only EOS."""
        if token not in self.eos_token_ids:
            self.state.consume_token(token)
        elif not self.state.is_error() and not self.state.is_accepting():
            return "the grammar cannot be completed with this vocabulary"
        return self.state.get_error().partition("\n")[0]

    def allowed_start(self, drafts: list[int]) -> list[int]:
        """The drafts up to the first that the grammar forbids, or that ends the reply."""
        allowed = drafts[: self.state.validate_tokens(drafts)]
        return list(takewhile(lambda token: token not in self.eos_token_ids, allowed))

    def masks(self, drafts: list[int]) -> list[bytes]:
        """The tokens allowed next, as packed bits; and again after each draft."""
        masks = [self.state.compute_bitmask()]
        if drafts:  # on a copy: a draft that is never accepted must not be able to fail the reply
            ahead = self.state.deep_copy()
            for token in drafts:
                ahead.consume_token(token)
                masks.append(ahead.compute_bitmask())
        return masks


class GrammarCompiler:
    """Made on first use, since llguidance takes a while to index the vocabulary."""

    def __init__(self, tokenizer_json: str, model_config: ModelConfig) -> None:
        try:
            import llguidance
        except ImportError:
            raise ValueError("structured_outputs needs `pip install llguidance`.") from None
        self.eos_token_ids = model_config.eos_token_ids
        if not self.eos_token_ids:
            raise ValueError("A grammar needs a way to end: give config.json an eos_token_id.")
        vocabulary = llguidance.LLTokenizer(
            tokenizer_json, model_config.vocab_size, list(self.eos_token_ids)
        )
        self._compile = lru_cache(32)(partial(_compile, vocabulary))

    def matcher(self, params: StructuredOutputsParams) -> Matcher:
        ((kind, source),) = params.given().items()
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        if len(text) > MAX_SIZE:
            raise ValueError(f"The {kind} has {len(text):,} characters. Keep to {MAX_SIZE:,}.")
        return Matcher(self._compile(kind, text), self.eos_token_ids)


def _compile(vocabulary: Any, kind: Any, text: str) -> Any:
    from llguidance import LLMatcher, grammar_from

    try:
        if kind == "json":
            schema = json.loads(text)
            if isinstance(schema, dict):
                schema.pop("x-guidance", None)  # it could lift the bound on whitespace
            options: Any = {"whitespace_pattern": WHITESPACE}
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)
        else:
            grammar = grammar_from(kind, text)
        start = LLMatcher(vocabulary, grammar, log_level=0)
        start.compute_bitmask()  # a bad grammar does not raise, and some fail only now
        if start.is_error():
            raise ValueError(start.get_error())
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())[:400]
        raise ValueError(f"The grammar ({kind}) is invalid or not supported: {reason}") from None
    return start
