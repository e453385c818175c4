"""Tensor parallelism's processes. Rank 0 has the engine; every other rank only follows it.

Rank 0 broadcasts each call that it is about to make on its worker, as (function, arguments), and
the others make the same call on theirs. They need no scheduler and send no tokens back: what was
sampled reaches them in the next ModelWorkerBatch. With one rank, nothing here does anything.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.worker.tp_worker import TpModelWorker

FOREVER = timedelta(days=3650)  # an idle engine is not a failed one; a dead rank closes its socket
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Ranks:
    def __init__(self) -> None:
        self.control: Any = None  # the process group for calls; None with one rank
        self.children: list[subprocess.Popen] = []
        self.folder: str | None = None  # where the ranks that we start find each other
        self.threads = torch.get_num_threads()
        self.failure: str | None = None
        self.closed = threading.Event()

    def start(self, config: EngineConfig, model: ModelConfig) -> None:
        """Bring up the other ranks. Under torchrun, those are the ones that never return."""
        size = config.tensor_parallel_size
        if size == 1:
            return
        if dist.is_initialized():
            raise RuntimeError("torch.distributed is in use. Close the other LLM or group first.")
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            self.control = join(self._spawn(config), 0, size, config.device)
        elif (started := int(os.environ["WORLD_SIZE"])) != size:
            raise ValueError(f"torchrun started {started} ranks. Set tensor_parallel_size to that.")
        elif (rank := int(os.environ["RANK"])) > 0:
            follow(None, rank, size, config.device, int(os.environ["LOCAL_RANK"]))
            sys.exit(0)
        else:
            self.control = join(None, 0, size, config.device)
        dist.broadcast_object_list([(config, model)], 0, self.control)

    def _spawn(self, config: EngineConfig) -> dist.Store:
        size, self.folder = config.tensor_parallel_size, tempfile.mkdtemp(prefix="nanoserve-")
        store = dist.FileStore(path := f"{self.folder}/store", size)
        torch.set_num_threads(threads := max(1, self.threads // size))
        paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
        env = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": paths}
        for rank in range(1, size):
            # Not multiprocessing, which would run the user's script again. A session of its own
            # keeps Ctrl-C from the child, and the pipe tells it when we are gone.
            command = [sys.executable, "-m", "nanoserve.worker", path, rank, size, config.device]
            options: Any = {"env": env, "stdin": subprocess.PIPE, "start_new_session": True}
            self.children.append(subprocess.Popen(list(map(str, command)), **options))
        while not store.check([f"ready {rank}" for rank in range(1, size)]):
            if any(child.poll() is not None for child in self.children):
                raise RuntimeError("A rank failed to start. Its own error is printed above.")
            time.sleep(0.05)
        if config.device != "cpu":
            watch = self.children, self.closed
            threading.Thread(target=abort_on_death, args=watch, daemon=True).start()
        return store

    @contextmanager
    def together(self, function: Callable[..., Any], *args: Any) -> Iterator[None]:
        """The other ranks run function(worker, *args) while the block does the same here."""
        if self.failure is not None:
            raise RuntimeError(self.failure)
        if self.control is None:
            yield
            return
        with deferred_interrupt():
            try:
                dist.broadcast_object_list([(function, args)], 0, self.control)
                yield
                if not dist.is_initialized():  # `abort_on_death` cut an all-reduce short
                    raise RuntimeError("A rank has died.")
            except BaseException as error:  # the ranks are now at different points, for good
                self.failure = f"A rank failed, so all were stopped. Make a new LLM. ({error!r})"
                self.close()
                if isinstance(error, RuntimeError):
                    raise RuntimeError(self.failure) from error
                raise

    def close(self) -> None:
        control, children, self.control, self.children = self.control, self.children, None, []
        self.closed.set()
        for child in children:
            child.kill()
            child.communicate()
        if control is not None and dist.is_initialized():
            if not children and self.failure is None:  # torchrun's ranks are asked to leave
                with suppress(RuntimeError):
                    dist.broadcast_object_list([None], 0, control)
            elif dist.get_backend() == "nccl":  # whose orderly end would wait for the dead ranks
                dist.distributed_c10d._abort_process_group()
            if dist.is_initialized():
                dist.destroy_process_group()
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            torch.set_num_threads(self.threads)


def join(store: dist.Store | None, rank: int, size: int, device: str) -> Any:
    """Join the default group, for tensors, and return a second one, on the CPU, for calls."""
    with patch.dict(os.environ):
        if store is not None:  # ranks that we start listen on this machine only
            os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
        backend, gpu = ("gloo", None) if device == "cpu" else ("nccl", torch.device(device))
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)
        return dist.new_group(backend="gloo", timeout=FOREVER)


def follow(store: dist.Store | None, rank: int, size: int, device: str, local_rank: int) -> None:
    """The whole life of a rank other than 0, whose device is `device`."""
    if device != "cpu":
        device = f"cuda:{torch.device(device).index + local_rank}"
    control = join(store, rank, size, device)

    def receive() -> Any:
        box = [None]
        dist.broadcast_object_list(box, 0, control)
        return box[0]

    config, model = receive()
    worker = TpModelWorker(replace(config, device=device), model, rank)
    for function, args in iter(receive, None):
        function(worker, *args)
    dist.destroy_process_group()


def abort_on_death(children: list[subprocess.Popen], closed: threading.Event) -> None:
    """gloo notices a dead peer at once. NCCL would go on waiting for it."""
    while not closed.wait(0.5):
        if any(child.poll() is not None for child in children):
            return dist.distributed_c10d._abort_process_group()


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold Ctrl-C until the block ends: a rank that left halfway would strand the others."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *args: caught.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])
