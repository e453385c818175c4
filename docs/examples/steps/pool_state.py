"""What a scheduler's block pool says of itself. A student's may lack any part, and says less."""

from contextlib import suppress
from typing import Any


def num_free(scheduler: Any) -> int | None:
    with suppress(Exception):
        return int(scheduler.pool.num_free)
    return None


def cached_blocks(scheduler: Any) -> set[int]:
    with suppress(Exception):
        return {int(block) for block in scheduler.pool.cached}
    return set()


def blocks_in_use(scheduler: Any) -> set[int]:
    with suppress(Exception):
        return {int(block) for block in scheduler.pool.users}
    return set()


def lost_blocks(scheduler: Any) -> set[int]:
    """Those that were handed out once, and are now neither in use, nor cached, nor empty."""
    with suppress(Exception):
        pool = scheduler.pool
        return set(range(pool.num_touched)).difference(pool.users, pool.cached, pool.emptied)
    return set()
