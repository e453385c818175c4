"""--trace: a timeline of the run, for Perfetto or Chrome, with each step's phases named.

The names are put around the engine's methods only while a trace is made, so they cost nothing
otherwise.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch.profiler import profile, record_function

from nanoserve.engine.engine import Engine
from nanoserve.refusals import BadValue, refusing
from nanoserve.runner import logprobs
from nanoserve.runner.model_runner import ModelRunner
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from nanoserve.worker.tp_worker import TpModelWorker

PHASES = {
    "step": (Engine, "step"),
    "schedule": (Scheduler, "schedule"),
    "hand over": (ScheduleBatch, "hand_over"),
    "prepare": (TpModelWorker, "prepare"),
    "forward": (ModelRunner, "forward"),
    "score the prompt": (logprobs, "score_prompts"),
    "sample": (ModelRunner, "sample"),
    "commit": (Engine, "_commit"),
}


@contextmanager
def tracing(path: str) -> Iterator[None]:
    """The file is written however the run ends, so Ctrl-C gives a trace of the steps so far."""
    if path == "-":
        raise BadValue("--trace needs a file, since the replies go to standard output.")
    with refusing(OSError, "--trace cannot be written."):  # now, and not after the run
        open(path, "ab").close()
    profiler = profile()  # of the host, and of a GPU if there is one
    with ExitStack() as undo:
        for name, (owner, attribute) in PHASES.items():
            named = record_function(name)(getattr(owner, attribute))
            undo.enter_context(patch.object(owner, attribute, named))
        undo.callback(_save, profiler, path)
        undo.enter_context(profiler)
        yield


def _save(profiler: profile, path: str) -> None:
    """The profiler would replace a link or a device by a file, and only log a failure to write."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json", "rb") as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target)
    print(f"[to see the trace, open {path} at https://ui.perfetto.dev]", file=sys.stderr)
