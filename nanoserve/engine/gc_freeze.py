"""Keeps start-up's objects out of the garbage collector's sight.

A full collection visits every object that torch and the engine have made, and stalls a step while
it does. `gc.freeze()` moves them where the collector never looks.

It moves the caller's objects too, and a cycle among those is then never freed. So only a program
that owns its process asks for it, with `freeze_gc=True`.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Freezing is process-wide, so only the last engine to close may undo it.
_num_open_engines = 0
_lock = threading.RLock()


@contextmanager
def frozen_gc() -> Iterator[None]:
    global _num_open_engines
    gc.collect()  # garbage that is frozen stays for good
    with _lock:
        gc.freeze()
        _num_open_engines += 1
    try:
        yield
    finally:
        with _lock:
            _num_open_engines -= 1
            if _num_open_engines == 0:
                gc.unfreeze()
