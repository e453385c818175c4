"""Keeps a CPU's memory from filling up with prefixes that nobody asks for again.

A GPU has paid for its whole cache, so the pool evicts only when every block has been touched. A CPU
pays for a block when it first writes it. So beyond a limit, we evict rather than touch another.
Blocks in use are never limited, and the limit grows when an evicted prefix is asked for again.
"""

from collections import OrderedDict
from itertools import islice

from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.request import Request

FIRST_SHARE = 0.2  # of the pool, so a small machine has a small limit


class CacheLimit:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.most_touched = int(FIRST_SHARE * pool.num_blocks)
        # The hashes that were last hit or evicted, the oldest first. If a block has one of these,
        # then somebody has asked for it a second time.
        self.remembered: OrderedDict[bytes, None] = OrderedDict()

    def note_admission(self, request: Request, hits: list[int]) -> None:
        """Remember the request's hits, and make room for the rest if we evicted it too early."""
        pool = self.pool
        for block in hits:
            self._remember(pool.hash_of[block])
        was_looked_up = len(hits) < len(request.block_hashes)
        if was_looked_up and request.block_hashes[len(hits)] in self.remembered:
            num_missed = len(request.token_ids) // pool.block_size - len(hits)
            self.most_touched = max(self.most_touched, pool.num_touched) + num_missed

    def evict_if_reached(self) -> None:
        """Empty a cached block, if the next `allocate` would touch one beyond the limit."""
        pool = self.pool
        would_touch = not pool.emptied and pool.num_touched < pool.num_blocks
        if would_touch and pool.num_touched >= self.most_touched and pool.cached:
            block = self._least_wanted()
            del pool.cached[block]
            digest = pool.hash_of.pop(block)
            del pool.block_of[digest]
            pool.emptied.append(block)
            self._remember(digest)

    def _least_wanted(self) -> int:
        """The oldest cached block that was asked for only once, or else the oldest of all."""
        cached = self.pool.cached
        for block in islice(cached, len(cached) // 2):  # the newer half is yet to have its chance
            if self.pool.hash_of[block] not in self.remembered:
                return block
        return next(iter(cached))

    def _remember(self, digest: bytes) -> None:
        self.remembered[digest] = None
        self.remembered.move_to_end(digest)
        if len(self.remembered) > self.pool.num_blocks:
            self.remembered.popitem(last=False)
