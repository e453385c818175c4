"""Every weight of the model, by checkpoint name: which shard this rank keeps, and where it lies.

With several ranks, a column-parallel layer is split by its outputs, so each rank has whole heads or
its own part of the MLP. The row-parallel layer after it is split by its inputs to match, and one
all-reduce adds up the ranks' results. Norms and embeddings are whole on every rank.
"""

from typing import TypeVar

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.loading.checkpoint import EMBEDDING, LM_HEAD
from nanoserve.loading.model_config import ModelConfig
from nanoserve.refusals import BadValue
from nanoserve.runner.linear import Linear, Shape, Shard, Weight

ALL = slice(None)
SomeWeight = TypeVar("SomeWeight", bound=Weight)
TABLES_DIFFER = (
    f"{LM_HEAD} differs from {EMBEDDING}, and this model ties them. Send the table again, under "
    "one name or the same under both. To keep two tables, unset tie_word_embeddings in config.json."
)


class Weights:
    def __init__(
        self,
        model_config: ModelConfig,
        dtype: torch.dtype,
        kernels: Backend,
        tp_rank: int,
        tp_size: int,
    ) -> None:
        self.model_config = model_config
        self.dtype = dtype
        self.kernels = kernels
        self.tp_rank = tp_rank
        self.tp_size = tp_size
        self.all: list[Weight] = []
        self.by_name: dict[str, Weight] = {}  # a fused weight is here under each of its names
        self.projections: list[Linear] = []  # those that LoRA can adapt
        self.is_updating = True  # a weight has come or gone since the last step
        self.unmatched_tables: dict[str, Tensor] = {}  # by name: see `reload.note_tables`

    # The decoder declares its weights with these.

    def vector(self, size: int, *modules: str) -> Weight:
        shapes: dict[str, Shape] = {f"{module}.weight": (size,) for module in modules}
        shards: dict[str, Shard] = dict.fromkeys(shapes, (ALL,))
        return self.register(Weight(shapes, shards, self.dtype))

    def table(self, name: str) -> Linear:
        """An embedding, the output layer, or one table that is both."""
        shape = self.model_config.vocab_size, self.model_config.hidden_size
        return self.register(Linear({name: shape}, {name: (ALL, ALL)}, self.dtype, self.kernels))

    def column_parallel(self, out_sizes: dict[str, int], has_bias: bool, unit: int = 1) -> Linear:
        """Projections of the hidden state, by module name, fused into one matrix product."""
        shapes: dict[str, Shape] = {}
        shards: dict[str, Shard] = {}
        for module, size in out_sizes.items():
            shapes[f"{module}.weight"] = size, self.model_config.hidden_size
            shards[f"{module}.weight"] = self.share(size, unit), ALL
        return self._projection(shapes, shards, has_bias, all_reduce=False)

    def row_parallel(self, module: str, in_size: int, has_bias: bool, unit: int = 1) -> Linear:
        """A projection back to the hidden state."""
        return self._projection(
            shapes={f"{module}.weight": (self.model_config.hidden_size, in_size)},
            shards={f"{module}.weight": (ALL, self.share(in_size, unit))},
            has_bias=has_bias,
            all_reduce=self.tp_size > 1,
        )

    def share(self, size: int, unit: int = 1) -> slice:
        """This rank's share, in whole units, such as heads. With too few, neighbours copy one."""
        num_units = size // unit
        first = num_units * self.tp_rank // self.tp_size
        end = num_units * (self.tp_rank + 1) // self.tp_size
        end = max(end, first + 1)
        return slice(first * unit, end * unit)

    def _projection(
        self, shapes: dict[str, Shape], shards: dict[str, Shard], has_bias: bool, all_reduce: bool
    ) -> Linear:
        bias = self._bias(shapes, shards) if has_bias else None
        linear = Linear(shapes, shards, self.dtype, self.kernels, bias, all_reduce)
        self.projections.append(linear)
        return self.register(linear)

    def _bias(self, shapes: dict[str, Shape], shards: dict[str, Shard]) -> Weight:
        """A bias has an entry for each row of its matrix, and is sharded as those rows are."""
        bias_shapes = {}
        bias_shards = {}
        for name in shapes:
            bias_name = name.removesuffix("weight") + "bias"
            bias_shapes[bias_name] = shapes[name][:1]
            bias_shards[bias_name] = shards[name][:1]
        return self.register(Weight(bias_shapes, bias_shards, self.dtype))

    def register(self, weight: SomeWeight) -> SomeWeight:
        """From now on it is loaded, moved and dropped with the others."""
        self.all.append(weight)
        for name in weight.shapes:
            self.by_name[name] = weight
        return weight

    # Start-up, sleep and waking move them with these.

    def place(self, device: torch.device) -> None:
        for weight in self._unpacked():
            weight.move(device)

    def offload(self) -> None:
        for weight in self._unpacked():
            if not weight.data.is_meta:
                weight.move(torch.device("cpu"))

    def _unpacked(self) -> list[Weight]:
        """Only a CPU packs, so a packed weight has nowhere to move to."""
        packed = {weight for weight in self.all if isinstance(weight, Linear) and weight.is_packed}
        return [weight for weight in self.all if weight not in packed]

    def drop(self) -> None:
        self.begin_update()
        for weight in self.all:
            weight.release()

    # An update is all that is loaded between two steps: see worker/reload.py.

    def begin_update(self) -> None:
        """Every weight counts as missing until it has come, so none is left from the old model."""
        for weight in self.all:
            weight.missing = set(weight.shapes)
        self.unmatched_tables = {}
        self.is_updating = True  # last, so that a beginning which Ctrl-C cuts short is made again

    def finish_update(self) -> None:
        if len(self.unmatched_tables) == 2:
            # Neither counts. So no step runs with one, and neither stands in the next one's way.
            self.by_name[EMBEDDING].missing.add(EMBEDDING)
            self.unmatched_tables = {}
            raise BadValue(TABLES_DIFFER)
        missing = self.missing()
        if missing:
            raise RuntimeError(
                f"{len(missing)} weight(s) are not loaded, {missing[0]!r} for one. Pass them to "
                "reload_weights(), or call it with no argument to read the checkpoint again."
            )
        self.is_updating = False

    def missing(self) -> list[str]:
        return sorted(name for weight in self.all for name in weight.missing)

    def shape(self, name: str) -> Shape:
        return self.by_name[name].shapes[name]

    def projection_shapes(self) -> dict[str, Shape]:
        """The weights that an adapter may change, by name, with their shapes before sharding."""
        return {name: self.shape(name) for linear in self.projections for name in linear.shapes}

    @property
    def nbytes(self) -> int:
        """With the LoRA slots."""
        lora_stacks = [stack for linear in self.projections for stack in linear.lora or ()]
        lora_bytes = sum(stack.nbytes for stack in lora_stacks)
        return lora_bytes + sum(weight.nbytes for weight in self.all)
