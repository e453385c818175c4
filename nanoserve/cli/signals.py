"""Ctrl-C and SIGTERM. Either ends the command quietly, with 128 plus its number as the status."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


class Terminated(KeyboardInterrupt):
    """SIGTERM, to be handled as Ctrl-C is."""


def leave_at_once_on_signals() -> None:
    """Before the run there is nothing to save, and a library's import may swallow an exception."""
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is for a shell's background job
            signal.signal(number, _leave)


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """During the run a signal is an exception, so that the finished results can be written."""
    replaced = {}
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) is _leave:
            replaced[number] = signal.signal(number, _raise)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


def _leave(number: int, frame: Any) -> NoReturn:
    os._exit(128 + number)


def _raise(number: int, frame: Any) -> NoReturn:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt
