"""The user's side of a request: its text, and when it is finished."""

import time
from dataclasses import dataclass

from nanoserve.engine.detokenizer import Detokenizer
from nanoserve.engine.logprobs import LogprobLists
from nanoserve.engine.stop_strings import StopFinder
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.outputs import CompletionOutput, RequestMetrics, RequestOutput
from nanoserve.runner.logprobs import TokenLogprobs
from nanoserve.runner.sampler import BROKEN_LOGITS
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
        self.streamed = streamed
        self.reported_as: str | None = None  # its parent's id, if that is in the Outbox
        self.logprobs = None
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self.logprobs = LogprobLists(request, tokenizer)
        self.finished_time = 0.0

        # These follow from the tokens, and `rebuild` works them out.
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._text = ""
        self.detokenizer: Detokenizer | None = None
        self.stop_finder: StopFinder | None = None
        self.rebuild()

    def commit(self, token: int, logprobs: TokenLogprobs | None) -> None:
        if token == BROKEN_LOGITS or (self.logprobs and self.logprobs.has_nan):
            return self.finish("abort", NOT_FINITE)
        metrics = self.request.metrics
        if metrics and metrics.first_token_time is None:
            metrics.first_token_time = time.time()
        if self.logprobs and logprobs:
            self.logprobs.add_reply(logprobs)
        self._account_for(token, position=len(self.request.token_ids))
        self.request.token_ids.append(token)  # last: until here, `rebuild` undoes it all

    def rebuild(self) -> None:
        """Derive everything afresh, as an interrupted step may have left it anywhere."""
        request = self.request
        self.finish_reason = None
        self.stop_reason = None
        self._text = ""
        if self.tokenizer:
            self.detokenizer = Detokenizer(self.tokenizer, request.params.skip_special_tokens)
        if self.tokenizer and request.params.stop:
            self.stop_finder = StopFinder(request.params, self.tokenizer)
        if self.logprobs:
            self.logprobs.restart()
        if request.matcher:
            request.matcher.reset()
        for position in range(request.num_prompt_tokens, len(request.token_ids)):
            self._account_for(request.token_ids[position], position)

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self.detokenizer:
            self._text += self.detokenizer.flush()
        self.request.proposer = None  # its index is large, and a Request outlives its reply
        self.finished_time = time.time()
        self.stop_reason = stop_reason
        self.finish_reason = reason

    def _account_for(self, token: int, position: int) -> None:
        """Tell the logprobs, the grammar and the text of one more token."""
        if self.logprobs and self.logprobs.reply:
            self.logprobs.account_for(token, position)
        if self.request.matcher:
            error = self.request.matcher.advance(token)
            if error:
                return self.finish("abort", f"grammar failed: {error}")
        new_text = self._add_text(token)
        self._check_stop(token, position, new_text)

    def _check_stop(self, token: int, position: int, new_text: str) -> None:
        """Finish if this token is the last: by its id, by a stop string, or by the length."""
        request = self.request
        if token in self.stop_token_ids:
            return self.finish("stop", token)
        if token in self.eos_token_ids:
            return self.finish("stop")
        may_stop = position - request.num_prompt_tokens >= request.params.min_tokens
        if self.stop_finder and may_stop:
            found = self.stop_finder.find(self._text, len(new_text), token)
            if found:
                stop, self._text = found
                self.detokenizer = None  # what it holds lies after the stop
                return self.finish("stop", stop)
        if position + 1 == request.max_length:
            self.finish("length")

    def _add_text(self, token: int) -> str:
        is_stop_token = token in self.stop_token_ids or token in self.eos_token_ids
        if self.detokenizer is None or is_stop_token:
            return ""
        if not self.streamed and not self.stop_finder:  # nobody looks, so decode once, at the end
            self.detokenizer.held.append(token)
            return ""
        new_text = self.detokenizer.add(token)
        self._text += new_text
        return new_text

    @property
    def text(self) -> str:
        if self.stop_finder and not self.finish_reason:
            return self.stop_finder.settled(self._text)
        return self._text

    def output(self, index: int) -> CompletionOutput:
        request = self.request
        logprobs = None if request.params.logprobs is None else self.logprobs
        return CompletionOutput(
            index=index,
            text=self.text,
            token_ids=request.token_ids[request.num_prompt_tokens :],
            logprobs=logprobs.reply.copy() if logprobs else None,
            cumulative_logprob=logprobs.total if logprobs else None,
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
        if first.logprobs and first.request.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *first.logprobs.prompt]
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
