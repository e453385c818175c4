"""Small runs for the timeline's tests, and faults to plant in them."""

import json

from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.scheduler import Scheduler

SMALL = "--raw --temperature 0 --ignore-eos --max-tokens 6 --block-size 4 --num-kv-blocks 12"
PROMPTS = "the quick brown fox jumps over", "hello world again and more", "cats"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def from_step_3(monkeypatch, change):
    """Calls change(scheduler, batch) at the end of `Scheduler.schedule`."""
    schedule = Scheduler.schedule

    def changed(self):
        batch = schedule(self)
        if batch.step >= 2:
            change(self, batch)
        return batch

    monkeypatch.setattr(Scheduler, "schedule", changed)


def raise_an_error(scheduler, batch):
    raise KeyError("<b>mine</b>")


def never_release(monkeypatch):
    monkeypatch.setattr(BlockPool, "release", lambda self, blocks: None)
