"""One decoder for Llama, Mistral, Qwen2 and Qwen3. They differ only in what ModelConfig says."""

import math
from typing import Any

import torch
from torch import Tensor

from nanoserve.kernels.backend import Backend
from nanoserve.loading.model_config import ModelConfig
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
        self.num_heads = config.num_heads // weights.num_ranks  # on this rank
        self.embedding = weights.table(EMBEDDING)
        self.layers = [Layer(index, config, weights) for index in range(config.num_layers)]
        self.norm = weights.vector(config.hidden_size, "model.norm")
        self.lm_head = self.embedding if config.tied_embeddings else weights.table(LM_HEAD)
        self.frequencies = rope_frequencies(config).to(weights.device)

    def forward(self, batch: ForwardBatch, cache: list[tuple[Any, Any]]) -> Tensor:
        """The final hidden states, [num_tokens, hidden_size]. Writes each token's K and V."""
        config = self.config
        kernels = self.kernels
        eps = config.norm_eps
        array = kernels.from_tensor  # the layers work on the back end's own type
        num_tokens = len(batch.token_ids)

        # What every layer needs is made once.
        angles = batch.positions[:, None, None] * self.frequencies  # [num_tokens, 1, head_dim]
        cos = array(angles.cos())
        sin = array(angles.sin())
        slots = array(batch.slots)
        lora_slots = None if batch.lora_slots is None else array(batch.lora_slots)
        plan = kernels.plan_attention(
            query_starts=batch.query_starts,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table,
            max_query_len=batch.max_query_len,
            query_shape=(num_tokens, self.num_heads, config.head_dim),
            keys=cache[0][0],
        )

        x = kernels.embed(batch.token_ids, self.embedding.matrix)  # [num_tokens, hidden_size]
        residual = array(torch.zeros_like(kernels.to_tensor(x)))
        for layer, (keys, values) in zip(self.layers, cache):
            x, residual = kernels.add_rms_norm(x, residual, layer.attention_norm.array, eps)
            qkv = layer.qkv(x, lora_slots).reshape(num_tokens, -1, config.head_dim)
            qk_norm = None
            if layer.qk_norm is not None:
                qk_norm = layer.qk_norm.array.reshape(2, config.head_dim)
            # The whole batch's K and V are written before anyone attends. That is what lets a
            # request read prefix blocks that another one fills in this same step.
            query = kernels.rope_and_write_kv(qkv, cos, sin, slots, keys, values, qk_norm, eps)
            attended = kernels.paged_attention(query, keys, values, plan)
            x = layer.out(attended.reshape(num_tokens, -1), lora_slots)

            x, residual = kernels.add_rms_norm(x, residual, layer.mlp_norm.array, eps)
            x = kernels.silu_and_mul(layer.gate_up(x, lora_slots))  # [num_tokens, its inner size]
            x = layer.down(x, lora_slots)
        x, _ = kernels.add_rms_norm(x, residual, self.norm.array, eps)
        return kernels.to_tensor(x)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """From [num_rows, hidden_size] to [num_rows, vocab_size], in fp32."""
        logits = self.lm_head(self.kernels.from_tensor(hidden))
        return self.kernels.to_tensor(logits).float()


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
