"""What one request asks for: how to choose its tokens, and when to stop. The names are vLLM's."""

from dataclasses import dataclass
from typing import Any

from nanoserve.options.checks import Options, check, check_list, option
from nanoserve.refusals import BadValue

MAX_LOGPROBS = 20
MAX_TOKEN_LIST = 1024  # entries in logit_bias, and in stop_token_ids
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_COPIED_TOKENS = 2**26  # n times the prompt's length: each sample has its own copy
BIG = 2**31 - 1
SEEDS = -(2**63), 2**64 - 1


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams(Options):
    """Constrain the reply to a regex, a JSON schema, a choice of texts, a grammar or any JSON."""

    regex: str | None = option(None, "a regular expression")
    json: str | dict[str, Any] | None = None
    choice: list[str] | None = None
    grammar: str | None = option(None, "in Lark's or in llama.cpp's (GBNF) notation")
    json_object: bool | None = option(None, "any JSON object")

    def __post_init__(self) -> None:
        if len(self.given()) != 1:
            raise BadValue(
                "StructuredOutputsParams takes exactly one of regex, json, choice, grammar and "
                "json_object=True."
            )
        Options.__post_init__(self)
        if not isinstance(self.json, dict | None):
            check("json, unless it is a dict,", self.json, str)
        if self.choice is not None and not check_list("choice", self.choice, str, 10_000):
            raise BadValue("choice is empty. Give at least one text.")

    def given(self) -> dict[str, Any]:
        """The fields that are set, by name."""
        fields: dict[str, Any] = {"regex": self.regex, "json": self.json, "choice": self.choice}
        fields |= {"grammar": self.grammar, "json_object": self.json_object or None}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(slots=True, kw_only=True)
class SamplingParams(Options):
    """The order is: masks and bias, penalties, then argmax or temperature, min-p, top-k, top-p."""

    n: int = option(1, "samples per prompt", 1, 4096)
    temperature: float = option(1.0, "0 always takes the likeliest token", 0, 10**6)
    top_p: float = option(1.0, "keep the likeliest tokens that add up to this", 1e-30, 1)
    top_k: int = option(0, "keep this many of the likeliest tokens; 0 keeps all", -1, BIG)
    min_p: float = option(0.0, "drop tokens below this share of the top probability", 0, 1)
    seed: int | None = option(None, "makes the samples repeatable", *SEEDS)
    max_tokens: int | None = option(16, "the most tokens to generate", 1, BIG)
    min_tokens: int = option(0, "do not stop before this many tokens", 0, BIG)
    ignore_eos: bool = option(False, "go on past the end-of-sequence token")
    include_stop_str_in_output: bool = option(False, "keep a stop string in the text")
    skip_special_tokens: bool = option(True, "leave special tokens out of the text")
    detokenize: bool = option(True, "False leaves the text empty")
    logprobs: int | None = option(None, "report this many top log-probabilities", 0, MAX_LOGPROBS)
    prompt_logprobs: int | None = option(None, "the same for each prompt token", 0, MAX_LOGPROBS)
    repetition_penalty: float = option(1.0, "above 1, avoid tokens seen so far", 1e-6, 10**6)
    presence_penalty: float = option(0.0, "taken off tokens already generated", -2, 2)
    frequency_penalty: float = option(0.0, "taken off for each time a token was generated", -2, 2)
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        Options.__post_init__(self)
        if self.seed == -1:  # vLLM's way to ask for none
            self.seed = None
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = check_list("stop", [] if stop is None else stop, str, MAX_STOPS)
        for text in self.stop:
            check("the length of a stop string", len(text), int, (1, MAX_STOP_LENGTH))
        if self.stop and not self.detokenize:
            raise BadValue("A stop string needs the text. Drop detokenize=False.")
        ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = check_list("stop_token_ids", ids, int, MAX_TOKEN_LIST)
        if self.logit_bias is not None:
            bias = check("logit_bias", self.logit_bias, dict)
            tokens = check_list("logit_bias's keys", [*bias], int, MAX_TOKEN_LIST)
            values = check_list("logit_bias", [*bias.values()], float, BIG, (-1e9, 1e9))
            self.logit_bias = dict(zip(tokens, values))
        if self.min_tokens > (self.max_tokens or BIG):
            raise BadValue(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}.")
        if self.structured_outputs is not None:
            check("structured_outputs", self.structured_outputs, StructuredOutputsParams)
            if self.min_tokens or self.ignore_eos:
                raise BadValue("A grammar ends its own reply. Drop min_tokens and ignore_eos.")

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)
