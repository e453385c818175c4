"""The engine: one step at a time, from the scheduler to the worker and back. Start at `step`."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from nanoserve.engine.completion import Completion, ParentRequest
from nanoserve.engine.gc_freeze import frozen_gc
from nanoserve.engine.input_processor import InputProcessor, Prompt
from nanoserve.engine.outbox import Outbox
from nanoserve.loading.checkpoint import untied_if_need_be
from nanoserve.loading.hub import locate, pinned
from nanoserve.loading.machine import resolve
from nanoserve.loading.model_config import CONFIG_FILES, read_model_config
from nanoserve.loading.tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer
from nanoserve.options.checks import check
from nanoserve.options.engine_config import EngineConfig, log
from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.outputs import RequestOutput, Stats
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.runner.sampler import Sampled
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from nanoserve.worker import sleep, warmup
from nanoserve.worker.ranks import Ranks
from nanoserve.worker.tp_worker import TpModelWorker


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        folder = locate(config.model, [*CONFIG_FILES, *TOKENIZER_FILES], config.revision)
        model_config = read_model_config(folder)
        tokenizer = read_tokenizer(folder)
        self.config = resolve(pinned(config, folder), model_config)
        model_config = untied_if_need_be(self.config, model_config)
        self.worker = TpModelWorker(self.config, model_config)
        self.ranks = Ranks()

        # No cleanup may refer to the engine, and the engine has no cycles. So dropping the last
        # reference closes it, even though a frozen object is never collected.
        with ExitStack() as cleanup:
            cleanup.callback(sleep.sleep, self.worker, level=2)
            cleanup.callback(self.ranks.close)
            self.ranks.start(self.config, model_config)
            self._on_every_rank(warmup.start)
            log.info("max_model_len is %d tokens", self.worker.max_model_len)
            self.scheduler = Scheduler(self.config, self.worker.num_blocks)
            self.input_processor = InputProcessor(
                config=self.config,
                model_config=model_config,
                tokenizer=tokenizer,
                max_model_len=self.worker.max_model_len,
                projection_shapes=self.worker.projection_shapes(),
            )
            if self.config.freeze_gc:
                cleanup.enter_context(frozen_gc())
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

        self.unfinished: dict[int, Completion] = {}  # by the id of its Request
        self.outbox = Outbox()
        self.observer: Callable[..., None] | None = None  # sees each step's batches: --explain
        self.lock = threading.RLock()
        self._cancelled: deque[ParentRequest] = deque()
        self._interrupted = False

    # The step.

    def step(self, report: bool = True) -> list[RequestOutput]:
        """Run one batch. Returns each request from `add_request` that has got further."""
        with self._transaction():
            if self.unfinished:
                self.worker.check_ready()
                schedule_batch = self.scheduler.schedule()  # requests, budgets and blocks
                worker_batch = schedule_batch.hand_over()  # plain data: what has changed
                # Any other ranks run `execute`, which makes the same two calls.
                with self.ranks.together(TpModelWorker.execute, worker_batch):
                    forward_batch = self.worker.prepare(worker_batch)  # tensors on the device
                    sampled = self.worker.run(forward_batch)  # the model, then the sampler
                if self.observer:
                    self.observer(schedule_batch, worker_batch, forward_batch, sampled)
                self._commit(schedule_batch, sampled)  # each request gets its new tokens
            return self.outbox.collect() if report else []

    def _commit(self, batch: ScheduleBatch, sampled: Sampled) -> None:
        for seq, logprobs in (sampled.prompt_logprobs or {}).items():
            self.unfinished[batch.requests[seq].id].commit_prompt(logprobs)
        for request, logits_rows in self.scheduler.verify(batch, sampled.token_ids):
            completion = self.unfinished[request.id]
            if completion.reported_as is not None:
                self.outbox.mark_updated(completion.reported_as)
            for logits_row in logits_rows:  # one at a time, since any of them may end the request
                completion.commit(sampled.token_ids[logits_row], sampled.logprobs.get(logits_row))
                if completion.finish_reason:
                    self._retire(completion)
                    break

    def _retire(self, completion: Completion) -> None:
        del self.unfinished[completion.request.id]
        self.scheduler.remove(completion.request)

    def advance(self, parent: ParentRequest) -> bool:
        """Step unless `parent` has finished, and say if it has. Leaves the outbox as it is."""
        with self.lock:
            if self._interrupted or not parent.finished:
                self.step(report=False)
            return parent.finished

    # Requests come and go. Every one is made by `make_request`, and enters through `submit`.

    def make_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None,
        lora_request: LoRARequest | None = None,
        streamed: bool = False,
    ) -> ParentRequest:
        return self.input_processor.process(request_id, prompt, params, lora_request, streamed)

    def submit(self, parents: list[ParentRequest]) -> None:
        with self._transaction():
            for parent in parents:
                for completion in parent.completions:
                    self.unfinished[completion.request.id] = completion
                    self.scheduler.add(completion.request)

    def cancel(self, parents: list[ParentRequest]) -> None:
        """Takes effect at the next call, as the collector may close a stream in mid-step."""
        self._cancelled.extend(parents)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            for completion in self._cancelled[0].completions:
                if completion.request.id in self.unfinished:
                    completion.finish("abort")
                    self._retire(completion)
            self._cancelled.popleft()  # only now, so that Ctrl-C cannot lose it

    # vLLM's step API: the same, for requests that are known by their ids and reported by `step`.

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> None:
        check("request_id", request_id, str)
        parent = self.make_request(request_id, prompt, params, lora_request, streamed=True)
        with self.lock:
            if request_id in self.outbox.open:
                raise ValueError(f"Request {request_id!r} has not finished. Use another id.")
            self.submit([parent])
            self.outbox.watch(parent)

    def abort_request(self, request_id: str) -> None:
        """End a request now; the next `step` reports it. An id that has finished is ignored."""
        check("request_id", request_id, str)
        with self.lock:
            if request_id in self.outbox.open:
                self.cancel([self.outbox.open[request_id]])
                self.outbox.mark_aborted(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self.outbox.open)

    # Each of these makes the cached keys and values useless, so it first preempts every request.

    def reset_prefix_cache(self) -> None:
        with self._transaction():
            self._preempt_all()

    def sleep(self, level: int) -> None:
        with self._transaction():
            self._preempt_all()
            self._on_every_rank(sleep.sleep, level)

    def wake_up(self, tags: list[str]) -> None:
        with self._transaction():
            if self.is_sleeping():
                self._preempt_all()
                self._on_every_rank(sleep.wake_up, tags)

    def load_checkpoint(self) -> None:
        with self._transaction():
            self._preempt_all()
            self._on_every_rank(TpModelWorker.load_checkpoint)

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        tensors = self.worker.check_weights(tensors)
        if self.config.tensor_parallel_size > 1:  # they are about to be pickled
            tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        with self._transaction():
            self._preempt_all()
            self._on_every_rank(TpModelWorker.load_weights, tensors)

    # Questions, and the end.

    def is_sleeping(self) -> bool:
        return bool(self.worker.asleep)

    def get_tokenizer(self) -> Tokenizer:
        return self.input_processor.get_tokenizer()

    def render_chat(self, messages: Any, **options: Any) -> Prompt:
        return self.input_processor.render_chat(messages, **options)

    def stats(self) -> Stats:
        with self._transaction():
            return self.scheduler.make_stats()

    def close(self) -> None:
        with self.lock:
            self._finalizer()

    # Recovery.

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Every change to the engine's state is made in here, by one thread at a time.

        A block that does not reach its end, for whatever reason, leaves `_interrupted` set. There
        is no handler for Ctrl-C to cut short: the next call recovers before it does anything else.
        """
        with self.lock:
            if not self._finalizer.alive:
                raise RuntimeError("This LLM is closed. Make a new one.")
            if self._interrupted:
                self._preempt_all()
            self._interrupted = True
            self._drop_cancelled()
            yield
            self._interrupted = False

    def _preempt_all(self) -> None:
        """The one recovery path. All it trusts is `unfinished`, and the tokens of each Request."""
        self._on_every_rank(TpModelWorker.clear)
        for completion in list(self.unfinished.values()):
            completion.rebuild()
            if completion.finish_reason:
                del self.unfinished[completion.request.id]
        self.scheduler.reset(completion.request for completion in self.unfinished.values())

    def _on_every_rank(self, function: Callable[..., None], *args: Any) -> None:
        """Call function(worker, *args) on this rank's worker, and on every other rank's."""
        with self.ranks.together(function, *args):
            function(self.worker, *args)
