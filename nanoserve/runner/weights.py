"""Every weight of the model, by checkpoint name: which shard this rank keeps, and loading it.

With several ranks, a column-parallel layer is split by its outputs, so each rank has whole heads or
its own part of the MLP. The row-parallel layer after it is split by its inputs to match, and one
all-reduce adds up the ranks' results. Norms and embeddings are whole on every rank.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.loading.checkpoint import EMBEDDING, LM_HEAD
from nanoserve.loading.model_config import ModelConfig
from nanoserve.runner.linear import Linear, Piece, Weight

PACKING_ERROR = 2**-25  # the most that a back end's `pack` may move a value


class Width(NamedTuple):
    """A layer's inputs or outputs, in units that ranks cannot split, such as heads."""

    num_units: int
    unit_size: int = 1

    @property
    def size(self) -> int:
        return self.num_units * self.unit_size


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
        self.by_name: dict[str, Weight] = {}  # a fused weight is here under each piece's name
        self.projections: list[Linear] = []  # those that LoRA can adapt
        # If a tied table has come under one of its two names, this is the other, which may follow.
        self._awaited_tied_name: str | None = None

    # The decoder declares its weights with these.

    def vector(self, size: int, *modules: str) -> Weight:
        pieces = {f"{module}.weight": Piece((size,)) for module in modules}
        vector = Weight(pieces, self.dtype, self.kernels)
        self._register(vector)
        return vector

    def table(self, name: str) -> Linear:
        """An embedding, the output layer, or one table that is both."""
        shape = self.model_config.vocab_size, self.model_config.hidden_size
        table = Linear({name: Piece(shape)}, self.dtype, self.kernels)
        self._register(table)
        return table

    def column_parallel(self, outputs: dict[str, Width], has_bias: bool) -> Linear:
        """Projections of the hidden state, by module name, fused into one matrix product."""
        pieces = {}
        for module, width in outputs.items():
            shape = width.size, self.model_config.hidden_size
            pieces[module] = Piece(shape, outputs=self.shard(width))
        return self._projection(pieces, has_bias, all_reduce=False)

    def row_parallel(self, module: str, inputs: Width, has_bias: bool) -> Linear:
        """A projection back to the hidden state."""
        piece = Piece((self.model_config.hidden_size, inputs.size), inputs=self.shard(inputs))
        return self._projection({module: piece}, has_bias, all_reduce=self.tp_size > 1)

    def shard(self, width: Width) -> slice:
        """This rank's share. With fewer units (KV heads) than ranks, neighbours copy one."""
        first = width.num_units * self.tp_rank // self.tp_size
        end = width.num_units * (self.tp_rank + 1) // self.tp_size
        end = max(end, first + 1)
        return slice(first * width.unit_size, end * width.unit_size)

    def _projection(self, modules: dict[str, Piece], has_bias: bool, all_reduce: bool) -> Linear:
        bias = None
        if has_bias:
            bias_pieces = {}
            for module, piece in modules.items():
                bias_pieces[f"{module}.bias"] = Piece(piece.shape[:1], outputs=piece.outputs)
            bias = Weight(bias_pieces, self.dtype, self.kernels)
            self._register(bias)
        pieces = {f"{module}.weight": piece for module, piece in modules.items()}
        linear = Linear(pieces, self.dtype, self.kernels, bias, all_reduce)
        self._register(linear)
        self.projections.append(linear)
        return linear

    def _register(self, weight: Weight) -> None:
        self.all.append(weight)
        for name in weight.pieces:
            self.by_name[name] = weight

    # Loading.

    def missing(self) -> list[str]:
        return sorted(name for weight in self.all for name in weight.missing)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.by_name[name].pieces[name].shape

    def check(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors to load, all checked before the first one changes the model."""
        tensors = {}
        for name, tensor in given.items():
            if str(name).endswith(".inv_freq"):  # old checkpoints store RoPE's table
                continue
            if not isinstance(tensor, Tensor) or tensor.is_meta or not tensor.is_floating_point():
                raise TypeError(f"Weight {name!r} must be a floating-point tensor with data.")
            tensors[name] = tensor
        if self.model_config.tied_embeddings and (EMBEDDING in tensors or LM_HEAD in tensors):
            tensors = self._merge_tied_names(tensors)
        for name, tensor in tensors.items():
            if name not in self.by_name:
                raise ValueError(f"The model has no weight {name!r}. Names are like {EMBEDDING!r}.")
            if tensor.shape != self.shape(name):
                raise ValueError(
                    f"Weight {name!r} has shape {tuple(tensor.shape)}, but config.json implies "
                    f"{self.shape(name)}. Is it another model's?"
                )
        return tensors

    def _merge_tied_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict has a tied table under both its names. Keep it once, as EMBEDDING."""
        if self._is_repeat_of_tied_table(tensors):
            self._awaited_tied_name = None
            return {}
        if LM_HEAD not in tensors:
            self._awaited_tied_name = LM_HEAD
            return tensors
        head = tensors.pop(LM_HEAD)
        if EMBEDDING not in tensors:
            self._awaited_tied_name = EMBEDDING
            return tensors | {EMBEDDING: head}
        embedding = tensors[EMBEDDING]
        if embedding.data_ptr() != head.data_ptr() and not embedding.equal(head):
            raise ValueError(f"{LM_HEAD} differs from {EMBEDDING}: unset tie_word_embeddings.")
        self._awaited_tied_name = None
        return tensors

    def _is_repeat_of_tied_table(self, tensors: dict[str, Tensor]) -> bool:
        """Whether these are only the table that we have just been given, under its other name.

        If the model is whole by then, that must not be taken for the start of a new model.
        """
        if list(tensors) != [self._awaited_tied_name]:
            return False
        if self.missing():
            return False
        (given,) = tensors.values()
        table = self.by_name[EMBEDDING]
        assert isinstance(table, Linear)
        held = table.unpacked()
        if held.shape != given.shape:
            return False
        parts = zip(held.split(1024), given.split(1024))  # a GPU has no room for a second table
        return all(a.allclose(b.to(a), rtol=0, atol=PACKING_ERROR) for a, b in parts)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Load checked tensors. Old and new never mix: all are missing until they have come."""
        if not self.missing():
            for weight in self.all:
                weight.missing = set(weight.pieces)
        for name, tensor in tensors:
            self.by_name[name].load(name, tensor)
