"""Tensor parallelism's processes. Rank 0 has the engine; every other rank only follows it.

Rank 0 broadcasts each call that it is about to make on its worker, as (function, arguments), and
the others make the same call on theirs. They need no scheduler and send no tokens back: what was
sampled reaches them in the next ModelWorkerBatch.
An engine with one rank never comes here. Each rank that we start runs this file.
"""

import os
import shutil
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

import torch
import torch.distributed as dist

from nanoserve.interrupts import deferred_interrupt
from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.engine_config import EngineConfig
from nanoserve.refusals import BadValue
from nanoserve.worker.tp_worker import TpModelWorker

FOREVER = timedelta(days=3650)  # an idle engine is not a failed one; a dead rank closes its socket
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Ranks:
    def __init__(self) -> None:
        self.control: Any = None  # the process group for calls
        self.children: list[subprocess.Popen] = []
        self.folder: str | None = None  # where the ranks that we start find each other
        self.threads = torch.get_num_threads()
        self.failure: str | None = None
        self.closed = threading.Event()

    def start(self, config: EngineConfig, model_config: ModelConfig) -> None:
        """Bring up the other ranks. Under torchrun, those are the ones that never return."""
        tp_size = config.tensor_parallel_size
        if dist.is_initialized():
            raise RuntimeError("torch.distributed is in use. Close the other LLM or group first.")
        store = None
        if "TORCHELASTIC_RUN_ID" in os.environ:
            follow_unless_first(config)
        else:
            store = self._spawn(config)
        self.control = join(store, tp_rank=0, tp_size=tp_size, device=config.device)
        self._broadcast((config, model_config))

    def _spawn(self, config: EngineConfig) -> dist.Store:
        if sys.platform == "win32":  # it has neither NCCL nor an interface named LOOPBACK
            raise BadValue("Windows cannot start ranks. Use tensor_parallel_size=1, or WSL.")
        tp_size = config.tensor_parallel_size
        self.folder = tempfile.mkdtemp(prefix="nanoserve-")
        store_path = f"{self.folder}/store"
        store = dist.FileStore(store_path, tp_size)
        threads_each = max(1, self.threads // tp_size)
        torch.set_num_threads(threads_each)
        python_path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
        env = os.environ | {"OMP_NUM_THREADS": str(threads_each), "PYTHONPATH": python_path}
        for tp_rank in range(1, tp_size):
            # Not multiprocessing, which would run the user's script again. A session of its own
            # keeps Ctrl-C from the child, and the pipe tells it when we are gone.
            arguments = [store_path, str(tp_rank), str(tp_size), config.device]
            command = [sys.executable, "-m", "nanoserve.worker.ranks", *arguments]
            child = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, start_new_session=True
            )
            self.children.append(child)
        while not store.check([f"ready {tp_rank}" for tp_rank in range(1, tp_size)]):
            if any_has_exited(self.children):
                raise RuntimeError("A rank failed to start. Its own error is printed above.")
            time.sleep(0.05)
        if config.device != "cpu":
            watched = self.children, self.closed
            threading.Thread(target=abort_on_death, args=watched, daemon=True).start()
        return store

    def _broadcast(self, message: Any) -> None:
        dist.broadcast_object_list([message], src=0, group=self.control)

    @contextmanager
    def together(self, function: Callable[..., Any], *args: Any) -> Iterator[None]:
        """The other ranks run function(worker, *args) while the block does the same here."""
        if self.failure is not None:
            raise RuntimeError(self.failure)
        with deferred_interrupt():  # a rank that left halfway would strand the others
            try:
                self._broadcast((function, args))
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
        self.closed.set()
        for child in self.children:
            child.kill()
            child.communicate()
        if self.control is not None and dist.is_initialized():
            self._leave_group()
        self.control = None
        self.children = []
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            torch.set_num_threads(self.threads)

    def _leave_group(self) -> None:
        others_are_alive = not self.children and self.failure is None  # they are torchrun's
        if others_are_alive:
            with suppress(RuntimeError):
                self._broadcast(None)  # asks them to leave
        elif dist.get_backend() == "nccl":  # whose orderly end would wait for the dead ranks
            dist.distributed_c10d._abort_process_group()
        if dist.is_initialized():
            dist.destroy_process_group()


def join(store: dist.Store | None, tp_rank: int, tp_size: int, device: str) -> Any:
    """Join the default group, for tensors, and return a second one, on the CPU, for calls."""
    on_gpu = device != "cpu"
    settings = {}
    if store is not None:  # the ranks are ours, and not torchrun's, so all are on this machine
        settings["GLOO_SOCKET_IFNAME"] = LOOPBACK
        settings["NCCL_SOCKET_IFNAME"] = LOOPBACK
        # `abort_on_death` handles a dead rank. NCCL's watchdog would kill the user's process.
        settings["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    with variables_set(settings):  # gloo and NCCL read them as they start
        dist.init_process_group(
            backend="nccl" if on_gpu else "gloo",
            store=store,
            rank=tp_rank,
            world_size=tp_size,
            device_id=torch.device(device) if on_gpu else None,
        )
        return dist.new_group(backend="gloo", timeout=FOREVER)


@contextmanager
def variables_set(settings: dict[str, str]) -> Iterator[None]:
    """Not `mock.patch.dict`: it empties the whole environment, while NCCL's threads may read it."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in settings.keys() - before.keys():
            del os.environ[name]


def follow_unless_first(config: EngineConfig) -> None:
    """torchrun runs the user's program on every rank. Only on rank 0 does it get past here."""
    tp_size = int(os.environ["WORLD_SIZE"])
    tp_rank = int(os.environ["RANK"])
    if tp_size != config.tensor_parallel_size:
        raise BadValue(f"torchrun started {tp_size} ranks. Set tensor_parallel_size to that.")
    if tp_rank > 0:
        follow(None, tp_rank, tp_size, config.device, local_rank=int(os.environ["LOCAL_RANK"]))
        sys.exit(0)


def follow(
    store: dist.Store | None, tp_rank: int, tp_size: int, first_device: str, local_rank: int
) -> None:
    """The whole life of a rank other than 0. `local_rank` is its number on its own machine."""
    device = first_device
    if first_device != "cpu":
        device = f"cuda:{torch.device(first_device).index + local_rank}"
    control = join(store, tp_rank, tp_size, device)

    def receive() -> Any:
        box = [None]
        dist.broadcast_object_list(box, src=0, group=control)
        return box[0]

    config, model_config = receive()
    worker = TpModelWorker(replace(config, device=device), model_config, tp_rank)
    while (call := receive()) is not None:
        function, args = call
        function(worker, *args)
    dist.destroy_process_group()


def any_has_exited(children: list[subprocess.Popen]) -> bool:
    return any(child.poll() is not None for child in children)


def abort_on_death(children: list[subprocess.Popen], closed: threading.Event) -> None:
    """gloo notices a dead peer at once. NCCL would go on waiting for it."""
    while not closed.wait(0.5):
        if any_has_exited(children):
            dist.distributed_c10d._abort_process_group()
            return


def exit_with_parent() -> None:
    os.read(0, 1)  # rank 0 never writes, so this returns when it is gone, however it went
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    store_path, own_rank, num_ranks, first_device = sys.argv[1:]
    file_store = dist.FileStore(store_path, int(num_ranks))
    file_store.set(f"ready {own_rank}", "")
    follow(file_store, int(own_rank), int(num_ranks), first_device, local_rank=int(own_rank))
