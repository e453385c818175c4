"""Loads weights: a checkpoint's, or those that a trainer sends with `reload_weights`.

An update is everything sent between two steps, and where a weight comes twice, the later one
counts. A step raises until the update has every weight: see `Weights.finish_update`.

A tied model has one table with two names, and an update may send it under either or both.
"""

import torch
from torch import Tensor

from nanoserve.loading import checkpoint
from nanoserve.loading.checkpoint import EMBEDDING, LM_HEAD, dummy_tensor, without_unused
from nanoserve.refusals import BadType, BadValue
from nanoserve.runner.weights import TABLES_DIFFER, Weights
from nanoserve.worker.tp_worker import TpModelWorker


def load_checkpoint(worker: TpModelWorker) -> None:
    weights = worker.runner.weights
    num_layers = worker.model_config.num_layers
    is_dummy = worker.config.load_format == "dummy"
    tensors = {}
    if not is_dummy:
        tensors = without_unused(checkpoint.read_checkpoint(worker.config), num_layers)
        tensors = check_tensors(weights, tensors)
        if EMBEDDING in tensors and LM_HEAD in tensors:
            fingerprint_tables(weights, tensors)  # the file may have changed since start-up
        tensors = {own_name(weights, name): tensor for name, tensor in tensors.items()}
        missing = sorted(weights.by_name.keys() - tensors.keys())
        if missing:
            raise BadValue(
                f"{worker.config.model} lacks {len(missing)} tensor(s), {missing[0]!r} for one. "
                "Download it again, or save it from AutoModelForCausalLM."
            )
    weights.begin_update()
    with worker.on_device():
        for name, weight in weights.by_name.items():
            weight.load(
                name, dummy_tensor(name, weights.shape(name)) if is_dummy else tensors[name]
            )
    weights.finish_update()


def check_tensors(weights: Weights, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors to load, all checked before the first one changes the model."""
    tensors = {}
    for name, tensor in given.items():
        if str(name).endswith(".inv_freq"):  # old checkpoints store RoPE's table
            continue
        if own_name(weights, name) not in weights.by_name:
            raise BadValue(f"The model has no weight {name!r}. Names are like {EMBEDDING!r}.")
        if not is_plain_tensor(tensor):
            raise BadType(f"Weight {name!r} must be a dense floating-point tensor with data.")
        shape = weights.shape(own_name(weights, name))
        if tensor.shape != shape:
            raise BadValue(
                f"Weight {name!r} has shape {tuple(tensor.shape)}, but config.json implies "
                f"{shape}. Is it another model's?"
            )
        tensors[name] = tensor
    return tensors


def is_plain_tensor(tensor: Tensor) -> bool:
    """A sparse, nested, meta or distributed tensor shows itself when a row of it is copied."""
    try:
        first_row = tensor.detach()[:1]
        torch.empty(first_row.shape, device="cpu").copy_(first_row)
    except Exception:  # each kind has an error of its own
        return False
    return tensor.is_floating_point()


def own_name(weights: Weights, name: str) -> str:
    return EMBEDDING if name == LM_HEAD and weights.model_config.tied_embeddings else name


def fingerprint_tables(weights: Weights, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied table under each name that it has among `tensors`. Raises if the two differ."""
    if not weights.model_config.tied_embeddings:
        return {}
    tables = {name: fingerprint(tensors[name]) for name in (EMBEDDING, LM_HEAD) if name in tensors}
    if len(tables) == 2 and not tables[EMBEDDING].equal(tables[LM_HEAD]):
        raise BadValue(TABLES_DIFFER)
    return tables


def fingerprint(table: Tensor) -> Tensor:
    """A weighted sum of each row's bits: exact on any device, and with no room for a copy."""
    column_numbers = torch.arange(1, table.shape[1] + 1, device=table.device)
    sums = []
    for rows in table.detach().split(1024):
        bits = rows.float().view(torch.int32)
        sums.append((bits * column_numbers).sum(dim=1))
    return torch.cat(sums).cpu()


def load_tensors(
    worker: TpModelWorker, tensors: dict[str, Tensor], tables: dict[str, Tensor]
) -> None:
    """The arguments are what `check_tensors` and `fingerprint_tables` have returned."""
    weights = worker.runner.weights
    if not weights.is_updating:
        weights.begin_update()
    by_own_name = {own_name(weights, name): tensor for name, tensor in tensors.items()}
    for name in by_own_name:  # if this call is cut short, no earlier one may stand in for the rest
        weights.by_name[name].missing.add(name)
    if weights.tp_rank == 0:  # it alone refuses a step, before the others hear of that step
        note_tables(weights, tables)
    with worker.on_device():
        for name, tensor in by_own_name.items():
            weights.by_name[name].load(name, tensor)


def note_tables(weights: Weights, tables: dict[str, Tensor]) -> None:
    """Two tables that differ are left for the step to refuse, since a later call may replace one.

    Two that agree are forgotten, so that neither is held against the next model's table.
    """
    latest = weights.unmatched_tables | tables
    agree = len(latest) == 2 and latest[EMBEDDING].equal(latest[LM_HEAD])
    weights.unmatched_tables = {} if agree else latest
