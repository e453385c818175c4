"""The `numba` back end: compiled loops, for fp32 on a CPU."""

from nanoserve.kernels.cpu.attention import new_cache, paged_attention, plan_attention
from nanoserve.kernels.cpu.autotune import linear
from nanoserve.kernels.cpu.layers import add_rms_norm, rope_and_write_kv, silu_and_mul
from nanoserve.kernels.cpu.lora import add_lora
from nanoserve.kernels.cpu.matmul import embed, pack
from nanoserve.kernels.cpu.sampling import sample
