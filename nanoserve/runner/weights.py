"""Every weight of the model, by checkpoint name: which shard this rank keeps, and loading it.

With several ranks, a `fan_out` layer is split by its outputs, so each rank has whole heads or its
own part of the MLP. The `fan_in` layer after it is split by its inputs to match, and one all-reduce
adds up the ranks' results. Norms and embeddings are whole on every rank.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.loading.model_config import ModelConfig
from nanoserve.runner.linear import Linear, Piece, Weight

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
Width = tuple[int, int]  # how many units (heads, say), and the size of one


class Weights:
    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
        kernels: Backend,
        rank: int,
        ranks: int,
    ) -> None:
        self.kernels = kernels
        self.config, self.dtype, self.device = config, dtype, device
        self.rank, self.num_ranks = rank, ranks
        self.all: list[Weight] = []
        self.by_name: dict[str, Weight] = {}
        self.projections: list[Linear] = []  # those that LoRA can adapt
        self._unseen: set[str] = set()  # the name that a tied table did not come under last time

    def vector(self, size: int, *names: str) -> Weight:
        pieces = {f"{name}.weight": Piece((size,)) for name in names}
        return self._add(Weight(pieces, self.dtype, self.kernels))

    def table(self, name: str) -> Linear:
        """An embedding, the output layer, or one table that is both."""
        shape = self.config.vocab_size, self.config.hidden_size
        return self._add(Linear({name: Piece(shape)}, self.dtype, self.kernels))

    def fan_out(self, parent: str, **widths: Width) -> Linear:
        """Projections of the hidden state, fused into one matrix product."""
        pieces = {
            name: Piece((units * size, self.config.hidden_size), rows=self.shard(units, size))
            for name, (units, size) in widths.items()
        }
        return self._projection(parent, pieces, all_reduce=False)

    def fan_in(self, parent: str, name: str, width: Width) -> Linear:
        piece = Piece((self.config.hidden_size, width[0] * width[1]), columns=self.shard(*width))
        return self._projection(parent, {name: piece}, all_reduce=self.num_ranks > 1)

    def shard(self, units: int, size: int) -> slice:
        """This rank's share. With fewer units (KV heads) than ranks, neighbours copy one."""
        start, stop = (units * rank // self.num_ranks for rank in (self.rank, self.rank + 1))
        return slice(start * size, max(stop, start + 1) * size)

    def _projection(self, parent: str, pieces: dict[str, Piece], all_reduce: bool) -> Linear:
        bias = None
        if pieces.keys() <= set(self.config.biased):
            cut = {f"{parent}.{n}_proj.bias": Piece(p.shape[:1], p.rows) for n, p in pieces.items()}
            bias = self._add(Weight(cut, self.dtype, self.kernels))
        named = {f"{parent}.{name}_proj.weight": piece for name, piece in pieces.items()}
        linear = Linear(named, self.dtype, self.kernels, bias, all_reduce)
        self.projections.append(linear)
        return self._add(linear)

    def _add(self, weight: Any) -> Any:
        self.all.append(weight)
        self.by_name |= dict.fromkeys(weight.pieces, weight)
        return weight

    def missing(self) -> list[str]:
        return sorted(name for weight in self.all for name in weight.missing)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.by_name[name].pieces[name].shape

    def check(self, given: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The tensors to load, all checked before the first one changes the model."""
        tensors = {n: t for n, t in dict(given).items() if not str(n).endswith(".inv_freq")}
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.is_meta or not tensor.is_floating_point():
                raise TypeError(f"Weight {name!r} must be a floating-point tensor with data.")
        if self.config.tied_embeddings and (names := tensors.keys() & {EMBEDDING, LM_HEAD}):
            self._tie(tensors, names)
        for name, tensor in tensors.items():
            if name not in self.by_name:
                raise ValueError(f"The model has no weight {name!r}. Names are like {EMBEDDING!r}.")
            if tensor.shape != self.shape(name):
                shapes = f"{tuple(tensor.shape)}, but config.json implies {self.shape(name)}"
                raise ValueError(f"Weight {name!r} has shape {shapes}. Is it another model's?")
        return tensors

    def _tie(self, tensors: dict[str, Tensor], names: set[str]) -> None:
        """A state dict has a tied table under both its names. Leave one, as EMBEDDING."""
        head = tensors.pop(LM_HEAD) if LM_HEAD in names else tensors[EMBEDDING]
        given = tensors.setdefault(EMBEDDING, head)
        if given.data_ptr() != head.data_ptr() and not given.equal(head):
            raise ValueError(f"{LM_HEAD} differs from {EMBEDDING}: unset tie_word_embeddings.")
        # If the second name comes alone, after the model is whole, it must not begin a new one.
        is_echo = len(tensors) == 1 and names == self._unseen and not self.missing()
        self._unseen = {EMBEDDING, LM_HEAD} - names
        if is_echo and self._embedding_equals(given):
            tensors.clear()
            self._unseen = set()

    def _embedding_equals(self, given: Tensor) -> bool:
        table = self.by_name[EMBEDDING]
        assert isinstance(table, Linear)
        held = table.data
        if table.packed is not None:
            every_token = torch.arange(len(given), device=self.device)
            held = self.kernels.to_tensor(self.kernels.embed(every_token, table.packed))
        return held.allclose(given.to(held), rtol=0, atol=2**-25)  # packing may round that much

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Load checked tensors. Old and new never mix: all are missing until they have come."""
        if not self.missing():
            for weight in self.all:
                weight.missing = set(weight.pieces)
        for name, tensor in tensors:
            self.by_name[name].load(name, tensor)
