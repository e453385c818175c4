"""How a checkpoint's tensors become a matrix product. Take a layer's q_proj, k_proj and v_proj:

1. Shard. `Weight.load` takes this rank's part of each. With one rank, that is all of it.
2. Fuse. It copies the three into the rows of one tensor, `data`, so that one product serves all.
3. Pack. When the last has come, `Linear.load` lets the back end store them in a faster layout.
4. Multiply. `Linear.__call__` is the product, with its bias and any LoRA adapters.

A norm's weight or a bias is a plain `Weight`, and takes only the first two steps.
"""

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend, Matrix

Shape = tuple[int, ...]  # (out_features, in_features), or (out_features,) for a vector
Shard = tuple[slice, ...]  # an index into a tensor: a slice of each dimension


class Weight:
    """One tensor on the device. While it is on the meta device, it has a shape and no memory."""

    def __init__(
        self, shapes: dict[str, Shape], shards: dict[str, Shard], dtype: torch.dtype
    ) -> None:
        self.shapes = shapes  # of the checkpoint's tensors, by name
        self.shards = shards  # the part of each that this rank keeps
        self.rows: dict[str, slice] = {}  # where that part lies in `data`
        self.missing = set(shapes)  # those that are yet to be loaded
        num_rows = 0
        for name, shape in shapes.items():
            part = torch.empty(shape, device="meta")[shards[name]]
            self.rows[name] = slice(num_rows, num_rows + len(part))
            num_rows += len(part)
        self.shape = num_rows, *part.shape[1:]
        self.dtype = dtype
        self.data = torch.empty(self.shape, dtype=dtype, device="meta")

    def load(self, name: str, tensor: Tensor) -> None:
        """Copy one tensor in. On a GPU that is in place, so captured graphs stay valid."""
        if self.data.is_meta:
            self._allocate("cpu")
        self.data[self.rows[name]] = tensor.detach()[self.shards[name]]
        self.missing.discard(name)

    def move(self, device: torch.device) -> None:
        if self.data.is_meta:
            self._allocate(device)
        self.data = self.data.to(device)

    def release(self) -> None:
        self.missing = set(self.shapes)
        self._allocate("meta")

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def _allocate(self, device: torch.device | str) -> None:
        self.data = torch.empty(self.shape, dtype=self.dtype, device=device)


class Linear(Weight):
    """x @ weight.T + bias, with any LoRA adapters added, summed over the ranks if it is split."""

    matrix: Matrix  # the weight as the back end multiplies by it: a Tensor, or a packed form

    def __init__(
        self,
        shapes: dict[str, Shape],
        shards: dict[str, Shard],
        dtype: torch.dtype,
        kernels: Backend,
        bias: Weight | None = None,
        all_reduce: bool = False,
    ) -> None:
        super().__init__(shapes, shards, dtype)
        self.kernels = kernels
        self.bias = bias
        self.all_reduce = all_reduce
        self.lora: tuple[Tensor, Tensor] | None = None  # A and B of every adapter: see lora.py

    def __call__(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        """From [num_tokens, in_features] to [num_tokens, out_features]."""
        y = self.kernels.linear(x, self.matrix)
        if lora_slots is not None and self.lora is not None:
            a, b = self.lora
            self.kernels.add_lora(y, x, a, b, lora_slots)
        if self.all_reduce:
            torch.distributed.all_reduce(y)
        if self.bias is not None:
            y += self.bias.data
        return y

    def look_up(self, indices: Tensor) -> Tensor:
        """These rows of the matrix, packed or not. An embedding table has a row for each token."""
        return self.kernels.embed(indices, self.matrix)

    def load(self, name: str, tensor: Tensor) -> None:
        if self.is_packed and self.missing == set(self.shapes):
            self.release()  # no part is to be kept, so `data` need not unpack it
        super().load(name, tensor)
        if not self.missing:
            self.matrix = self.kernels.pack(self.data)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.matrix, Tensor)

    @property
    def data(self) -> Tensor:
        """The weight as a tensor. This undoes any packing, so that a change to it takes effect."""
        if not isinstance(self.matrix, Tensor):
            self.matrix = self.look_up(torch.arange(self.shape[0], device="cpu"))
        return self.matrix

    @data.setter
    def data(self, tensor: Tensor) -> None:
        self.matrix = tensor

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes
