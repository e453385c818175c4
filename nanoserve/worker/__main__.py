"""What each rank that the engine starts runs: python -m nanoserve.worker STORE RANK SIZE DEVICE."""

import os
import sys
import threading

import torch.distributed as dist

from nanoserve.worker.ranks import follow


def exit_with_parent() -> None:
    os.read(0, 1)  # rank 0 never writes, so this returns when it is gone, however it went
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    path, tp_rank, tp_size, device = sys.argv[1:]
    store = dist.FileStore(path, int(tp_size))
    store.set(f"ready {tp_rank}", "")
    follow(store, int(tp_rank), int(tp_size), device, local_rank=int(tp_rank))
