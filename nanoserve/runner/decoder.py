"""One decoder for Llama, Mistral, Qwen2 and Qwen3. They differ only in what ModelConfig says."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.model_config import ModelConfig
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.weights import EMBEDDING, LM_HEAD, Weights


class Layer:
    """One layer's weights, under their names in the checkpoint."""

    def __init__(self, index: int, config: ModelConfig, weights: Weights) -> None:
        layer, hidden = f"model.layers.{index}", config.hidden_size
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        # A width is (how many units, the size of one). Ranks share out whole units.
        q, kv = (config.num_heads, config.head_dim), (config.num_kv_heads, config.head_dim)
        inner = (config.intermediate_size, 1)
        self.attention_norm = weights.vector(hidden, f"{layer}.input_layernorm")
        self.qkv = weights.fan_out(attention, q=q, k=kv, v=kv)
        self.out = weights.fan_in(attention, "o", q)
        self.mlp_norm = weights.vector(hidden, f"{layer}.post_attention_layernorm")
        self.gate_up = weights.fan_out(mlp, gate=inner, up=inner)
        self.down = weights.fan_in(mlp, "down", inner)
        names = f"{attention}.q_norm", f"{attention}.k_norm"
        self.qk_norm = weights.vector(config.head_dim, *names) if config.qk_norm else None


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Backend) -> None:
        self.config, self.kernels = config, kernels
        self.embedding = weights.table(EMBEDDING)
        self.layers = [Layer(index, config, weights) for index in range(config.num_layers)]
        self.norm = weights.vector(config.hidden_size, "model.norm")
        self.lm_head = self.embedding if config.tied_embeddings else weights.table(LM_HEAD)
        self.frequencies = rope_frequencies(config).to(weights.device)

    def forward(
        self, batch: ForwardBatch, cache: list[tuple[Tensor, Tensor]], lora_mask: Tensor | None
    ) -> Tensor:
        """The final hidden states, [num_tokens, hidden_size]. Writes each token's K and V."""
        kernels, eps, head_dim = self.kernels, self.config.norm_eps, self.config.head_dim
        x = F.embedding(batch.token_ids, self.embedding.data)  # [num_tokens, hidden_size]
        residual = torch.zeros_like(x)
        angles = batch.positions[:, None, None] * self.frequencies  # [num_tokens, 1, head_dim]
        rotation, plan = (angles.cos(), angles.sin()), None

        for layer, (keys, values) in zip(self.layers, cache):
            x, residual = kernels.add_rms_norm(x, residual, layer.attention_norm.data, eps)
            x = layer.qkv(x, lora_mask).view(x.shape[0], -1, head_dim)
            # The whole batch's K and V are written before anyone attends. That is what lets a
            # request read prefix blocks that another one fills in this same step.
            norm = layer.qk_norm and layer.qk_norm.data.view(2, head_dim)
            x = kernels.rope_and_write_kv(x, *rotation, batch.slots, keys, values, norm, eps)
            plan = plan or kernels.plan_attention(
                batch.query_starts, batch.seq_lens, batch.block_table, batch.max_query_len, x, keys
            )
            x = kernels.paged_attention(x, keys, values, plan)  # [num_tokens, num_heads, head_dim]
            x = layer.out(x.flatten(1), lora_mask)

            x, residual = kernels.add_rms_norm(x, residual, layer.mlp_norm.data, eps)
            x = kernels.silu_and_mul(layer.gate_up(x, lora_mask))  # [num_tokens, intermediate_size]
            x = layer.down(x, lora_mask)
        return kernels.add_rms_norm(x, residual, self.norm.data, eps)[0]


def rope_frequencies(config: ModelConfig) -> Tensor:
    """Radians per position, [head_dim]. The first half is negated, which gives sin its sign."""
    rope = config.rope
    plain = 1 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
    scaled = plain / rope.get("factor", 1)
    if "low_freq_factor" in rope:  # llama3 slows only the dimensions that seldom came full circle
        turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        scaled = scaled.lerp(plain, ((turns - low) / (high - low)).clamp(0, 1))
    return torch.cat([-scaled, scaled])
