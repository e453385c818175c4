"""Turns a growing list of tokens into growing text, and finds stop strings in it."""

from collections.abc import Iterable

from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.sampling_params import SamplingParams

BROKEN = "\ufffd"  # what a decoder writes for a character that lacks some of its bytes
MAX_HELD = 16  # tokens; without a bound, a run of stray bytes would cost quadratic time


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self.stops = params.stop or ()
        self.text = ""
        self.pending: list[int] = []  # the tokens since the text last ended on a whole character
        self._num_taken = 0  # how many of their characters are in `text` already
        self._num_settled = 0  # characters that cannot be the start of a stop string

    def update(self, may_stop: bool = False, last: bool = False) -> str | None:
        """Decode what is pending. If that completes a stop string, cut there and return it."""
        old_length = len(self.text)
        newest = self.pending[-1:]
        decoded = self._decode(self.pending)
        if last or not decoded.endswith(BROKEN):
            self.text += decoded[self._num_taken :]
            self._clear_pending()
        elif len(self.pending) < MAX_HELD:
            whole = decoded.rstrip(BROKEN)
            self.text += whole[self._num_taken :]
            self._num_taken = max(self._num_taken, len(whole))
        else:
            # Only the last character can still be completed. It spans under four tokens, not
            # counting those that have no text, such as skipped special ones.
            self.text += decoded[self._num_taken : -1]
            with_text = [token for token in self.pending if self._decode([token])]
            self.pending = with_text[-3:]
            self._num_taken = max(0, len(self._decode(self.pending)) - 1)
        if not may_stop or not self.stops:
            return None
        return self._cut_at_stop(old_length, self.stops) or self._cut_at_special(newest)

    def settled_text(self) -> str:
        """The text without an ending that may yet turn out to be the start of a stop string."""
        if not self.stops or self.params.include_stop_str_in_output:
            return self.text
        # What is settled stays so, which keeps the cost of a step low however long the stops are.
        while self._num_settled < len(self.text):
            ending = self.text[self._num_settled :]
            if any(stop.startswith(ending) and stop != ending for stop in self.stops):
                break
            self._num_settled += 1
        return self.text[: self._num_settled]

    def _decode(self, token_ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        return self.tokenizer.decode_continuation(token_ids, self.params.skip_special_tokens)

    def _clear_pending(self) -> None:
        self.pending = []
        self._num_taken = 0

    def _cut_at_stop(self, old_length: int, stops: Iterable[str]) -> str | None:
        """Find the earliest stop string that ends in the new text."""
        matches = []
        for stop in stops:
            start = self.text.find(stop, max(0, old_length - len(stop) + 1))
            if start >= 0:
                matches.append((start, stop))
        if not matches:
            return None
        start, stop = min(matches)
        self.text = self.text[:start]
        if self.params.include_stop_str_in_output:
            self.text += stop
        self._clear_pending()
        return stop

    def _cut_at_special(self, tokens: list[int]) -> str | None:
        """A special token is left out of the text, but a stop string may end with it."""
        if not tokens or self.tokenizer is None or not self.params.skip_special_tokens:
            return None
        special = self.tokenizer.special_texts.get(tokens[0])
        if special is None:
            return None
        without = self.text
        self.text += special
        stop = self._cut_at_stop(len(without), [stop for stop in self.stops if special in stop])
        if stop is None:
            self.text = without
        return stop


class Spelling:
    """What each token adds to the text. One that holds only part of a character adds nothing."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.detokenizer = Detokenizer(tokenizer, SamplingParams(skip_special_tokens=False))

    def add(self, token: int, is_last: bool) -> str:
        self.detokenizer.text = ""
        self.detokenizer.pending.append(token)
        self.detokenizer.update(last=is_last)
        return self.detokenizer.text
