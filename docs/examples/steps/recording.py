"""Copies what each step did into plain data, through the engine's observer.

It must work on a scheduler that a student has rewritten. So it reads the three batches and the
Requests in them, and neither of the scheduler's queues. The pool is asked about its blocks through
pool_state.py, and the page does without whatever it cannot say.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from nanoserve import LLM
from nanoserve.engine.completion import Completion
from nanoserve.interrupts import deferred_interrupt
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.scheduler.request import Request
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch
from steps import batches, faults, pool_state
from steps.plan import Arrival


@dataclass
class Work:
    """One request's part of a step."""

    id: int
    kind: str  # "prefill", "decode" or "drafts"
    start: int  # tokens that were computed before the step
    count: int  # tokens that the step computes, drafts included
    known: int
    drafts: list[int]
    admitted: bool
    # These are known only after the step.
    gained: int = 0  # new tokens
    accepted: int = 0  # drafts
    reply_length: int = 0  # characters


@dataclass
class Step:
    """Requests are given by their ids. Of the blocks, only what changed in this step is kept."""

    arrived: list[int] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    block_tables: dict[int, list[int]] = field(default_factory=dict)  # by request
    newly_cached: list[int] = field(default_factory=list)
    no_longer_cached: list[int] = field(default_factory=list)
    newly_leaked: dict[int, int | None] = field(default_factory=dict)  # by block: its last holder
    no_longer_leaked: list[int] = field(default_factory=list)
    num_held: int = 0  # blocks
    num_leaked: int = 0
    warnings: list[str] = field(default_factory=list)
    batches: dict[str, Any] = field(default_factory=dict)  # as batches.py describes them


@dataclass
class Failure:
    summary: str
    traceback: str
    status: int  # for the program to exit with


