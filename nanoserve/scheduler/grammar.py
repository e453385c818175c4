"""Constrained decoding, through llguidance. A matcher stays with its request; only masks cross."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from nanoserve.loading import grammar_source
from nanoserve.loading.grammar_source import MAX_DELAY, MAX_SIZE, TOO_SLOW, Delay, Trials
from nanoserve.loading.model_config import ModelConfig
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.refusals import BadValue


@dataclass
class Matcher:
    """How far one reply has come through its grammar."""

    start: Any
    eos_token_ids: tuple[int, ...]
    stop_token_ids: list[int]  # the request's own, which llguidance does not know
    spellings: dict[int, list[int]]  # added tokens, such as <think>, as ordinary tokens
    delay: Delay  # shared with the other samples of its request
    forget_start: Callable[[], None]  # its copies share their tables, so a failure spoils them all

    def reset(self) -> None:
        """`Completion.rebuild` calls this, before the first token too."""
        self.state = self.start.deep_copy()

    def advance(self, token: int) -> str:
        """Take a sampled token. Returns an error, if any: a failed matcher allows only EOS."""
        error = TOO_SLOW if self.delay.seconds > MAX_DELAY else self._consume(token)
        if error:
            self.forget_start()
        return error

    def _consume(self, token: int) -> str:
        if token in self.eos_token_ids:
            if not self.state.is_error() and not self.state.is_accepting():
                return "the grammar cannot be completed with this vocabulary"
        elif token in self.stop_token_ids and self.state.is_accepting():
            return ""
        elif token in self.spellings and not self.state.validate_tokens([token]):
            # llguidance forces such a token where a pattern has its text, and then refuses it.
            self.state.consume_tokens(self.spellings[token])
        else:
            self.state.consume_token(token)
        return self.state.get_error().partition("\n")[0]

    def allowed_start(self, drafts: list[int], step: int) -> list[int]:
        """The drafts up to the first that the grammar forbids, or that ends the reply."""
        if self.delay.seconds > MAX_DELAY:
            return []
        with self.delay.timing(step):
            allowed = drafts[: self.state.validate_tokens(drafts)]
        return list(takewhile(lambda token: token not in self.eos_token_ids, allowed))

    def masks(self, drafts: list[int], step: int) -> list[bytes]:
        """The tokens allowed next, as packed bits; and again after each draft."""
        if self.delay.seconds > MAX_DELAY:  # `advance` is about to end the reply
            return []
        with self.delay.timing(step):
            masks = [self._mask(self.state)]
            if drafts:  # on a copy: a draft that is never accepted must not fail the reply
                ahead = self.state.deep_copy()
                for token in drafts:
                    ahead.consume_token(token)
                    masks.append(self._mask(ahead))
        return masks

    def _mask(self, state: Any) -> bytes:
        mask = state.compute_bitmask()
        if not self.stop_token_ids or not state.is_accepting():
            return mask
        with_stops = bytearray(mask)  # wherever the grammar may end, a stop token may end it
        for token in self.stop_token_ids:
            with_stops[token // 8] |= 1 << (token % 8)
        return bytes(with_stops)


class GrammarCompiler:
    """Made on first use, since llguidance takes a while to index the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, model_config: ModelConfig, trials: Trials) -> None:
        try:
            import llguidance
        except ImportError:
            raise BadValue("structured_outputs needs `pip install llguidance`.") from None
        self.eos_token_ids = model_config.eos_token_ids
        if not self.eos_token_ids:
            raise BadValue("A grammar needs a way to end: give config.json an eos_token_id.")
        specials = tokenizer.special_texts.items()
        self.special_texts = {i: text for i, text in specials if i < model_config.vocab_size}
        # A tokenizer may have more tokens than the model. The sampler ignores their bits.
        vocab_size = max(model_config.vocab_size, tokenizer.backend.get_vocab_size())
        added = tokenizer.backend.get_added_tokens_decoder()
        # Its process starts up while the vocabulary is indexed.
        trials.prepare([entry.content for entry in added.values()], vocab_size)
        vocabulary = llguidance.LLTokenizer(
            tokenizer.backend.to_str(), vocab_size, list(self.eos_token_ids)
        )
        self.spellings = {
            token: vocabulary.greedy_tokenize(entry.content)
            for token, entry in added.items()
            if not entry.special
        }
        self._try = lru_cache(32)(trials.run)
        self._compile = lru_cache(32)(partial(_compile, vocabulary))

    def matchers(self, params: SamplingParams) -> list[Matcher]:
        """One for each of the request's samples."""
        assert params.structured_outputs is not None
        ((kind, source),) = params.structured_outputs.given().items()
        if kind == "json_object":
            kind = "json"
            source = {"type": "object"}
        try:
            text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
            if len(text) > MAX_SIZE:
                raise ValueError(f"it has {len(text):,} characters. Keep to {MAX_SIZE:,}.")
            start = self._compile(self._try(kind, text, params.n))
        except (ValueError, RecursionError) as error:
            reason = " ".join(str(error).split())[:400]
            raise BadValue(f"The grammar ({kind}) is invalid or not supported: {reason}") from None
        stop_token_ids = list(params.stop_token_ids or ())
        for token, special in self.special_texts.items():  # one may be given as a stop string
            if special in (params.stop or ()):
                stop_token_ids.append(token)
        shared = start, self.eos_token_ids, stop_token_ids, self.spellings, Delay()
        return [Matcher(*shared, forget_start=self._compile.cache_clear) for _ in range(params.n)]


def _compile(vocabulary: Any, grammar: str) -> Any:
    return grammar_source.with_a_deep_stack(partial(_start, vocabulary, grammar))


def _start(vocabulary: Any, grammar: str) -> Any:
    start = grammar_source.new_matcher(vocabulary, grammar)
    start.compute_bitmask()  # a bad grammar does not raise, and some fail only now
    if start.is_error():
        raise ValueError(start.get_error())
    return start
