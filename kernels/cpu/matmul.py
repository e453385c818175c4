"""The linear layers' matrix product, on weights that are packed into panels.

A decode step reads every weight once and does little with it, so its speed is the memory's. The
weights are therefore kept in fp16 wherever that moves none of them by more than 2**-25, and are
widened as they are read. All arithmetic is in fp32.

A panel holds the weights of LANES outputs, in the order in which the loop reads them. A tile is a
few tokens times one panel. Its sums stay in registers, and each weight that is loaded serves all
its tokens. That is what makes a batch cheaper than its tokens one by one.

PyTorch's FBGEMM does the same on x86. It is slower for a decode, about level for a prompt, and
needs a copy of the weights in a layout of its own, so it is not used.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.kernels import reference
from nanoserve.kernels.cpu import simd
from nanoserve.kernels.cpu.arrays import empty, to_tensor
from nanoserve.kernels.cpu.compiler import helper
from nanoserve.kernels.cpu.simd import LANES, ROWS
from nanoserve.kernels.cpu.threads import share, threaded

THIRD, TWO_THIRDS = ROWS // 3, 2 * ROWS // 3  # smaller tiles, for the tokens that are left over
TOKENS_AT_ONCE = 96  # this many tokens' inputs stay in the CPU's cache while the panels go by
STREAMS = 2 * ROWS // 3  # the panels that a single token reads at once; their sums fit too
FAR_AHEAD = 64 * LANES  # how far ahead of its loop a tile prefetches
NEAR_AHEAD = 12 * LANES  # and each of those streams


class Packed(NamedTuple):
    panels: np.ndarray  # [num_panels, in_features, LANES]: fp32, or fp16's bits as uint16
    out_features: int

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes


def pack(weight: Tensor) -> Packed:
    out_features, in_features = weight.shape
    if simd.CAN_WIDEN_FP16 and _fits_fp16(weight):
        weight = weight.half().view(torch.uint16)
    if out_features % LANES:
        weight = F.pad(weight, (0, 0, 0, -out_features % LANES))
    panels = weight.view(-1, LANES, in_features).transpose(1, 2).contiguous()
    return Packed(panels.numpy(), out_features)


def _fits_fp16(weight: Tensor) -> bool:
    """A bf16 checkpoint does, bar the last bits of its very smallest values. NaN does not."""
    return all((rows - rows.half()).abs_().max() <= 2**-25 for rows in weight.split(512))


def embed(token_ids: Tensor, table: Packed | Tensor) -> np.ndarray:
    if not isinstance(table, Packed):
        return reference.embed(token_ids, table).numpy()
    panel, lane = np.divmod(token_ids.numpy(), LANES)
    rows = table.panels[panel, :, lane]  # [num_tokens, hidden_size]
    if rows.dtype == np.uint16:
        rows = rows.view(np.float16)
    return np.ascontiguousarray(rows, np.float32)


def linear(x: np.ndarray, weight: Packed | Tensor) -> np.ndarray:
    if not isinstance(weight, Packed):  # as in the warm-up after sleep(2), before weights come
        return reference.linear(to_tensor(x), weight).numpy()
    out = empty(len(x), weight.out_features)
    LINEAR[weight.panels.itemsize](x, weight.panels, out)
    return out


@helper
def _tile(
    x: np.ndarray, panels: np.ndarray, out: np.ndarray, first: int, panel: int, rows: int
) -> None:
    """The outputs of one panel, for `rows` tokens from `first` on. `rows` is a constant."""
    last = len(x) - 1  # a tile that reaches past this token repeats it
    for row in range(rows):  # so that the stores at the end do not wait for memory
        for line in range(0, LANES, simd.CACHE_LINE):
            simd.prefetch(out, (min(first + row, last), panel * LANES), line)
    sums = simd.zero_vectors(ROWS, LANES)
    for k in range(x.shape[1]):
        simd.prefetch(panels, (panel, k, 0), FAR_AHEAD)
        weights = simd.load(panels, (panel, k, 0), LANES)
        for row in range(rows):
            sums[row] = simd.multiply_add(x[min(first + row, last), k], weights, sums[row])
    for row in range(rows):
        simd.store(out, (min(first + row, last), panel * LANES), sums[row])


@helper
def _one_token(x: np.ndarray, panels: np.ndarray, out: np.ndarray, start: int, end: int) -> None:
    """A core fetches memory faster from several places at once, so walk STREAMS panels together."""
    stride = (end - start + STREAMS - 1) // STREAMS
    for first in range(start, start + stride):
        sums = simd.zero_vectors(STREAMS, LANES)
        for k in range(x.shape[1]):
            for stream in range(STREAMS):
                panel = min(first + stream * stride, end - 1)
                simd.prefetch(panels, (panel, k, 0), NEAR_AHEAD)
                weights = simd.load(panels, (panel, k, 0), LANES)
                sums[stream] = simd.multiply_add(x[0, k], weights, sums[stream])
        for stream in range(STREAMS):
            panel = min(first + stream * stride, end - 1)
            simd.store(out, (0, panel * LANES), sums[stream])


def _linear(
    thread: int, num_threads: int, x: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    first_panel, end_panel = share(len(panels), thread, num_threads)
    if len(x) == 1:
        _one_token(x, panels, out, first_panel, end_panel)
        return
    for start in range(0, len(x), TOKENS_AT_ONCE):
        end = min(start + TOKENS_AT_ONCE, len(x))
        for panel in range(first_panel, end_panel):
            for token in range(start, end, ROWS):
                if end - token > TWO_THIRDS:
                    _tile(x, panels, out, token, panel, ROWS)
                elif end - token > THIRD:
                    _tile(x, panels, out, token, panel, TWO_THIRDS)
                else:
                    _tile(x, panels, out, token, panel, THIRD)


LINEAR = {4: threaded("f4[:, ::1], f4[:, :, ::1], f4[:, ::1]")(_linear)}  # by a weight's bytes
if simd.CAN_WIDEN_FP16:
    LINEAR[2] = threaded("f4[:, ::1], u2[:, :, ::1], f4[:, ::1]")(_linear)
