"""Speculative decoding's guesses, or drafts, by n-gram lookup.

If the last few tokens occurred before, guess that what followed them then will follow again.

Each request has its own proposer. Anything with this `propose` can take its place, since a wrong
draft costs time and never changes the answer.
"""

from nanoserve.options.engine_config import SpeculativeConfig


class NgramProposer:
    def __init__(self, config: SpeculativeConfig) -> None:
        self.num_drafts = config.num_speculative_tokens
        self.sizes = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)
        self.ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self.num_indexed = 0

    def propose(self, token_ids: list[int]) -> list[int]:
        """`token_ids` only grows. Each token is indexed once, so a long context costs no more."""
        length = len(token_ids)
        for size in self.sizes:
            for end in range(max(size, self.num_indexed), length):
                self.ends[tuple(token_ids[end - size : end])] = end
        self.num_indexed = length
        for size in self.sizes:  # the longest first
            start = self.ends.get(tuple(token_ids[-size:]))
            if start is not None:
                # A match close to the end means a short loop, so go round it again.
                loop_length = length - start
                return [token_ids[start + i % loop_length] for i in range(self.num_drafts)]
        return []
