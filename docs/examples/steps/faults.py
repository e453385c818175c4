"""Faults of a scheduler that would raise nothing, or not until many steps later."""

from collections import Counter
from collections.abc import Iterator

from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.scheduler.request import Request

MOST_NAMED = 8  # blocks or requests, in one warning


def check_addresses(batch: ForwardBatch, num_blocks: int, block_size: int) -> None:
    """Compiled kernels check no address. A wrong one could end the process, and leave no page."""
    for name, limit in ("block_table", num_blocks), ("slot_mapping", num_blocks * block_size):
        values = getattr(batch, name)
        outside = values[(values < 0) | (values >= limit)]
        if len(outside) > 0:
            raise IndexError(f"{name} has {int(outside[0])}, and the cache has 0 to {limit - 1}.")
    longest = int(batch.seq_lens.max())
    room = batch.block_table.shape[1] * block_size
    if longest > room:
        raise IndexError(f"seq_lens has {longest}, and no request has blocks for more than {room}.")


# The rest give warnings, and the run goes on.


def over_budget(num_tokens: int, config: EngineConfig) -> Iterator[str]:
    if num_tokens > config.token_budget:
        yield f"The step has {num_tokens} tokens, and the budget is {config.token_budget}."


def repeated(requests: list[Request]) -> Iterator[str]:
    for request, count in Counter(requests).most_common(1):
        if count > 1:
            yield f"r{request.id} is in the step {count:,} times."


def leaked(last_holders: dict[int, int | None]) -> Iterator[str]:
    """Takes the blocks that have just leaked, each with the request that last held it, if any."""
    if not last_holders:
        return
    blocks = [str(block) for block in last_holders]
    holders = sorted({holder for holder in last_holders.values() if holder is not None})
    what = "1 block has" if len(blocks) == 1 else f"{len(blocks):,} blocks have"
    whose = _some([f"r{holder}" for holder in holders]) or "no request"
    yield f"{what} leaked ({_some(blocks)}), last held by {whose}."


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:MOST_NAMED])
    return f"{shown} and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else shown


def miscounted(num_held: int, num_free: int | None, num_blocks: int) -> Iterator[str]:
    """For a pool that cannot say which of its blocks are in use, and for one that miscounts."""
    if num_free is not None and num_held + num_free != num_blocks:
        cause = "was never released" if num_held + num_free < num_blocks else "was freed too soon"
        yield (
            f"Of {num_blocks} blocks, {num_held} are held and the pool has {num_free} free. "
            f"Perhaps a block {cause}."
        )


def wrongly_shared(running: list[Request], block_size: int) -> Iterator[str]:
    """A block may be shared only if it is full, and all the tokens up to its end are the same."""
    first_holders: dict[int, tuple[Request, int]] = {}  # by block, with its place in their table
    for request in running:
        last_shared: dict[Request, int] = {}  # by the other request: a place in both their tables
        for index, block in enumerate(request.block_ids):
            other, other_index = first_holders.setdefault(block, (request, index))
            if other_index != index:
                yield (
                    f"Block {block} is at index {other_index} of r{other.id}'s table, and also at "
                    f"index {index} of r{request.id}'s."
                )
                return
            if other is not request:
                last_shared[other] = index
        for other, index in last_shared.items():
            end = (index + 1) * block_size
            if len(request.token_ids) < end or request.token_ids[:end] != other.token_ids[:end]:
                yield (
                    f"r{other.id} and r{request.id} both hold block {request.block_ids[index]}, "
                    "and need different keys and values in it."
                )
                return
