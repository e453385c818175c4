"""Continuous batching: each step spends a token budget on tokens known but not yet computed.

Running requests go first, oldest first, and then waiting ones while the budget and the blocks last.
A long prompt simply gets what is left of the budget, which is all there is to chunked prefill.
A request is admitted only after all the running ones were served in full. So every running request
is in every step, and only the youngest can be in the middle of its prompt.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.outputs import Stats
from nanoserve.scheduler.adapter_slots import AdapterSlots
from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.request import Request
from nanoserve.scheduler.schedule_batch import ScheduleBatch


class Scheduler:
    def __init__(self, config: EngineConfig, num_blocks: int) -> None:
        self.config, self.stats = config, Stats(total_blocks=num_blocks)
        self.running: dict[int, Request] = {}  # by id, the oldest first
        self.reset([])

    def reset(self, requests: Iterable[Request]) -> None:
        """Start again with an empty pool and these requests waiting. Trusts no earlier state."""
        config = self.config
        self.stats.preemptions += len(self.running)
        self.running = {}
        self.waiting = OrderedDict((request.id, request) for request in requests)
        self.removed: list[int] = []  # what the worker has yet to hear of
        num_blocks = self.stats.total_blocks
        self.pool = BlockPool(num_blocks, config.block_size, config.enable_prefix_caching)
        self.adapter_slots = AdapterSlots(config.max_loras)

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def remove(self, request: Request) -> None:
        if self.waiting.pop(request.id, None) is None:
            del self.running[request.id]
            self.pool.release(request.block_ids)
            self.removed.append(request.id)

    def schedule(self) -> ScheduleBatch:
        batch = ScheduleBatch(self.config.token_budget, self.removed)
        for request in list(self.running.values()):
            if self._make_room(request, batch):
                self._take(request, batch)
        # After a preemption memory is short, and a newcomer would only be preempted in turn.
        while self.waiting and batch.budget and not batch.preempted:
            request = next(iter(self.waiting.values()))
            if not self._admit(request, batch):
                break  # nobody overtakes, so nobody starves
            self._take(request, batch)
        self.removed = []
        self.stats.steps += 1
        return batch

    def _make_room(self, request: Request, batch: ScheduleBatch) -> bool:
        """Give a running request a slot for its newest token. False if it was preempted."""
        while request.id in self.running:
            if len(request.token_ids) <= len(request.block_ids) * self.pool.block_size:
                return True
            if self.pool.num_free:
                self._grow(request, len(request.token_ids), batch)
            else:  # The youngest gives way. It keeps its tokens, and computes them again later.
                youngest = next(reversed(self.running.values()))
                self.remove(youngest)
                self.add(youngest)
                self.waiting.move_to_end(youngest.id, last=False)
                batch.preempted.append(youngest)
                self.stats.preemptions += 1
        return False

    def _admit(self, request: Request, batch: ScheduleBatch) -> bool:
        """Start a waiting request, if a row, blocks for all its tokens and a LoRA slot are free."""
        pool = self.pool
        if len(self.running) == self.config.max_num_seqs:
            return False
        hits = pool.find_prefix(request)
        held_by_others = sum(block in pool.users for block in hits)
        if len(request.token_ids) > (held_by_others + pool.num_free) * pool.block_size:
            return False
        if request.adapter and not self.adapter_slots.assign(request, self.running.values(), batch):
            return False

        self.running[request.id] = self.waiting.pop(request.id)
        batch.admitted.append(request)
        pool.share(hits)
        request.block_ids, batch.new_block_ids[request.id] = hits, hits.copy()
        request.num_published, request.num_sent = len(hits), 0
        request.num_computed = len(hits) * pool.block_size
        self._grow(request, len(request.token_ids), batch)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed
            self.stats.cached_tokens += request.num_computed
        return True

    def _grow(self, request: Request, num_tokens: int, batch: ScheduleBatch) -> None:
        while len(request.block_ids) * self.pool.block_size < num_tokens:
            request.block_ids.append(self.pool.allocate())
            batch.new_block_ids.setdefault(request.id, []).append(request.block_ids[-1])

    def _take(self, request: Request, batch: ScheduleBatch) -> None:
        """Put the request in the step, with as many of its tokens as the budget allows."""
        uncomputed = len(request.token_ids) - request.num_computed
        count = min(uncomputed, batch.budget)
        self.pool.publish(request, request.num_computed + count)
        batch.requests.append(request)
        if request.proposer and uncomputed == 1:
            count += self._add_drafts(request, batch)
        if request.matcher and count >= uncomputed:
            drafts = batch.drafts.get(request.id, [])
            batch.grammar_masks[request.id] = request.matcher.masks(drafts)
        batch.num_tokens.append(count)
        batch.budget -= count

    def _add_drafts(self, request: Request, batch: ScheduleBatch) -> int:
        """Drafts are only guesses, so they leave a token and a block for each later request."""
        assert request.proposer is not None
        later, known = len(self.running) - len(batch.requests), len(request.token_ids)
        room = (len(request.block_ids) + max(0, self.pool.num_free - later)) * self.pool.block_size
        limit = min(batch.budget - 1 - later, request.max_length - 1 - known, room - known)
        drafts = request.proposer.propose(request.token_ids)[:limit]
        if request.matcher:
            drafts = request.matcher.allowed_start(drafts)
        if drafts:
            batch.drafts[request.id] = drafts
            self._grow(request, known + len(drafts), batch)
            self.stats.draft_tokens += len(drafts)
        return len(drafts)

    def verify(self, batch: ScheduleBatch, sampled: list[int]) -> Iterator[tuple[Request, range]]:
        """Count the step's tokens as computed. Yields each request's logits rows that are valid.

        A draft's row was computed as if the draft were right. So rows are valid up to and including
        the first whose sample differs from the next draft. Noise is keyed by position, so these
        are the very tokens that plain decoding would have drawn.
        """
        row = 0
        for request, count in zip(batch.requests, batch.num_tokens):
            drafts, accepted = batch.drafts.get(request.id, ()), 0
            while accepted < len(drafts) and sampled[row + accepted] == drafts[accepted]:
                accepted += 1
                self.stats.accepted_draft_tokens += 1
            request.num_computed += count - len(drafts) + accepted
            if request.num_computed >= len(request.token_ids):  # else more of its prompt remains
                yield request, range(row, row + accepted + 1)
                row += len(drafts) + 1
