"""A model's architecture, read from config.json. What the decoder cannot compute is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanoserve.loading.hub import read_json
from nanoserve.options.checks import check

# What transformers assumes where config.json is silent.
COMMON = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000.0}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}
ROPE_TYPES = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
UNSUPPORTED = "quantization_config", "num_experts", "num_local_experts"


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, float]  # rope_theta, and what ROPE_TYPES lists for the model's scaling
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool
    tied_embeddings: bool
    max_length: int  # within a sliding window, attention is the ordinary kind
    eos_token_ids: tuple[int, ...]
    dtype: str  # the checkpoint's


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    family = check(f"model_type in {path}", given.get("model_type"), str, tuple(FAMILIES))
    raw: dict[str, Any] = COMMON | FAMILIES[family] | given
    check(f"hidden_act in {path}", raw["hidden_act"], str, ("silu", "swish"))
    for key in filter(raw.get, UNSUPPORTED):
        raise ValueError(f"{path} sets {key}. Use a dense model that is not quantised.")

    def size(key: str, default: int | None = None) -> int:
        return check(f"{key} in {path}", raw.get(key) or default, int, (1, 2**31 - 1))

    max_length, heads = size("max_position_embeddings"), size("num_attention_heads")
    if raw.get("sliding_window") and (family == "mistral" or raw.get("use_sliding_window")):
        max_length = min(max_length, size("sliding_window"))
    biased = "qkv" if family == "qwen2" else "qkvo" if raw.get("attention_bias") else ""
    generation = read_json(folder / "generation_config.json", required=False)
    listed = [source.get("eos_token_id") for source in (raw, generation)]
    eos = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if i is not None]
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", size("hidden_size") // heads),
        norm_eps=check(f"rms_norm_eps in {path}", raw["rms_norm_eps"], float, (0, 1)),
        rope=_read_rope(raw, path),
        biased=(*biased, "gate", "up", "down") if raw.get("mlp_bias") else tuple(biased),
        qk_norm=family == "qwen3",
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        max_length=max_length,
        eos_token_ids=tuple(i for i in dict.fromkeys(eos) if i in range(size("vocab_size"))),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )


def _read_rope(raw: dict[str, Any], path: Path) -> dict[str, float]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`."""
    rope = raw | (raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    check(f"rope_type in {path}", kind, str, tuple(ROPE_TYPES))
    check(f"partial_rotary_factor in {path}", rope.get("partial_rotary_factor") or 1, float, (1, 1))
    keys = ["rope_theta", *ROPE_TYPES[kind]]
    return {key: check(f"{key} in {path}", rope.get(key), float, (1e-6, 1e15)) for key in keys}
