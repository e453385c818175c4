"""On a CPU the blocks that are touched follow the job, and shared prefixes keep their hits."""

import random
from itertools import count

import pytest

from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.scheduler.request import Request
from nanoserve.scheduler.scheduler import Scheduler

NUM_BLOCKS, BLOCK_SIZE, FIRST_LIMIT = 500, 4, 100


class Job:
    """A scheduler with no model. Texts and replies are random, so they share nothing by chance."""

    def __init__(self, **options):
        config = EngineConfig("no model", **{"device": "cpu", "block_size": BLOCK_SIZE} | options)
        self.scheduler = Scheduler(config, NUM_BLOCKS)
        self.pool = self.scheduler.pool
        self.random = random.Random(0)
        self.ids = count()

    def text(self, num_blocks):
        return [self.random.randrange(10**6) for _ in range(num_blocks * BLOCK_SIZE)]

    def ask(self, *prefixes):
        """A question of one block after each prefix. Returns the prompt tokens that were cached."""
        scheduler = self.scheduler
        before = scheduler.stats.cached_tokens
        for prefix in prefixes:
            prompt = prefix + self.text(1)
            scheduler.add(Request(next(self.ids), prompt, len(prompt), 10**6, SamplingParams(), 0))
        while scheduler.waiting or scheduler.running:
            batch = scheduler.schedule()
            for request, _ in scheduler.verify(batch, [7] * len(batch.requests)):
                scheduler.remove(request)
        assert sorted([*self.pool.cached, *self.pool.emptied]) == [*range(self.pool.num_touched)]
        assert self.pool.block_of == {digest: block for block, digest in self.pool.hash_of.items()}
        return scheduler.stats.cached_tokens - before

    def ask_unrelated(self, num_blocks):
        for _ in range(num_blocks // 20):
            self.ask(*(self.text(4) for _ in range(4)))


def test_unrelated_prompts_stop_at_the_limit():
    job = Job()
    job.ask_unrelated(3 * NUM_BLOCKS)
    assert job.pool.num_touched == FIRST_LIMIT
    assert len(job.scheduler.cache_limit.remembered) == NUM_BLOCKS


@pytest.mark.parametrize("options", [{"device": "cuda:0"}, {"num_kv_blocks": NUM_BLOCKS}])
def test_a_gpu_and_a_size_that_was_asked_for_cache_in_every_block(options):
    job = Job(**options)
    job.ask_unrelated(NUM_BLOCKS)
    assert len(job.pool.cached) == NUM_BLOCKS


def test_one_request_may_fill_the_pool_and_be_found_again():
    job = Job()
    job.ask_unrelated(NUM_BLOCKS)
    document = job.text(NUM_BLOCKS - 1)
    assert [job.ask(document), job.ask(document)] == [0, len(document)]
    assert job.scheduler.stats.preemptions == 0


def test_a_shared_prefix_outlasts_more_unrelated_prompts_than_the_limit_holds():
    job = Job()
    system = job.text(10)
    job.ask(system, system)
    for _ in range(5):
        job.ask_unrelated(3 * FIRST_LIMIT)
        assert job.ask(system) == len(system)
    assert job.pool.num_touched == FIRST_LIMIT


def test_samples_of_one_prompt_share_it_and_do_not_raise_the_limit():
    job = Job()
    for _ in range(100):
        prompt = job.text(8)
        assert job.ask(*[prompt] * 4) == 3 * len(prompt)
    assert job.pool.num_touched == FIRST_LIMIT


def test_finished_conversations_do_not_crowd_out_new_ones():
    job = Job()
    for _ in range(20):
        histories = [job.text(2) for _ in range(3)]
        job.ask(*histories)
        for _ in range(4):
            known = sum(map(len, histories))
            histories = [history + job.text(2) for history in histories]
            assert job.ask(*histories) == known
    assert job.pool.num_touched == FIRST_LIMIT


def test_the_limit_grows_to_hold_documents_that_are_asked_about_in_turn():
    job = Job()
    documents = [job.text(25) for _ in range(8)]
    rounds = [sum(job.ask(document) for document in documents) for _ in range(4)]
    everything = sum(map(len, documents))
    assert rounds[0] == 0 and rounds[1] > 0.4 * everything and rounds[2:] == [everything] * 2
    job.ask_unrelated(NUM_BLOCKS)
    assert job.pool.num_touched < 2.5 * FIRST_LIMIT
