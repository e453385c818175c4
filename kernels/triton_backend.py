"""The `triton` back end: our kernels, and PyTorch's own matrix products."""

from nanoserve.kernels.activation import silu_and_mul
from nanoserve.kernels.attention import paged_attention
from nanoserve.kernels.attention_plan import plan_attention
from nanoserve.kernels.norm import add_rms_norm
from nanoserve.kernels.reference import add_lora, embed, linear, new_cache, pack
from nanoserve.kernels.rope import rope_and_write_kv
from nanoserve.kernels.sampling import sample
