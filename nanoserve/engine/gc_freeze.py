"""Keeps start-up's objects out of the garbage collector's sight.

A full collection visits every object that torch and the engine have made, and stalls a step while
it does. `gc.freeze()` moves them where the collector never looks. The InputBatch's reused lists are
among them, which is the point of reusing them.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_holders: list[None] = []  # one for each open engine, because freezing is process-wide


@contextmanager
def frozen_gc() -> Iterator[None]:
    gc.collect()  # garbage that is frozen stays for good
    gc.freeze()
    _holders.append(None)
    try:
        yield
    finally:
        _holders.pop()
        if not _holders:
            gc.unfreeze()
