"""The user's side of a request: its text, its logprobs, and when it is finished."""

import math
import time
from dataclasses import dataclass, replace

from nanoserve.engine.detokenizer import Detokenizer, Spelling
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from nanoserve.runner.sampler import BROKEN_LOGITS, TokenLogprobs
from nanoserve.scheduler.request import Request

NOT_FINITE = "the logits are not finite: the weights hold NaN, or float16 overflowed"


class Completion:
    """One sample. Everything here but the logprobs can be derived from the Request's tokens."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        eos_token_ids: tuple[int, ...],
        streamed: bool,
    ) -> None:
        params = request.params
        self.request = request
        self.tokenizer = tokenizer
        self.stop_token_ids = set(params.stop_token_ids or ())
        self.eos_token_ids = () if params.ignore_eos else eos_token_ids
        # If nobody looks at the text on the way, it is decoded once, at the end.
        self.decodes_each_token = streamed or bool(params.stop)
        self.reported_as: str | None = None  # its parent's id, if that is in the Outbox
        self.logprobs: list[dict[int, Logprob]] = []
        self.prompt_logprobs: list[dict[int, Logprob]] = []  # from the prompt's second token on
        self.has_broken_score = False
        self.finished_time = 0.0
        self.rebuild()

    def commit_prompt(self, logprobs: list[TokenLogprobs]) -> None:
        num_top = self.request.params.prompt_logprobs
        self.prompt_logprobs += [self._describe(entry, num_top) for entry in logprobs]
        if any(math.isnan(entry.values[0]) for entry in logprobs):
            self.has_broken_score = True
        self.request.num_scored = len(self.prompt_logprobs)  # last, as in `commit`

    def commit(self, token: int, logprobs: TokenLogprobs | None) -> None:
        if token == BROKEN_LOGITS or self.has_broken_score:
            return self.finish("abort", NOT_FINITE)
        metrics = self.request.metrics
        if metrics and metrics.first_token_time is None:
            metrics.first_token_time = time.time()
        if logprobs is not None:
            self.logprobs.append(self._describe(logprobs, self.request.params.logprobs))
        self._account_for(token, position=len(self.request.token_ids))
        self.request.token_ids.append(token)  # last: until here, `rebuild` undoes it all

    def rebuild(self) -> None:
        """Derive everything afresh, as an interrupted step may have left it anywhere."""
        request = self.request
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.cumulative_logprob = 0.0
        self.detokenizer = Detokenizer(self.tokenizer, request.params)
        self.spelling = Spelling(self.tokenizer) if request.params.logprobs is not None else None
        num_generated = len(request.token_ids) - request.num_prompt_tokens
        del self.logprobs[num_generated:]
        del self.prompt_logprobs[request.num_scored :]
        if request.matcher:
            request.matcher.reset()
        for position in range(request.num_prompt_tokens, len(request.token_ids)):
            self._account_for(request.token_ids[position], position)

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        self.detokenizer.update(last=True)
        self.request.proposer = None  # its index is large, and a Request outlives its reply
        self.finished_time = time.time()
        self.stop_reason = stop_reason
        self.finish_reason = reason

    def _account_for(self, token: int, position: int) -> None:
        """Add a token to the text and the sums, and finish if it is the last."""
        request = self.request
        index = position - request.num_prompt_tokens  # among the generated tokens
        if self.logprobs:
            self._account_for_logprob(self.logprobs[index], token, position)
        if request.matcher:
            error = request.matcher.advance(token)
            if error:
                return self.finish("abort", f"grammar failed: {error}")
        if token in self.stop_token_ids:
            return self.finish("stop", token)
        if token in self.eos_token_ids:
            return self.finish("stop")
        self.detokenizer.pending.append(token)
        if self.decodes_each_token:
            stop_string = self.detokenizer.update(may_stop=index >= request.params.min_tokens)
            if stop_string:
                return self.finish("stop", stop_string)
        if position + 1 == request.max_length:
            self.finish("length")

    def _account_for_logprob(self, logprobs: dict[int, Logprob], token: int, position: int) -> None:
        self.cumulative_logprob += logprobs[token].logprob
        if self.tokenizer and self.spelling:
            text = self.spelling.add(token, is_last=position + 1 == self.request.max_length)
            logprobs[token] = replace(logprobs[token], decoded_token=text)

    def _describe(self, logprobs: TokenLogprobs, num_top: int | None) -> dict[int, Logprob]:
        """The token itself, and that many of the likeliest."""
        vocab_ranks = [logprobs.vocab_rank, *range(1, (num_top or 0) + 1)]
        described = {}
        for token, value, vocab_rank in zip(logprobs.token_ids, logprobs.values, vocab_ranks):
            text = self.tokenizer.decode_continuation([token]) if self.tokenizer else None
            described[token] = Logprob(logprob=value, rank=vocab_rank, decoded_token=text)
        return described

    @property
    def text(self) -> str:
        return self.detokenizer.text if self.finish_reason else self.detokenizer.settled_text()

    def output(self, index: int) -> CompletionOutput:
        request = self.request
        wants_logprobs = request.params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=self.text,
            token_ids=request.token_ids[request.num_prompt_tokens :],
            logprobs=self.logprobs.copy() if wants_logprobs else None,
            cumulative_logprob=self.cumulative_logprob if wants_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )


@dataclass(eq=False)
class ParentRequest:
    """What a user asked for: one prompt and its `n` samples, each of which is a Request."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    completions: list[Completion]
    metrics: RequestMetrics

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    def output(self) -> RequestOutput:
        first = self.completions[0]  # the only one that scores the prompt
        prompt_logprobs = None
        if first.request.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *first.prompt_logprobs]
        finished = self.finished
        if finished:
            self.metrics.finished_time = max(each.finished_time for each in self.completions)
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=[completion.output(i) for i, completion in enumerate(self.completions)],
            finished=finished,
            num_cached_tokens=first.request.num_cached_tokens or 0,
            prompt_logprobs=prompt_logprobs,
            metrics=self.metrics,
        )
