"""Ctrl-C at a line of one's choice."""

import linecache
import sys
from contextlib import contextmanager, suppress
from itertools import count


@contextmanager
def interrupt_at(target, skipped=("kernels", "linear")):
    """Raise KeyboardInterrupt before the engine's `target`-th line. Yields whether it did.

    In a step the model's lines change nothing but the cache, so one of its files stands for all.
    """
    lines, raised = count(), []

    def trace(frame, event, arg):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("nanoserve") or any(word in module for word in skipped):
            return None
        if frame.f_code.co_name.startswith("<"):
            return None
        # A trace function, unlike Ctrl-C, can also strike between a `with` block and its exit.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not line.lstrip().startswith("with ") and next(lines) == target:
            raised.append(True)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield raised
    finally:
        sys.settrace(None)
