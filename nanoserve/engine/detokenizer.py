"""Turns a growing list of tokens into growing text, and finds stop strings in it."""

from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.sampling_params import SamplingParams

BROKEN = "\ufffd"  # what a decoder writes for a character that lacks some of its bytes
MAX_HELD = 16  # tokens; without a bound, a run of stray bytes would cost quadratic time


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams) -> None:
        self.tokenizer, self.params, self.stops = tokenizer, params, params.stop or ()
        self.text = ""
        self.pending: list[int] = []  # the tokens since the text last ended on a whole character
        self._taken = 0  # how many of their characters are in `text` already

    def update(self, may_stop: bool = False, last: bool = False) -> str | None:
        """Decode what is pending. If that completes a stop string, cut there and return it."""
        decoded, old_length = self._decode(self.pending), len(self.text)
        if last or not decoded.endswith(BROKEN):
            self.text += decoded[self._taken :]
            self.pending, self._taken = [], 0
        elif len(self.pending) < MAX_HELD:
            whole = decoded.rstrip(BROKEN)
            self.text += whole[self._taken :]
            self._taken = max(self._taken, len(whole))
        else:  # Only the last character can still be completed. It spans under four tokens, not
            # counting those that have no text, such as skipped special ones.
            self.text += decoded[self._taken : -1]
            self.pending = [token for token in self.pending if self._decode([token])][-3:]
            self._taken = max(0, len(self._decode(self.pending)) - 1)
        return self._cut_at_stop(old_length) if may_stop else None

    def settled_text(self) -> str:
        """The text without an ending that may yet turn out to be the start of a stop string."""
        text, end = self.text, len(self.text)
        for stop in () if self.params.include_stop_str_in_output else self.stops:
            starts = range(max(0, len(text) - len(stop) + 1), end)
            end = next((start for start in starts if stop.startswith(text[start:])), end)
        return text[:end]

    def _decode(self, token_ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        return self.tokenizer.decode_continuation(token_ids, self.params.skip_special_tokens)

    def _cut_at_stop(self, old_length: int) -> str | None:
        found = [(self.text.find(s, max(0, old_length - len(s) + 1)), s) for s in self.stops]
        start, stop = min((match for match in found if match[0] >= 0), default=(0, None))
        if stop is not None:
            self.text = self.text[: start + len(stop) * self.params.include_stop_str_in_output]
            self.pending, self._taken = [], 0
        return stop
