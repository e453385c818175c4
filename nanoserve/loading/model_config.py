"""A model's architecture, read from config.json. What the decoder cannot compute is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanoserve.loading.hub import read_json
from nanoserve.options.checks import check
from nanoserve.refusals import BadValue

CONFIG_FILES = "config.json", "generation_config.json"
# What transformers assumes where config.json is silent.
COMMON = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000.0}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "ministral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}
ROPE_TYPES = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
UNSUPPORTED = "quantization_config", "num_experts", "num_local_experts"
SAMPLING_KEYS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"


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
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    max_length: int  # within a sliding window, attention is the ordinary kind
    most_length: int  # what `max_model_len` may raise that to
    eos_token_ids: tuple[int, ...]
    dtype: str  # the checkpoint's


def read_model_config(folder: Path, tokenizers_eos: int | None = None) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    family = check(f"model_type in {path}", given.get("model_type"), str, tuple(FAMILIES))
    raw: dict[str, Any] = COMMON | FAMILIES[family] | given
    check(f"hidden_act in {path}", raw["hidden_act"], str, ("silu", "swish"))
    for key in UNSUPPORTED:
        if raw.get(key):
            raise BadValue(f"{path} sets {key}. Use a dense model that is not quantised.")

    def size(key: str, default: int | None = None) -> int:
        return check(f"{key} in {path}", raw.get(key) or default, int, (1, 2**31 - 1))

    num_heads = size("num_attention_heads")
    rope = _read_rope(raw, path)
    max_length = size("max_position_embeddings")
    if rope.keys() == {"rope_theta", "factor"}:  # linear scaling stretches the context
        max_length = int(max_length * max(1, rope["factor"]))
    stated = check(f"model_max_length in {path}", raw.get("model_max_length") or 0, float)
    most_length = max(max_length, int(stated))
    if _has_a_window(raw, family, size("num_hidden_layers")):
        max_length = min(max_length, size("sliding_window"))
        most_length = min(most_length, size("sliding_window"))
    attention_bias = bool(raw.get("attention_bias"))
    generation = read_json(folder / "generation_config.json", required=False)
    # A fine-tune often ends its turn with a token that only its tokenizer names as the end.
    ends = raw.get("eos_token_id"), generation.get("eos_token_id"), tokenizers_eos
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", default=num_heads),
        head_dim=size("head_dim", default=size("hidden_size") // num_heads),
        norm_eps=check(f"rms_norm_eps in {path}", raw["rms_norm_eps"], float, (0, 1)),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias and family != "qwen2",
        mlp_bias=bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        max_length=max_length,
        most_length=most_length,
        eos_token_ids=_read_eos_token_ids(ends, size("vocab_size")),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )


def _has_a_window(raw: dict[str, Any], family: str, num_layers: int) -> bool:
    """Whether transformers gives any layer a sliding window."""
    is_qwen = family.startswith("qwen")
    if (
        family == "llama"
        or not raw["sliding_window"]
        or (is_qwen and not raw.get("use_sliding_window"))
    ):
        return False
    if raw.get("layer_types"):
        return "sliding_attention" in raw["layer_types"]
    return not is_qwen or raw.get("max_window_layers", 28) < num_layers


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The sampling that the model's makers recommend."""
    generation = read_json(folder / "generation_config.json", required=False)
    given = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    return {key.replace("max_new_tokens", "max_tokens"): value for key, value in given.items()}


def _read_eos_token_ids(ends: tuple, vocab_size: int) -> tuple[int, ...]:
    """Each of `ends` is None, an id or a list of ids."""
    tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    return tuple(dict.fromkeys(t for t in tokens if t is not None and t in range(vocab_size)))


def _read_rope(raw: dict[str, Any], path: Path) -> dict[str, float]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`."""
    unscaled = {"original_max_position_embeddings": raw["max_position_embeddings"]}
    scaling = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = unscaled | raw | check(f"rope_scaling in {path}", scaling, dict)
    kind = rope.get("rope_type", rope.get("type", "default"))
    check(f"rope_type in {path}", kind, str, tuple(ROPE_TYPES))
    check(f"partial_rotary_factor in {path}", rope.get("partial_rotary_factor") or 1, float, (1, 1))
    keys = ["rope_theta", *ROPE_TYPES[kind]]
    return {key: check(f"{key} in {path}", rope.get(key), float, (1e-6, 1e15)) for key in keys}
