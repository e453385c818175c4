"""The device's LoRA slots, each of which holds one adapter.

Each projection has every slot's matrices, stacked: A as [max_loras, fused_lora_rank, in_features],
and B the same with out_features. `fused_lora_rank` is `max_lora_rank` for each of the matrices that
it fuses. Whatever an adapter does not use is zero. The back end's `add_lora` has the two products.
"""

import torch

from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.lora_request import Adapter
from nanoserve.runner.linear import Linear


def allocate_slots(projections: list[Linear], config: EngineConfig) -> None:
    for linear in projections:
        out_features, in_features = linear.shape
        fused_lora_rank = config.max_lora_rank * len(linear.shapes)
        like = torch.empty(0, dtype=linear.dtype, device=config.device)
        a = like.new_zeros(config.max_loras, fused_lora_rank, in_features)
        b = like.new_zeros(config.max_loras, fused_lora_rank, out_features)
        linear.lora = a, b


def drop_slots(projections: list[Linear]) -> None:
    for linear in projections:
        linear.lora = None


@torch.inference_mode()
def fill_slot(projections: list[Linear], lora_slot: int, adapter: Adapter) -> None:
    for linear in projections:
        assert linear.lora is not None
        slot_a, slot_b = (stack[lora_slot] for stack in linear.lora)
        slot_a.zero_()
        slot_b.zero_()
        max_lora_rank = len(slot_a) // len(linear.shapes)
        for index, name in enumerate(linear.shapes):
            if name in adapter.matrices:
                a, b = map(torch.from_numpy, adapter.matrices[name])
                first = index * max_lora_rank
                used = slice(first, first + len(a))
                outputs, inputs = linear.shards[name]  # it is sharded as the base weight is
                slot_a[used] = a[:, inputs]
                slot_b[used, linear.rows[name]] = b[outputs].T
