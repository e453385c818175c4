"""LoRA's two small products. Each token reads its own adapter alone."""

import numpy as np
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.cpu.tensors import Array, Unfit, check_types
from nanoserve.kernels.cpu.threads import threaded


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, lora_slots: Tensor) -> None:
    try:
        _add_lora(lora_slots.numel(), y, x, a, b, lora_slots)
    except Unfit:
        check_types(y, x, a, b)
        reference.add_lora(y, x, a, b, lora_slots)


@threaded("f4[:, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, :, ::1], i4[::1]")
def _add_lora(start: int, end: int, y: Array, x: Array, a: Array, b: Array, slots: Array) -> None:
    inputs_fit = x.shape == (len(slots), a.shape[2])
    outputs_fit = y.shape == (len(slots), b.shape[2])
    if not (inputs_fit and outputs_fit and a.shape[:2] == b.shape[:2]):
        raise Unfit
    for token in range(start, end):
        lora_slot = slots[token]
        if not 0 <= lora_slot < len(a):
            continue
        for r in range(a.shape[1]):
            low_rank = np.float32(0)
            for k in range(x.shape[1]):
                low_rank += x[token, k] * a[lora_slot, r, k]
            for k in range(y.shape[1]):
                y[token, k] += low_rank * b[lora_slot, r, k]
