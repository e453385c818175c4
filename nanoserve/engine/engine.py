"""The engine: one step at a time, from the scheduler to the worker and back. Start at `step`."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.engine.completion import Completion, Job
from nanoserve.engine.gc_freeze import frozen_gc
from nanoserve.engine.input_processor import Intake, Prompt
from nanoserve.loading.hub import locate
from nanoserve.loading.model_config import read_model_config
from nanoserve.loading.tokenizer import TOKENIZER_FILES, Tokenizer
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig, log
from nanoserve.options.outputs import LoRARequest, RequestOutput, Stats
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.runner.sampler import Sampled
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from nanoserve.worker import sleep, warmup
from nanoserve.worker.ranks import Ranks
from nanoserve.worker.tp_worker import TpModelWorker


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        folder = locate(config.model, ["config.json", "generation_config.json", *TOKENIZER_FILES])
        model = read_model_config(folder)
        tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self.config = config = config.resolve(model)
        self.worker, self.ranks = TpModelWorker(config, model), Ranks()

        # No cleanup may refer to the engine, and the engine has no cycles. So dropping the last
        # reference closes it, even though a frozen object is never collected.
        with ExitStack() as cleanup:
            cleanup.callback(sleep.sleep, self.worker, 2)
            cleanup.callback(self.ranks.close)
            self.ranks.start(config, model)
            self._on_every_rank(warmup.start)
            log.info("max_model_len is %d tokens", self.worker.max_length)
            self.scheduler = Scheduler(config, self.worker.num_blocks)
            self.intake = Intake(self.worker, tokenizer)
            if config.freeze_gc:
                cleanup.enter_context(frozen_gc())
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

        self.observer: Callable[..., None] | None = None  # sees each step's batches: --explain
        self._live: dict[int, tuple[Job, Completion]] = {}  # unfinished samples, by Request id
        self._added: dict[str, Job] = {}  # from `add_request`, until `step` has reported the end
        self._news: dict[str, Job] = {}  # those of them that `step` has something to say about
        self._cancelled: deque[Job] = deque()
        self.lock = threading.RLock()
        self._interrupted = False

    def step(self, report: bool = True) -> list[RequestOutput]:
        """Run one batch. Returns each request from `add_request` that has got further."""
        with self._transaction(needs_model=True):
            if self._live:
                schedule_batch = self.scheduler.schedule()  # requests, budgets and blocks
                worker_batch = schedule_batch.hand_over()  # plain data: what has changed
                with self.ranks.together(TpModelWorker.execute, worker_batch):
                    forward_batch = self.worker.prepare(worker_batch)  # tensors on the device
                    sampled = self.worker.run(forward_batch)
                if self.observer:
                    self.observer(schedule_batch, worker_batch, forward_batch, sampled)
                self._commit(schedule_batch, sampled)
            return self._report() if report else []

    def _commit(self, batch: ScheduleBatch, sampled: Sampled) -> None:
        for request, rows in self.scheduler.verify(batch, sampled.token_ids):
            job, completion = self._live[request.id]
            if self._added and self._added.get(job.request_id) is job:
                self._news[job.request_id] = job
            for row in rows:  # one at a time, since any of them may end the request
                completion.commit(sampled.token_ids[row], sampled.logprobs.get(row))
                if completion.finish_reason:
                    del self._live[request.id]
                    self.scheduler.remove(request)
                    break

    def _report(self) -> list[RequestOutput]:
        outputs = [job.output() for job in self._news.values()]
        for output in outputs:
            if output.finished:
                self._added.pop(output.request_id, None)
        self._news = {}
        return outputs

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None,
        *, lora_request: LoRARequest | None = None,
    ) -> None:  # fmt: skip
        check("request_id", request_id, str)
        job = self.intake.make_job(request_id, prompt, params, lora_request, streamed=True)
        with self.lock:
            if request_id in self._added:
                raise ValueError(f"Request {request_id!r} has not finished. Use another id.")
            self._news.pop(request_id, None)  # an abort under this id would pass for the new one's
            self.submit([job])
            self._added[request_id] = job

    def abort_request(self, request_id: str) -> None:
        """End a request now; the next `step` reports it. An id that has finished is ignored."""
        with self.lock:
            if job := self._added.get(check("request_id", request_id, str)):
                self.cancel([job])
                self._news[request_id] = self._added.pop(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._added)

    def submit(self, jobs: list[Job]) -> None:
        with self._transaction():
            for job in jobs:
                for completion in job.completions:
                    self._live[completion.request.id] = job, completion
                    self.scheduler.add(completion.request)

    def cancel(self, jobs: list[Job]) -> None:
        """Takes effect at the next call, as the collector may close a stream in mid-step."""
        self._cancelled.extend(jobs)

    def advance(self, job: Job) -> bool:
        """Step, unless the job has finished. Results stay in their jobs, whoever runs the step."""
        with self.lock:
            if self._interrupted or not job.finished:
                self.step(report=False)
            return job.finished

    def stats(self) -> Stats:
        with self._transaction():
            return replace(self.scheduler.stats, free_blocks=self.scheduler.pool.num_free)

    def restart(self, function: Callable[..., None] | None = None, *args: Any) -> None:
        """Preempt every request and forget all K and V. Then call function(worker, *args)."""
        with self._transaction():
            self._recover()
            if function is not None:
                self._on_every_rank(function, *args)

    def wake_up(self, tags: list[str]) -> None:
        with self.lock:
            if self.worker.asleep or not self._finalizer.alive:
                self.restart(sleep.wake_up, tags)

    def close(self) -> None:
        with self.lock:
            self._finalizer()

    @contextmanager
    def _transaction(self, needs_model: bool = False) -> Iterator[None]:
        """Every change to the engine's state is made in here, by one thread at a time.

        A block that does not reach its end, for whatever reason, leaves `_interrupted` set. There
        is no handler for Ctrl-C to cut short: the next call recovers before it does anything else.
        """
        with self.lock:
            if not self._finalizer.alive:
                raise RuntimeError("This LLM is closed. Make a new one.")
            if self._interrupted:
                self._recover()
            self._interrupted = True
            self._drop_cancelled()
            if needs_model and self._live:
                self.worker.check_ready()
            yield
            self._interrupted = False

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            for completion in self._cancelled[0].completions:
                if completion.request.id in self._live:
                    completion.finish("abort")
                    del self._live[completion.request.id]
                    self.scheduler.remove(completion.request)
            del self._cancelled[0]

    def _recover(self) -> None:
        """The one recovery path. All it trusts is `_live`, and the tokens of each Request."""
        self._on_every_rank(TpModelWorker.clear)
        for request_id, (_, completion) in list(self._live.items()):
            completion.rebuild()
            if completion.finish_reason:
                del self._live[request_id]
        self.scheduler.reset(completion.request for _, completion in self._live.values())

    def _on_every_rank(self, function: Callable[..., None], *args: Any) -> None:
        with self.ranks.together(function, *args):
            function(self.worker, *args)
