"""LoRA's two small products. In a small step, each token reads its own adapter alone."""

import numpy as np
import torch
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.arguments import dense
from nanoserve.kernels.cpu.tensors import CPU, FP32, Array
from nanoserve.kernels.cpu.threads import threaded

MOST_TOKENS = 8  # for more, the reference's two large products are faster


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, lora_slots: Tensor) -> None:
    num_tokens = len(lora_slots)
    max_loras, lora_rank, in_features = a.shape
    out_features = b.shape[2]
    if num_tokens > MOST_TOKENS:
        num_used = int(lora_slots.max()) + 1
        reference.add_lora(y, x, a[:num_used], b[:num_used], lora_slots)
        return
    dense_y = dense(y, FP32, CPU, shape=(num_tokens, out_features))
    x = dense(x, FP32, CPU, shape=(num_tokens, in_features))
    a = dense(a, FP32, CPU)
    b = dense(b, FP32, CPU, shape=(max_loras, lora_rank, out_features))
    _add_lora(num_tokens, dense_y, x, a, b, dense(lora_slots, torch.int32, CPU))
    if dense_y is not y:  # the kernel wrote into a copy
        y.copy_(dense_y)


@threaded("f4[:, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, :, ::1], i4[::1]")
def _add_lora(start: int, end: int, y: Array, x: Array, a: Array, b: Array, slots: Array) -> None:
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
