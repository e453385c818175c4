"""From a trace of addresses to panels, which say which program touched which part of a tensor.

A panel has a column for each cell of memory, in the order of their addresses, and a row for each
program. A cell is one head's key and value in one slot, one logit, one row of a matrix,
or one partial result.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from kernelkit.traces import Trace, tensor_name
from torch import Tensor

from loads.experiment import Experiment
from loads.page import Bar


class Program(NamedTuple):
    launch: int
    ids: tuple[int, ...]


class Row(NamedTuple):
    label: str
    program: Program | None  # None in a row of totals
    bars: list[Bar]


@dataclass
class Panel:
    title: str
    num_cells: int
    rows: list[Row]
    headings: list[Bar]  # names for ranges of cells


Touches = dict[Program, list[np.ndarray]]  # the elements of each of a program's loads, in order


def touches_of(traces: list[Trace], tensor: Tensor, is_store: bool = False) -> Touches:
    touches = defaultdict(list)
    for launch, trace in enumerate(traces):
        for access in trace.accesses:
            elements = (access.addresses - tensor.data_ptr()) // tensor.itemsize
            if access.is_store == is_store and 0 <= elements[0] < tensor.numel():
                touches[Program(launch, access.program)].append(elements)
    return dict(touches)


def loaded_bytes(experiment: Experiment) -> int:
    """From the watched tensors alone."""
    total = 0
    for tensor in experiment.case.watched.values():
        for loads in touches_of(experiment.traces, tensor).values():
            total += sum(map(len, loads)) * tensor.itemsize
    return total


def name_of(program: Program, traces: list[Trace]) -> str:
    """Such as "program 3", or "launch 1, program (0, 2)". Axes that are not used are left out."""
    trace = traces[program.launch]
    num_axes = 1
    for access in trace.accesses:
        for axis, index in enumerate(access.program):
            if index > 0:
                num_axes = max(num_axes, axis + 1)
    ids = str(program.ids[0]) if num_axes == 1 else str(program.ids[:num_axes])
    if len(traces) == 1:
        return f"program {ids}"
    return f"launch {program.launch + 1}, program {ids}"


def needed_slots(experiment: Experiment) -> np.ndarray:
    """[num_slots]: whether each slot holds a token that some query sees."""
    keys = experiment.case.watched["keys"]
    needed = np.zeros(keys.shape[:-2].numel(), dtype=bool)
    for sequence in experiment.case.sequences:
        needed[sequence.slots] = sequence.visible.any(axis=0)
    return needed


def cache_panels(experiment: Experiment) -> list[Panel]:
    """One for each KV head. Its cells are slots."""
    settings = experiment.settings
    needed = needed_slots(experiment)
    touches = {
        name: touches_of(experiment.traces, tensor)
        for name, tensor in experiment.case.watched.items()
    }
    programs = sorted({*touches["keys"], *touches["values"]})
    panels = []
    for kv_head in range(settings.kv_heads):
        rows = []
        counts = {name: np.zeros(len(needed)) for name in touches}  # elements loaded in each slot
        for program in programs:
            bars = {}
            for name in touches:
                loads = []
                for elements in touches[name].get(program, []):
                    slots, kv_heads = np.divmod(elements // settings.head_dim, settings.kv_heads)
                    loads.append(slots[kv_heads == kv_head])
                    counts[name] += np.bincount(loads[-1], minlength=len(needed))
                bars[name] = _bars(loads, label=_numbers)
            rows += _key_and_value_rows(name_of(program, experiment.traces), program, bars)
        totals = {name: _totals(counts[name] / settings.head_dim, needed) for name in counts}
        rows += _key_and_value_rows("times loaded", None, totals)
        panels.append(Panel(f"KV head {kv_head}", len(needed), rows, headings=[]))
    return panels


def logits_panels(experiment: Experiment) -> list[Panel]:
    """One for each row of logits. Its cells are tokens."""
    logits = experiment.case.watched["logits"]
    num_rows, vocab_size = logits.shape
    touches = touches_of(experiment.traces, logits)
    panels = []
    for index in range(num_rows):
        rows = []
        counts = np.zeros(vocab_size)
        for program, own in touches.items():
            loads = [elements[elements // vocab_size == index] % vocab_size for elements in own]
            counts += np.bincount(np.concatenate(loads), minlength=vocab_size)
            if bars := _bars(loads, label=_numbers):
                rows.append(Row(name_of(program, experiment.traces), program, bars))
        rows.append(Row("times loaded", None, _totals(counts, np.ones(vocab_size, dtype=bool))))
        panels.append(Panel(f"Logits row {index}", vocab_size, rows, headings=[]))
    return panels


def matrix_panels(experiment: Experiment) -> list[Panel]:
    """One for each watched tensor of a product. Its cells are the tensor's rows."""
    return [
        _panel_of_rows(experiment, name, needed=np.ones(len(tensor), dtype=bool))
        for name, tensor in experiment.case.watched.items()
    ]


def adapter_panels(experiment: Experiment) -> list[Panel]:
    """One each for LoRA's `a` and `b`. Their cells are the rows of one slot after another."""
    settings = experiment.settings
    slots = range(settings.max_loras)
    needed = np.repeat([slot in settings.lora_slots for slot in slots], settings.rank)
    panels = [_panel_of_rows(experiment, name, needed) for name in experiment.case.watched]
    for panel in panels:
        for slot in slots:
            start = slot * settings.rank
            panel.headings.append(Bar(start, start + settings.rank, f"slot {slot}"))
    return panels


