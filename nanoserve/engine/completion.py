"""The user's side of a request: its text, its logprobs, and when it is finished."""

from dataclasses import dataclass

from nanoserve.engine.detokenizer import Detokenizer
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.outputs import CompletionOutput, Logprob, RequestOutput
from nanoserve.runner.sampler import RowLogprobs
from nanoserve.scheduler.request import Request


class Completion:
    """One sample. Everything here but the logprobs can be derived from the Request's tokens."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, eos: tuple[int, ...], streamed: bool
    ) -> None:
        params = request.params
        self.request, self.tokenizer = request, tokenizer
        self.stop_tokens = {*(() if params.ignore_eos else eos), *(params.stop_token_ids or ())}
        self.watched = streamed or bool(params.stop)  # if not, the text is decoded once, at the end
        self.logprobs: list[dict[int, Logprob]] = []
        self.rebuild()

    def commit(self, token: int, logprobs: RowLogprobs | None) -> None:
        if logprobs is not None:
            self.logprobs.append(self._describe(*logprobs))
        self._digest(token, len(self.request.token_ids) + 1)
        self.request.token_ids.append(token)  # last: until here, `rebuild` undoes it all

    def rebuild(self) -> None:
        """Derive everything afresh, as an interrupted step may have left it anywhere."""
        request = self.request
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.cumulative_logprob = 0.0
        self.detokenizer = Detokenizer(self.tokenizer, request.params)
        del self.logprobs[len(request.token_ids) - request.num_prompt_tokens :]
        if request.matcher:
            request.matcher.reset()
        for position in range(request.num_prompt_tokens, len(request.token_ids)):
            self._digest(request.token_ids[position], position + 1)

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        self.detokenizer.update(last=True)
        self.stop_reason, self.finish_reason = stop_reason, reason

    def _digest(self, token: int, length: int) -> None:
        """Account for the token that brings the sequence to `length`."""
        request = self.request
        params, count = request.params, length - request.num_prompt_tokens
        if self.logprobs:
            self.cumulative_logprob += self.logprobs[count - 1][token].logprob
        if request.matcher and (error := request.matcher.advance(token)):
            return self.finish("abort", f"grammar failed: {error}")
        if token in self.stop_tokens:
            return self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
        self.detokenizer.pending.append(token)
        if self.watched and (stop := self.detokenizer.update(may_stop=count > params.min_tokens)):
            return self.finish("stop", stop)
        if length == request.max_length:
            self.finish("length")

    def _describe(self, rank: int, ids: list[int], values: list[float]) -> dict[int, Logprob]:
        ranks = rank, *range(1, 1 + (self.request.params.logprobs or 0))
        decode = self.tokenizer.decode_continuation if self.tokenizer else lambda _: None
        return {i: Logprob(value, r, decode([i])) for i, value, r in zip(ids, values, ranks)}

    @property
    def text(self) -> str:
        return self.detokenizer.text if self.finish_reason else self.detokenizer.settled_text()

    def output(self, index: int) -> CompletionOutput:
        request, wanted = self.request, self.request.params.logprobs is not None
        return CompletionOutput(
            index, self.text, request.token_ids[request.num_prompt_tokens :],
            self.logprobs.copy() if wanted else None, self.cumulative_logprob if wanted else None,
            self.finish_reason, self.stop_reason,
        )  # fmt: skip


@dataclass(eq=False)
class Job:
    """One prompt and its `n` samples. Each sample is a Request of its own to the scheduler."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    completions: list[Completion]

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    def output(self) -> RequestOutput:
        samples = [completion.output(i) for i, completion in enumerate(self.completions)]
        num_cached = self.completions[0].request.num_cached_tokens or 0
        return RequestOutput(
            self.request_id, self.prompt, self.prompt_token_ids, samples, self.finished, num_cached
        )
