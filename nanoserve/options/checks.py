"""Checks on what users pass in. An option is declared once, with its limits and its help."""

import dataclasses
import difflib
import numbers
import re
from collections.abc import Collection, Sequence
from reprlib import repr as show  # cuts long values short
from typing import Any, get_args

from nanoserve.options.vllm_only import VLLM_ONLY
from nanoserve.refusals import BadType, BadValue

NUMBERS: dict[type, type] = {int: numbers.Integral, float: numbers.Real}  # NumPy's count too
SURROGATE = re.compile("[\ud800-\udfff]")


def check(name: str, value: Any, kind: type, limits: tuple | None = None) -> Any:
    """Return `value` as a `kind`. `limits` are a number's (lowest, highest) or a text's choices."""
    if not _is_a(value, kind):
        raise BadType(f"{name} must be of type {kind.__name__}, not {show(value)}.")
    if kind is str:
        if limits and value not in limits:
            raise BadValue(f"{name} must be one of {', '.join(limits)}, not {show(value)}.")
        if not value.isascii() and SURROGATE.search(value):
            raise BadValue(f"{name} is not valid Unicode. Remove its lone surrogate: {show(value)}")
    elif limits and not limits[0] <= value <= limits[1]:  # NaN fails too
        raise BadValue(f"{name} must be from {limits[0]} to {limits[1]}, not {show(value)}.")
    return kind(value) if kind in NUMBERS else value


def _is_a(value: Any, kind: type) -> bool:
    if isinstance(value, bool):  # which Python would also take for a number
        return kind is bool
    return isinstance(value, NUMBERS.get(kind, kind))


def as_list(value: Any) -> Any:
    """A tuple, an array or a data set's column as a list. Anything else is left as it is."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def check_list(name: str, values: Any, kind: type, most: int, limits: tuple | None = None) -> list:
    if not isinstance(values, list | tuple | set | range):
        raise BadType(f"{name} must be a list of {kind.__name__}, not {show(values)}.")
    if len(values) > most:
        raise BadValue(f"{name} has {len(values)} items. Give at most {most}.")
    return [check(f"each item of {name}", value, kind, limits) for value in values]


def check_names(owner: str, names: Collection, known: Collection[str]) -> None:
    for name in names:
        if name in VLLM_ONLY.get(owner, ()):
            raise BadType(
                f"{owner} does not take {name!r}. It is an option of vLLM's that nanoserve lacks. "
                "Leave it out."
            )
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.75)
            advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise BadType(f"{owner} does not take {name!r}. {advice}")


def option(default: Any, help: str, *limits: Any) -> Any:
    """A dataclass field that `Options` checks and that the command offers as a flag."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def kind_of(field: dataclasses.Field) -> Any:
    """`int` for a field annotated `int` or `int | None`."""
    alternatives = get_args(field.type)
    return alternatives[0] if alternatives else field.type


class Options:
    """Base of the dataclasses that users fill in: refuses unknown names and bad values."""

    __slots__ = ()

    def __new__(cls: Any, *args: Any, **given: Any) -> Any:
        check_names(getattr(cls, "KNOWN_AS", cls.__name__), given, cls.__dataclass_fields__)
        return object.__new__(cls)

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            may_be_none = type(None) in get_args(field.type)
            if field.metadata and not (value is None and may_be_none):
                value = check(field.name, value, kind_of(field), field.metadata["limits"])
                setattr(self, field.name, value)