def _panel_of_rows(experiment: Experiment, name: str, needed: np.ndarray) -> Panel:
    tensor = experiment.case.watched[name]
    row_size = tensor.numel() // len(needed)
    rows = []
    counts = np.zeros(len(needed))  # elements loaded in each row
    for program, own in touches_of(experiment.traces, tensor).items():
        loads = [elements // row_size for elements in own]
        counts += np.bincount(np.concatenate(loads), minlength=len(needed))
        rows.append(Row(name_of(program, experiment.traces), program, _bars(loads, label=_numbers)))
    rows.append(Row("times loaded", None, _totals(counts / row_size, needed)))
    return Panel(name, len(needed), rows, headings=[])


def hand_over_panels(experiment: Experiment) -> list[Panel]:
    """One for each tensor that one launch stores and another loads, as in split-KV."""
    traces = experiment.traces
    tensors: dict[int, tuple[str, Tensor]] = {}
    for trace in traces:
        for name, tensor in trace.tensors.items():
            tensors.setdefault(tensor.data_ptr(), (tensor_name(name), tensor))

    panels = []
    for name, tensor in tensors.values():
        stores = touches_of(traces, tensor, is_store=True)
        loads = touches_of(traces, tensor)
        if not stores or not loads or min(stores).launch >= max(loads).launch:
            continue
        holds_vectors = tensor.shape[-1] == experiment.settings.head_dim
        shape = tensor.shape[:-1] if holds_vectors else tensor.shape
        cell_size = tensor.numel() // shape.numel()
        rows = []
        for verb, touches in ("stores", stores), ("loads", loads):
            for program, own in touches.items():
                bars = _bars([elements // cell_size for elements in own], label=_always(verb))
                rows.append(Row(name_of(program, traces), program, bars))
        num_cells = max(bar.stop for row in rows for bar in row.bars)  # the rest is untouched
        indices = itertools.islice(np.ndindex(*shape), num_cells)
        headings = [Bar(cell, cell + 1, str(list(index))) for cell, index in enumerate(indices)]
        panels.append(Panel(name, num_cells, rows, headings))
    return panels


def follow(experiment: Experiment, position: int) -> tuple[int, list[str]]:
    """The slot of a position of the first sequence, and the steps from there to its address."""
    settings = experiment.settings
    block_size = settings.block_size
    block = experiment.case.block_tables[0][position // block_size]
    slot = block * block_size + position % block_size
    kv_head = settings.kv_heads - 1
    offset = (slot * settings.kv_heads + kv_head) * settings.head_dim
    keys = experiment.case.watched["keys"]
    loaders = []
    for program, loads in touches_of(experiment.traces, keys).items():
        for number, elements in enumerate(loads, start=1):
            if offset in elements:
                loaders.append(f"{name_of(program, experiment.traces)}, in its load {number}")
    if len(loaders) > 2:
        loaders[2:] = [f"{len(loaders) - 2} more"]
    return slot, [
        f"block   = block_table[{position} // {block_size}] = {block}",
        f"slot    = {block} * {block_size} + {position} % {block_size} = {slot}",
        f"offset  = ({slot} * {settings.kv_heads} + {kv_head}) * {settings.head_dim} = {offset}"
        f"   (for KV head {kv_head} of {settings.kv_heads})",
        f"address = keys_ptr + {offset} * {keys.itemsize} bytes",
        f"loaded by {'; '.join(loaders) or 'no program'}",
    ]


def _bars(loads: list[np.ndarray], label: Callable[[list[int]], str]) -> list[Bar]:
    """A bar for each range of cells that the same loads touched. Loads are numbered from 1."""
    ranges = []
    for number, cells in enumerate(loads, start=1):
        cells = np.unique(cells)
        gaps = np.flatnonzero(np.diff(cells) > 1) + 1
        for piece in np.split(cells, gaps):
            if len(piece):
                ranges.append((int(piece[0]), int(piece[-1]) + 1, number))
    edges = sorted({edge for start, stop, _ in ranges for edge in (start, stop)})
    bars = []
    for left, right in itertools.pairwise(edges):
        numbers = [number for start, stop, number in ranges if start <= left < stop]
        if numbers:
            bars.append(Bar(left, right, label(numbers)))
    return bars


def _numbers(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:3]))
    if len(numbers) == 1:
        return f"load {shown}"
    if len(numbers) <= 3:
        return f"loads {shown}"
    return f"loads {shown}, …"


def _always(text: str) -> Callable[[list[int]], str]:
    return lambda numbers: text


def _totals(times: np.ndarray, needed: np.ndarray) -> list[Bar]:
    bars = []
    start = 0
    for (count, is_needed), cells in itertools.groupby(zip(times.tolist(), needed.tolist())):
        stop = start + len(list(cells))
        if is_needed or count > 0:
            bars.append(
                Bar(start, stop, f"{round(count, 2):g}×", is_wrong=not is_needed or count < 1)
            )
        start = stop
    return bars


def _key_and_value_rows(
    label: str, program: Program | None, bars: dict[str, list[Bar]]
) -> list[Row]:
    """One row serves for both if the keys and the values were loaded alike."""
    if bars["keys"] != bars["values"]:
        return [
            Row(f"{label}, K", program, bars["keys"]),
            Row(f"{label}, V", program, bars["values"]),
        ]
    if bars["keys"]:
        return [Row(label, program, bars["keys"])]
    return []
