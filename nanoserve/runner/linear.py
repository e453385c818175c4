"""One weight and its storage, and the linear layer.

The decoder sees none of this. It calls a Linear, whose storage may be this rank's shard of three
fused projections, packed for the CPU, or asleep in host memory.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanoserve.kernels.backend import Array, Backend

EVERYTHING = slice(None)


class Piece(NamedTuple):
    """A tensor of the checkpoint, and the shard of it that this rank keeps."""

    shape: tuple[int, ...]  # (out_features, in_features), or (out_features,) for a vector
    outputs: slice = EVERYTHING
    inputs: slice = EVERYTHING

    def shard_of(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 1:
            return tensor[self.outputs]
        return tensor[self.outputs, self.inputs]


class Weight:
    """One tensor on the device: the shards of one or more pieces, stacked along their outputs."""

    def __init__(self, pieces: dict[str, Piece], dtype: torch.dtype, kernels: Backend) -> None:
        self.pieces = pieces
        self.kernels = kernels
        self.missing = set(pieces)  # those that are yet to be loaded
        self.spans: dict[str, slice] = {}  # where each piece lies in `data`
        out_features = 0
        for name, piece in pieces.items():
            # On the meta device a tensor has a shape and no memory.
            shard = piece.shard_of(torch.empty(piece.shape, device="meta"))
            self.spans[name] = slice(out_features, out_features + len(shard))
            out_features += len(shard)
        in_shape = shard.shape[1:]  # the same for every piece, and empty for a vector
        self._hold(torch.empty(out_features, *in_shape, dtype=dtype, device="meta"))

    def load(self, name: str, tensor: Tensor) -> None:
        """Copy one piece in. On a GPU that is in place, so captured graphs stay valid."""
        if self.data.is_meta:
            self._allocate("cpu")
        self.data[self.spans[name]] = self.pieces[name].shard_of(tensor.detach())
        self.missing.discard(name)

    def move(self, device: torch.device) -> None:
        if self.data.is_meta:
            self._allocate(device)
        self._hold(self.data.to(device))

    def release(self) -> None:
        self.missing = set(self.pieces)
        self._allocate("meta")

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def _allocate(self, device: torch.device | str) -> None:
        self._hold(torch.empty(self.data.shape, dtype=self.data.dtype, device=device))

    def _hold(self, data: Tensor) -> None:
        self.data = data
        self.array: Any = None  # the same memory, as the back end's type
        if not data.is_meta:
            self.array = self.kernels.from_tensor(data)


class Linear(Weight):
    """x @ weight.T + bias, with any LoRA adapters added, summed over the ranks if it is split."""

    def __init__(
        self,
        pieces: dict[str, Piece],
        dtype: torch.dtype,
        kernels: Backend,
        bias: Weight | None = None,
        all_reduce: bool = False,
    ) -> None:
        super().__init__(pieces, dtype, kernels)
        self.bias = bias
        self.all_reduce = all_reduce
        self.packed: Any = None  # the back end's own form of the weight, which then replaces `data`
        self.lora: tuple[Any, Any] | None = None  # A and B of every adapter: see lora.py

    def __call__(self, x: Array, lora_slots: Array | None = None) -> Array:
        y = self.kernels.linear(x, self.matrix)
        if lora_slots is not None and self.lora is not None:
            a, b = self.lora
            self.kernels.add_lora(y, x, a, b, lora_slots)
        if self.all_reduce:
            torch.distributed.all_reduce(self.kernels.to_tensor(y))
        if self.bias is not None:
            y += self.bias.array
        return y

    @property
    def matrix(self) -> Any:
        return self.data if self.packed is None else self.packed

    def unpacked(self) -> Tensor:
        if self.packed is None:
            return self.data
        every_output = torch.arange(len(self.data), device="cpu")
        return self.kernels.to_tensor(self.kernels.embed(every_output, self.packed))

    def load(self, name: str, tensor: Tensor) -> None:
        if self.packed is not None:  # a packed weight cannot be changed in part
            self.release()
        super().load(name, tensor)
        if not self.missing:
            self.packed = self.kernels.pack(self.data)
            if self.packed is not None:
                self._allocate("meta")

    def move(self, device: torch.device) -> None:
        if self.packed is None:  # only a CPU packs, so a packed weight has nowhere to go
            super().move(device)

    def release(self) -> None:
        super().release()
        self.packed = None

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes
