"""LoRA's two small products. In a small step, each token reads its own adapter alone."""

import numpy as np

from nanoserve.kernels import reference
from nanoserve.kernels.cpu import simd
from nanoserve.kernels.cpu.arrays import to_tensor
from nanoserve.kernels.cpu.threads import share, threaded

MOST_TOKENS = 8  # for more, the reference's two large products are faster


def add_lora(
    y: np.ndarray, x: np.ndarray, a: np.ndarray, b: np.ndarray, lora_slots: np.ndarray
) -> None:
    if len(x) > MOST_TOKENS:
        num_used = lora_slots.max() + 1
        a = a[:num_used]
        b = b[:num_used]
        reference.add_lora(
            to_tensor(y), to_tensor(x), to_tensor(a), to_tensor(b), to_tensor(lora_slots)
        )
    else:
        _add_lora(y, x, a, b, lora_slots)


@threaded("f4[:, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, :, ::1], i4[::1]")
def _add_lora(
    thread: int,
    num_threads: int,
    y: np.ndarray,
    x: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    lora_slots: np.ndarray,
) -> None:
    """Each thread makes all of the first product, and its own columns of the second."""
    start, end = share(y.shape[1], thread, num_threads)
    for token in range(len(x)):
        lora_slot = lora_slots[token]
        if lora_slot < 0:
            continue
        own_y = y[token, start:end]
        for r in range(a.shape[1]):
            for k in range(0, a.shape[2], simd.CACHE_LINE):  # the rows that come two turns later
                simd.prefetch(a, (lora_slot, r, k), 2 * a.shape[2])
            for k in range(start, end, simd.CACHE_LINE):
                simd.prefetch(b, (lora_slot, r, k), 2 * b.shape[2])
            low_rank = np.float32(0)
            for k in range(x.shape[1]):
                low_rank += x[token, k] * a[lora_slot, r, k]
            own_b = b[lora_slot, r, start:end]
            for k in range(len(own_y)):
                own_y[k] += low_rank * own_b[k]
