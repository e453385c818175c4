"""Run the kernel in a file on random inputs, check its result, and keep a trace of its loads.

The file's function is given the inputs that its parameters name. That is how one command serves
every rung, the engine's kernels, the labs' kernels, and any changed copy of them.
"""

import importlib.util
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import harness
import numpy as np
from kernelkit.address_check import checked_kernels
from kernelkit.interpreter_hooks import is_one_pointer, value_of
from kernelkit.traces import Trace
from torch import Tensor

from loads.cases import CASES, Case
from loads.settings import BadInput, Settings

# The settings that reach a function through each of its parameters.
SETTINGS_OF = {
    "keys": ["seq_lens", "heads", "kv_heads", "head_dim"],
    "block_table": ["block_size", "follow"],
    "plan": ["block_size", "follow", "query_lens", "processors", "window"],
    "logits": ["vocab_size"],
    "temperature": ["temperature"],
    "top_k": ["top_k"],
    "top_p": ["top_p"],
    "weight": ["tokens", "in_features", "out_features"],
    "scales": ["tokens", "in_features", "out_features"],
    "lora_slots": ["lora_slots", "max_loras", "rank", "in_features", "out_features"],
}


class Pass(NamedTuple):
    """One call of the pivot search's `_compare`, with what it returned."""

    row: int  # the address of the row of logits
    pivot: float
    num_above: int
    above: float  # the nearest logit on each side of the pivot
    below: float


@dataclass
class Experiment:
    name: str
    settings: Settings
    case: Case
    traces: list[Trace]
    passes: list[Pass]  # empty unless the file has a pivot search
    first_ranges: dict[int, tuple[float, float]]  # its `low` and `high`, by the row's address
    result: Tensor
    mistake: str | None  # how the result differs from the reference's


def run(path: Path, given: dict[str, Any]) -> Experiment:
    """`given` holds the settings that the user chose."""
    settings = Settings(**given)
    module = _import(path)
    function = _find_function(module, path)
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    _refuse_unused(given, names, path)
    with _errors_explained(path):  # the plan of the engine's attention may be the user's too
        case = CASES[function.__name__](names, settings)
    for name, parameter in parameters.items():
        if name not in case.inputs and parameter.default is parameter.empty:
            raise BadInput(
                f"`{function.__name__}` has a parameter `{name}`, which needs a default value. "
                f"The inputs on offer are {', '.join(case.inputs)}."
            )

    inputs = {name: case.inputs[name] for name in names if name in case.inputs}
    traces: list[Trace] = []
    passes = _record_passes(module)
    first_ranges = _record_first_ranges(module)
    # A wrong kernel may compute with NaN. The check below reports that better than NumPy does.
    with (
        _errors_explained(path),
        checked_kernels(_refuse, traces=traces),
        np.errstate(all="ignore"),
    ):
        result = function(**inputs)
    if not traces:
        raise BadInput(f"`{function.__name__}` in {path} launched no Triton kernel.")
    if case.changed_in_place is not None:
        result = case.changed_in_place
    if not isinstance(result, Tensor):
        raise BadInput(f"`{function.__name__}` in {path} must return a tensor.")
    mistake = harness.find_mistake(result, case.expected)
    return Experiment(path.name, settings, case, traces, passes, first_ranges, result, mistake)


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise BadInput(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    with _errors_explained(path):
        spec.loader.exec_module(module)
    return module


def _find_function(module: ModuleType, path: Path) -> Callable[..., Any]:
    for name in CASES:
        function = getattr(module, name, None)
        if inspect.isfunction(function) and function.__name__ == name:
            return function
    raise BadInput(f"{path} must define one of the functions {', '.join(CASES)}.")


def _record_passes(module: ModuleType) -> list[Pass]:
    """A list that gains each call of the module's `_compare`, if that takes a row and a pivot."""
    passes: list[Pass] = []

    def record(row: int, arguments: dict[str, Any], results: Any) -> None:
        if "pivot" in arguments and isinstance(results, tuple) and len(results) == 3:
            passes.append(Pass(row, value_of(arguments["pivot"]), *map(value_of, results)))

    _watch(module, "_compare", record)
    return passes


def _record_first_ranges(module: ModuleType) -> dict[int, tuple[float, float]]:
    """A dict that gains the range of each search that is given one, as the engine's is."""
    first_ranges: dict[int, tuple[float, float]] = {}

    def record(row: int, arguments: dict[str, Any], results: Any) -> None:
        if "low" in arguments and "high" in arguments:
            first_ranges[row] = value_of(arguments["low"]), value_of(arguments["high"])

    _watch(module, "_kth_largest", record)
    return first_ranges


def _watch(
    module: ModuleType, name: str, record: Callable[[int, dict[str, Any], Any], None]
) -> None:
    """Call record(the row's address, arguments, results) after each call of a Triton helper.

    The row is its first argument, under any name. A helper that begins with a tile is left out.
    """
    helper: Any = getattr(module, name, None)
    if not getattr(helper, "arg_names", None):
        return

    def watched(*args: Any, **kwargs: Any) -> Any:
        results = helper(*args, **kwargs)
        arguments = dict(zip(helper.arg_names, args)) | kwargs
        row = arguments.get(helper.arg_names[0])
        if is_one_pointer(row):
            record(value_of(row), arguments, results)
        return results

    vars(module)[name] = watched


def _refuse(message: str) -> NoReturn:
    raise BadInput(message)


@contextmanager
def _errors_explained(path: Path) -> Iterator[None]:
    """Tell an error outside a kernel in one line, with its place in the file or one beside it."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        where = str(path)
        for frame in traceback.extract_tb(error.__traceback__):
            file = Path(frame.filename).resolve()
            if file.parent == path.resolve().parent and file.is_file():
                where = f"{path.with_name(file.name)}, line {frame.lineno}"
        raise BadInput(f"{where}: {type(error).__name__}: {error}") from error


def _refuse_unused(given: dict[str, Any], parameters: list[str], path: Path) -> None:
    used = [setting for name in parameters for setting in SETTINGS_OF.get(name, [])]
    for setting in given:
        if setting not in used:
            raise BadInput(f"--{setting.replace('_', '-')} does not apply to {path.name}.")
