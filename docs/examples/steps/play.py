"""Runs the steps. The engine may be half written, so every way of failing ends in a recording."""

import signal
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from nanoserve import LLM
from nanoserve.cli.signals import Terminated
from nanoserve.interrupts import deferred_interrupt
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch
from steps import faults, page
from steps.plan import Arrival
from steps.progress import NoProgress, Progress
from steps.recording import Failure, Recording


class StepTimeout(BaseException):
    """Not an Exception, so that no `except Exception` in the engine swallows it."""


def play(llm: LLM, arrivals: list[Arrival], recording: Recording, step_timeout: int) -> None:
    llm.engine.observer = recording.observe
    try:
        _check_addresses_before_each_pass(llm)
        with Watchdog(step_timeout) as watchdog:
            _run_steps(llm, arrivals, recording, watchdog)
    except (Exception, KeyboardInterrupt, StepTimeout, SystemExit) as error:
        with deferred_interrupt():
            _record_failure(recording, error)


def _check_addresses_before_each_pass(llm: LLM) -> None:
    """The observer is called after the forward pass, which would be too late."""
    worker = llm.engine.worker
    run = worker.run

    def check_and_run(batch: ForwardBatch) -> Any:
        faults.check_addresses(batch, worker.num_blocks, worker.config.block_size)
        return run(batch)

    worker.run = check_and_run  # type: ignore[method-assign]


def _run_steps(
    llm: LLM, arrivals: list[Arrival], recording: Recording, watchdog: "Watchdog"
) -> None:
    to_come = deque(sorted(arrivals, key=lambda arrival: arrival.step))
    progress = Progress()
    clock = 1
    while to_come or recording.unfinished:
        if not recording.unfinished:  # an idle engine runs no steps, so that time is skipped
            clock = max(clock, to_come[0].step)
        with watchdog.watching():
            recording.begin_step()
            while to_come and to_come[0].step <= clock:
                arrival = to_come.popleft()
                recording.note_arrival(arrival)
                progress.note_arrival(arrival)
                llm.engine.submit([arrival.parent])
            llm.engine.step()
            recording.end_step()
        progress.check(recording.steps[-1])
        clock += 1


class Watchdog:
    """Raises inside a step that takes too long, so that the traceback shows where it is stuck.

    Only a signal can do that from another thread. A SIGTERM from outside raises too.
    """

    def __init__(self, seconds: int) -> None:
        self.seconds = seconds
        self.has_expired = False

    def __enter__(self) -> "Watchdog":
        self.earlier_handler = signal.signal(signal.SIGTERM, self._raise)
        return self

    def __exit__(self, *error: object) -> None:
        signal.signal(signal.SIGTERM, self.earlier_handler)

    @contextmanager
    def watching(self) -> Iterator[None]:
        timer = threading.Timer(self.seconds, self._expire)
        timer.daemon = True
        if self.seconds:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _expire(self) -> None:
        self.has_expired = True
        signal.raise_signal(signal.SIGTERM)

    def _raise(self, number: int, frame: Any) -> NoReturn:
        if self.has_expired:
            raise StepTimeout(
                f"The step had not ended after {self.seconds} s. If it is only slow, raise "
                "--step-timeout."
            )
        raise Terminated


def _record_failure(recording: Recording, error: BaseException) -> None:
    schedule_batch = _find(ScheduleBatch, error)
    worker_batch = _find(ModelWorkerBatch, error)
    recording.end_failed_step(schedule_batch, worker_batch, _find(ForwardBatch, error))

    status = 1
    if isinstance(error, KeyboardInterrupt):
        status = 143 if isinstance(error, Terminated) else 130
        summary = "The run was interrupted."
    elif isinstance(error, NoProgress | StepTimeout):
        summary = str(error)
    else:
        summary = page.in_a_line(error)
        if worker_batch is not None and not worker_batch.request_ids:
            summary = f"The scheduler chose no request, and the worker needs one. {summary}"

    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    recording.failure = Failure(summary, "".join(report.format()), status)


def _find(kind: type, error: BaseException) -> Any:
    """A step that fails may never reach its observer. But its batches are still on its stack."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            if isinstance(value, kind):
                return value
    return None