class Recording:
    def __init__(self, llm: LLM) -> None:
        self.config = llm.engine.config
        self.tokenizer = llm.get_tokenizer()
        self.scheduler = llm.engine.scheduler
        self.num_blocks = llm.engine.worker.num_blocks
        self.steps: list[Step] = []
        self.failure: Failure | None = None
        # By request id.
        self.labels: dict[int, str] = {}
        self.prompts: dict[int, str] = {}
        self.completions: dict[int, Completion] = {}
        self.unfinished: dict[int, Completion] = {}
        self._running: dict[int, Request] = {}  # admitted, and neither preempted nor finished since
        self._tables: dict[int, list[int]] = {}  # as last recorded

        self._last_holders: dict[int, int] = {}  # by block
        self._cached: set[int] = set()
        self._leaked: set[int] = set()

        # How far the last step has got.
        self._is_observed = False  # its batches are recorded, as far as they were made
        self._is_scheduled = False  # the scheduler finished its batch, so the pool can be judged
        self._is_open = False  # it has not ended

    def begin_step(self) -> None:
        self.steps.append(Step())
        self._is_scheduled = False
        self._is_observed = False
        self._is_open = True

    def note_arrival(self, arrival: Arrival) -> None:
        with deferred_interrupt():
            for completion in arrival.parent.completions:
                request_id = completion.request.id
                self.labels[request_id] = arrival.label
                self.prompts[request_id] = arrival.parent.prompt or ""
                self.completions[request_id] = completion
                self.unfinished[request_id] = completion
                self.steps[-1].arrived.append(request_id)

    def observe(
        self,
        schedule_batch: ScheduleBatch | None,
        worker_batch: ModelWorkerBatch | None,
        forward_batch: ForwardBatch | None,
        sampled: object = None,
    ) -> None:
        """The engine calls this before any request has its new tokens. None: it failed earlier."""
        with deferred_interrupt():
            self._is_observed = True
            step = self.steps[-1]
            step.batches = batches.describe(
                schedule_batch, worker_batch, forward_batch, self.config
            )
            if schedule_batch is not None:
                self._note_decisions(step, schedule_batch)
            self._note_blocks(step)
            if worker_batch is not None:
                self._is_scheduled = True
                running = list(self._running.values())
                step.warnings += faults.over_budget(sum(worker_batch.num_scheduled), self.config)
                step.warnings += faults.wrongly_shared(running, self.config.block_size)

    def _note_decisions(self, step: Step, batch: ScheduleBatch) -> None:
        gone = [request.id for request in batch.preempted] + batch.removed
        for request_id in gone:
            if request_id in self._running:  # and so has not simply finished
                del self._running[request_id]
                self._tables.pop(request_id, None)
                step.preempted.append(request_id)
        most = batches.longest_list(self.config)
        for request, count in zip(batch.requests[:most], batch.num_tokens):
            is_admitted = request.id not in self._running
            self._running[request.id] = request
            drafts = [int(token) for token in batch.drafts.get(request.id, [])[:most]]
            work = Work(
                id=request.id,
                kind=_kind(request, is_admitted, has_drafts=bool(drafts)),
                start=int(request.num_computed),
                count=int(count),
                known=len(request.token_ids),
                drafts=drafts,
                admitted=is_admitted,
            )
            step.work.append(work)
        for request in batch.admitted:  # a changed scheduler may leave these out of the step
            self._running[request.id] = request
        step.warnings += faults.repeated(batch.requests)

    def _note_blocks(self, step: Step) -> None:
        for request in self._running.values():
            table = [int(block) for block in request.block_ids[: self.num_blocks + 1]]
            if table != self._tables.get(request.id):
                self._tables[request.id] = table
                step.block_tables[request.id] = table
        for request_id, table in self._tables.items():
            self._last_holders |= dict.fromkeys(table, request_id)
        cached = pool_state.cached_blocks(self.scheduler)
        step.newly_cached = sorted(cached - self._cached)
        step.no_longer_cached = sorted(self._cached - cached)
        self._cached = cached

    def _check_the_pool(self, step: Step) -> None:
        """After the step, when the requests that it finished should have released their blocks."""
        held = {int(block) for request in self._running.values() for block in request.block_ids}
        in_use = pool_state.blocks_in_use(self.scheduler)
        leaked = (in_use | pool_state.lost_blocks(self.scheduler)) - held
        for block in sorted(leaked - self._leaked):
            step.newly_leaked[block] = self._last_holders.get(block)
        step.no_longer_leaked = sorted(self._leaked - leaked)
        self._leaked = leaked
        for block in self._last_holders.keys() - held - leaked:  # which were properly released
            del self._last_holders[block]

        step.warnings += faults.leaked(step.newly_leaked)
        num_taken = len(held | (leaked & in_use))  # these leaks have had their warning
        num_free = pool_state.num_free(self.scheduler)
        step.warnings += faults.miscounted(num_taken, num_free, self.num_blocks)

    def end_step(self) -> None:
        with deferred_interrupt():
            step = self.steps[-1]
            for work in step.work:
                completion = self.completions[work.id]
                new_tokens = completion.request.token_ids[work.known :]
                work.gained = len(new_tokens)
                work.accepted = len(commonprefix([work.drafts, new_tokens]))
                work.reply_length = len(completion.text)
            held_in_the_pass: set[int] = set().union(*self._tables.values())
            for request_id, completion in list(self.unfinished.items()):
                if completion.finish_reason:
                    step.finished.append(request_id)
                    del self.unfinished[request_id]
                    self._running.pop(request_id, None)
                    self._tables.pop(request_id, None)
            if self._is_scheduled:
                self._check_the_pool(step)
            step.num_held = len(held_in_the_pass - self._leaked)
            step.num_leaked = len(self._leaked)
            self._is_open = False

    def end_failed_step(
        self,
        schedule_batch: ScheduleBatch | None,
        worker_batch: ModelWorkerBatch | None,
        forward_batch: ForwardBatch | None,
    ) -> None:
        """Keep what can be kept. The batches may be half made, or hold anything at all."""
        if not self.steps:
            self.begin_step()
        if not self._is_open:
            return
        if not self._is_observed:
            with suppress(Exception):
                self.observe(schedule_batch, worker_batch, forward_batch)
        with suppress(Exception):
            self.end_step()


def _kind(request: Request, is_admitted: bool, has_drafts: bool) -> str:
    """The scheduler has no such modes. They are our names for what its numbers amount to."""
    if has_drafts:
        return "drafts"
    num_known = len(request.token_ids)
    has_replied = num_known > request.num_prompt_tokens
    if has_replied and not is_admitted and request.num_computed == num_known - 1:
        return "decode"
    return "prefill"
