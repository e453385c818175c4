"""Sleep: give the device's memory back, all of it, and take it again on waking.

It is easy to free the weights and the cache and forget the rest. The graphs have a pool of their
own. And the logits and the sampler's temporaries belong to no object at all: they are blocks that
warm-up left reserved in the allocator on purpose. So sleep empties the allocator, and waking
repeats the end of warm-up.

The engine has already preempted every request, so nothing that is freed here is needed again.
"""

from collections.abc import Collection

import torch

from nanoserve.worker import memory, warmup
from nanoserve.worker.tp_worker import TpModelWorker

TAGS = "weights", "kv_cache"


def sleep(worker: TpModelWorker, level: int) -> None:
    """Level 1 moves the weights to host memory, and level 2 drops them."""
    runner = worker.runner
    worker.asleep.update(TAGS)
    runner.graphs, runner.cache = None, []
    for linear in runner.weights.projections:
        linear.lora = None  # requests hold their adapters, and bring them again when readmitted
    for weight in runner.weights.all:
        if level == 2:
            weight.release()
        elif not weight.data.is_meta:
            weight.move(torch.device("cpu"))
    memory.empty_cache(runner.device)


def wake_up(worker: TpModelWorker, tags: Collection[str]) -> None:
    """A tag is struck off only once its work is done, so a wake that fails can be tried again."""
    runner = worker.runner
    waking = worker.asleep & set(tags)
    with worker.on_device():
        if "weights" in waking:
            warmup.place_weights(worker)
        if "kv_cache" in waking and not runner.cache:
            runner.allocate_cache(worker.num_blocks)
        if waking and waking == worker.asleep:
            runner.graphs = None
            warmup.capture_graphs(worker)  # everything has a new address
            warmup.run_sampler(worker)  # last, as at start-up
    worker.asleep -= waking
