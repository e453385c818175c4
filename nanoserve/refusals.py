"""How nanoserve refuses bad input. The message of a refusal names the cause and the way out.

A refusal is the user's to mend, so the command shows only its message, and the server answers with
status 400. Any other exception is a bug, in our code or in your change, and keeps its traceback.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class BadInput(Exception):
    """Catch this to catch every refusal. Each is also the built-in exception for its case."""


class BadValue(BadInput, ValueError):
    """The value is not allowed, or the file does not hold what it should."""


class BadType(BadInput, TypeError):
    """The value is of the wrong type, or the option has an unknown name."""


class MissingFile(BadInput, FileNotFoundError):
    """A model or an adapter, or one of its files, cannot be found."""


@contextmanager
def naming(culprit: str) -> Iterator[None]:
    """Say which of many inputs a refusal is about."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{culprit}: {error}") from None


@contextmanager
def refusing(kinds: Any, message: str) -> Iterator[None]:
    """Around one call of a library, whose exceptions of these kinds can only mean bad input."""
    try:
        yield
    except kinds as error:
        raise BadValue(f"{message} ({error})") from None
