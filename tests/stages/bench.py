"""A scheduler with a pretended worker, for stages 4 to 6. There is no model, and no tensor."""

import random
from collections import Counter

from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.request import Request
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from tests.stages.checks import expect, given, require, story

BLOCK_SIZE = 4
REPLY = 7  # the one token that the pretended model ever says


def new_request(request_id, tokens, **fields):
    usual = {"max_length": 1000, "params": SamplingParams(), "seed": 0}
    return Request(request_id, list(tokens), num_prompt_tokens=len(tokens), **usual | fields)


def names(requests):
    return [f"r{request.id}" for request in requests]


def work(batch):
    """How many tokens each request computes, in step order."""
    require(
        len(batch.num_tokens) == len(batch.requests),
        "batch.num_tokens",
        f"a number for each of {names(batch.requests)}",
        batch.num_tokens,
    )
    return list(zip(names(batch.requests), batch.num_tokens))


class Bench:
    def __init__(self, num_blocks=100, budget=100, caching=False, max_num_seqs=256, **options):
        config = EngineConfig(
            "no model",
            block_size=BLOCK_SIZE,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=budget,
            enable_prefix_caching=caching,
            **options,
        )
        self.scheduler = Scheduler(config, num_blocks)
        self.pool = self.scheduler.pool
        self.pool.allocate = self._allocate
        self.num_requests = 0
        self.block_tables = {}  # by request id: what the worker has been told
        self.slots = {}  # by (block, offset): the tokens whose last left its K and V there
        more = "".join(f", {name}={value}" for name, value in options.items())
        given(f"{num_blocks} blocks of {BLOCK_SIZE}, and a token budget of {budget}{more}")

    def _allocate(self):
        require(self.pool.num_free > 0, "the free blocks, as one is allocated", "at least 1", 0)
        return BlockPool.allocate(self.pool)

    def add(self, prompt, **fields):
        """The prompt is a list of tokens, or a number of tokens that no other prompt has."""
        number = self.num_requests
        self.num_requests += 1
        if isinstance(prompt, int):
            given(f"add(r{number}), which has {prompt} token{'s' * (prompt > 1)}")
            prompt = range(100 * (number + 1), 100 * (number + 1) + prompt)
        else:
            given(f"add(r{number}), whose tokens are {list(prompt)}")
        request = new_request(number, prompt, **fields)
        self.scheduler.add(request)
        return request

    def remove(self, request):
        given(f"remove(r{request.id})")
        self.scheduler.remove(request)

    def schedule(self):
        given("schedule()")
        batch = self.scheduler.schedule()
        require(isinstance(batch, ScheduleBatch), "the result", "a ScheduleBatch", repr(batch))
        done = [f"{name} computes {count}" for name, count in work(batch)]
        done += [f"{name} is preempted" for name in names(batch.preempted)]
        story[-1] += f" -> {', '.join(done) or 'nothing'}"
        for request in batch.admitted:
            is_shared = batch.new_block_ids.get(request.id) is request.block_ids
            what = f"batch.new_block_ids[{request.id}]"
            require(not is_shared, what, "a list of its own", f"r{request.id}.block_ids itself")
        return batch

    def step(self):
        batch = self.schedule()
        self.run(batch)
        return batch

    def run(self, batch):
        """Do as the worker and the engine would, and check what attention would read."""
        for request_id in batch.removed:
            self.block_tables.pop(request_id, None)
        for request in batch.admitted:
            self.block_tables[request.id] = []
        for request, count in zip(batch.requests, batch.num_tokens):
            self._write(request, count, batch)
        for request, count in zip(batch.requests, batch.num_tokens):
            self._read(request, count)
        batch.hand_over()
        for request, logits_rows in self.scheduler.verify(batch, [REPLY] * sum(batch.num_tokens)):
            request.token_ids += [REPLY] * len(logits_rows)

    def _write(self, request, count, batch):
        name = f"r{request.id}"
        require(count > 0, f"the tokens that {name} computes", "at least 1", count)
        is_known = request.id in self.block_tables
        require(is_known, "batch.admitted", f"{name} in it", names(batch.admitted))
        table = self.block_tables[request.id]
        table += batch.new_block_ids.get(request.id, [])
        expect(f"{name}'s blocks, as new_block_ids has told of them", request.block_ids, table)
        tokens = request.token_ids + batch.drafts.get(request.id, [])
        end = request.num_computed + count
        require(end <= len(tokens), f"{name}'s num_computed + its count", f"<= {len(tokens)}", end)
        has_room = end <= len(table) * BLOCK_SIZE
        require(has_room, f"{name}'s block_ids", f"room for {end} tokens", table)
        for position in range(request.num_computed, end):
            self.slots[self._slot(request, position)] = tokens[: position + 1]

    def _read(self, request, count):
        for position in range(min(request.num_computed + count, len(request.token_ids))):
            block, offset = self._slot(request, position)
            held = self.slots.get((block, offset))
            require(
                held == request.token_ids[: position + 1],
                f"what r{request.id} reads for its position {position}, in block {block}",
                f"the K and V after the tokens {request.token_ids[: position + 1]}",
                "nothing: it was never computed" if held is None else f"those after {held}",
            )

    def _slot(self, request, position):
        return request.block_ids[position // BLOCK_SIZE], position % BLOCK_SIZE


def serve_a_crowd(num_blocks, budget, caching):
    """Requests with common prefixes come and go. Each must finish, and no block may be lost."""
    rng = random.Random(0)
    bench = Bench(num_blocks, budget, caching, max_num_seqs=5)
    unfinished = []
    for step in range(1000):
        if step < 60 and rng.random() < 0.5:
            stem = [rng.choice([1, 2])] * rng.randint(0, 10)
            prompt = stem + [rng.randint(1, 3) for _ in range(rng.randint(1, 5))]
            unfinished.append(bench.add(prompt, max_length=len(prompt) + rng.randint(1, 12)))
        if not unfinished:
            continue
        batch = bench.step()
        total = sum(batch.num_tokens)
        require(0 < total <= budget, "the step's tokens", f"from 1 to {budget}", total)
        for request in list(unfinished):
            if len(request.token_ids) >= request.max_length:
                bench.remove(request)
                unfinished.remove(request)
        running = bench.scheduler.running.values()
        held = Counter(block for request in running for block in request.block_ids)
        expect("pool.users, against the running requests", dict(held), bench.pool.users)
    expect("the requests that never finished", [], names(unfinished))
    return bench.scheduler.stats
