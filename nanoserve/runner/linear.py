"""The model's weights: how they are sharded, fused, packed and put away, and the linear layer.

The decoder sees none of this. It calls a Linear, whose storage may be this rank's shard of three
fused projections, packed for the CPU, or asleep in host memory.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Piece(NamedTuple):
    """A tensor of the checkpoint, and the part of it that this rank keeps."""

    shape: tuple[int, ...]
    rows: slice = slice(None)
    columns: slice = slice(None)

    def cut(self, tensor: Tensor) -> Tensor:
        return tensor[(self.rows, self.columns)[: len(self.shape)]]


class Weight:
    """One tensor on the device: one or more pieces of the checkpoint, stacked row after row."""

    def __init__(self, pieces: dict[str, Piece], dtype: torch.dtype) -> None:
        self.pieces = pieces
        self.spans: dict[str, slice] = {}  # each piece's rows in `data`
        end = 0
        for name, piece in pieces.items():
            height, *width = piece.cut(torch.empty(piece.shape, device="meta")).shape
            self.spans[name], end = slice(end, end + height), end + height
        # On the meta device a tensor has a shape and no memory.
        self.data = torch.empty(end, *width, dtype=dtype, device="meta")
        self.missing = set(pieces)

    def load(self, name: str, tensor: Tensor) -> None:
        """Copy one piece in. On a GPU that is in place, so captured graphs stay valid."""
        if self.data.is_meta:
            self._allocate("cpu")
        self.data[self.spans[name]] = self.pieces[name].cut(tensor.detach())
        self.missing.discard(name)

    def move(self, device: torch.device) -> None:
        if self.data.is_meta:
            self._allocate(device)
        self.data = self.data.to(device)

    def _allocate(self, device: torch.device | str) -> None:
        self.data = torch.empty(self.data.shape, dtype=self.data.dtype, device=device)

    def release(self) -> None:
        self.missing = set(self.pieces)
        self._allocate("meta")

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class Linear(Weight):
    """x @ weight.T + bias, with any LoRA adapters added, summed over the ranks if it is split."""

    def __init__(
        self, pieces: dict[str, Piece], dtype: torch.dtype, device: torch.device,
        bias: Weight | None = None, all_reduce: bool = False, keep_plain: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(pieces, dtype)
        self.bias, self.all_reduce, self.keep_plain = bias, all_reduce, keep_plain
        self.may_pack = device.type == "cpu" and dtype == torch.float32
        self.packed: Any = None
        self.lora: tuple[Tensor, Tensor] | None = None  # see lora.py

    def __call__(self, x: Tensor, lora_mask: Tensor | None = None) -> Tensor:
        if self.packed is not None:
            # PyTorch would ask the packed object for `__torch_function__`. The no comes as a C++
            # exception, which takes half as long as one token's product.
            with torch._C.DisableTorchFunctionSubclass():
                y = torch.ops.quantized.linear_dynamic_fp16(x, self.packed)
        else:
            y = F.linear(x, self.data)
        if lora_mask is not None and self.lora is not None:
            # Every token goes through every slot's A, and keeps only its own slot's result.
            a, b = self.lora  # [slots, ranks, in_features] and [slots, ranks, out_features]
            low_rank = F.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2]).where(lora_mask, 0)
            y.addmm_(low_rank.flatten(1), b.flatten(0, 1))
        if self.all_reduce:
            torch.distributed.all_reduce(y)
        return y if self.bias is None else y.add_(self.bias.data)

    def load(self, name: str, tensor: Tensor) -> None:
        if self.packed is not None:  # new values may not fit fp16, so each load decides afresh
            self.release()
        super().load(name, tensor)
        if self.may_pack and not self.missing:
            self.packed = _pack(self.data)
            if self.packed is not None and not self.keep_plain:
                self._allocate("meta")

    def move(self, device: torch.device) -> None:
        if self.packed is None:
            super().move(device)

    def release(self) -> None:
        super().release()
        self.packed = None

    @property
    def nbytes(self) -> int:
        plain = 0 if self.data.is_meta else self.data.nbytes
        return plain + (0 if self.packed is None else 2 * self.data.numel())


def _pack(weight: Tensor) -> Any:
    """The weight in FBGEMM's fp16 layout, or None if that would change it or is not on offer.

    Decode on a CPU is bound by reading the weights. FBGEMM reads half the bytes and still computes
    in fp32. A bf16 checkpoint fits fp16, bar the last bits of its very smallest values.
    """
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    # Check first: packing clamps values that do not fit, in place. NaN fails the comparison.
    if not all((rows - rows.half()).abs_().max() <= 2**-25 for rows in weight.split(512)):
        return None
    try:
        return torch.ops.quantized.linear_prepack_fp16(weight, None)
    except (AttributeError, RuntimeError):  # this torch lacks the operator, or another engine is on
        return None
