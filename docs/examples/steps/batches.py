"""The three batches as text. Every field is shown, so one that a student adds is shown too."""

from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from nanoserve.options.engine_config import EngineConfig
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.scheduler.request import Request
from nanoserve.worker.model_worker_batch import NewRequestData

MOST_INNER_ITEMS = 32  # of one request's own list, such as a long prompt. Its middle is left out.
MOST_CHARACTERS = 80
PER_TOKEN = "token_ids", "positions", "slot_mapping"  # the page shows these as one table


def longest_list(config: EngineConfig) -> int:
    """Only a faulty batch has a longer list, as from a loop without end. The rest is not kept."""
    return max(config.token_budget, config.max_num_seqs or 0) + 1


def describe(
    schedule_batch: Any, worker_batch: Any, forward_batch: Any, config: EngineConfig
) -> dict[str, Any]:
    """A batch that the step did not get as far as is None, and is left out."""
    most = longest_list(config)
    described = {}
    if schedule_batch is not None:
        shown = _fields(_values(schedule_batch), most)
        shown["step"] += " before this"
        shown["budget"] += " left"
        described["ScheduleBatch"] = {"fields": shown}
    if worker_batch is not None:
        described["ModelWorkerBatch"] = {"fields": _fields(_values(worker_batch), most)}
    if forward_batch is not None:
        values = _values(forward_batch)
        values["block_table"] = _block_table(forward_batch, schedule_batch.requests)
        tokens = {name: values.pop(name)[:most].tolist() for name in PER_TOKEN}
        tokens["query_starts"] = forward_batch.query_starts[:most].tolist()
        tokens["count"] = len(forward_batch.token_ids)
        described["ForwardBatch"] = {"fields": _fields(values, most), "tokens": tokens}
    return described


def _values(batch: Any) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in fields(batch)}


def _block_table(batch: ForwardBatch, requests: list[Request]) -> list[list[int | str]]:
    """After a request's own blocks, its row holds leftovers that nothing reads. They become _."""
    rows = batch.block_table.tolist()
    for row, request in zip(rows, requests):
        num_own = len(request.block_ids)
        is_long = len(row) > MOST_INNER_ITEMS  # then the blanks would crowd its last blocks out
        row[num_own:] = [] if is_long else ["_"] * (len(row) - num_own)
    return rows


def _fields(values: dict[str, Any], most: int) -> dict[str, Any]:
    return {name: _field(value, most) for name, value in values.items()}


def _field(value: Any, most: int) -> str | dict[str, Any]:
    """A text, which is "" if the step does not use the field. Or the items of a list or a dict."""
    if value is None or (isinstance(value, list | dict) and not value):
        return ""
    if isinstance(value, Tensor):
        value = value.tolist()
    if not isinstance(value, list | tuple | dict):
        return _show(value)
    return {"brackets": "{}" if isinstance(value, dict) else "[]", "items": _items(value, most)}


def _items(values: Any, most: int) -> list[str]:
    if isinstance(values, dict):
        items = [f"{key}: {_show(item)}" for key, item in islice(values.items(), most)]
    else:
        items = [_show(item) for item in values[:most]]
    if len(values) > most:
        items.append(f"and {len(values) - most} more")
    return items


def _show(value: Any) -> str:
    if isinstance(value, Request):
        return f"r{value.id}"
    if isinstance(value, NewRequestData):
        return f"r{value.id}'s params and seed"
    if isinstance(value, Tensor):
        return _show(value.tolist())
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    if isinstance(value, list | tuple):
        return f"[{_both_ends(value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(_items(value, MOST_INNER_ITEMS)) + "}"
    if is_dataclass(value):
        return type(value).__name__
    return str(value)[:MOST_CHARACTERS]


def _both_ends(values: list | tuple) -> str:
    half = MOST_INNER_ITEMS // 2
    if len(values) > MOST_INNER_ITEMS:
        values = [*values[:half], f"({len(values) - 2 * half} more)", *values[-half:]]
    return ", ".join(_show(value) for value in values)
