"""A model's config.json, checked and under one set of names."""

from dataclasses import dataclass
from typing import Any

from kvrelay.internal.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: dict[str, Any]  # as transformers' rope_parameters: rope_type, rope_theta and the rest
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    saved_dtype: str | None

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "ModelConfig":
        raw = {key: value for key, value in raw.items() if value is not None}
        if "quantization_config" in raw:
            raise SetupError(
                "Quantised checkpoints are not supported. Use the 16-bit one, with --quantization."
            )
        if raw.get("hidden_act", "silu") != "silu":
            raise SetupError(f"The activation {raw['hidden_act']} is not supported, only silu.")

        def size(key: str, default: int | None = None) -> int:
            value = raw.get(key, default)
            if type(value) is not int or value < 1:
                raise SetupError(f"config.json needs {key}, as a positive whole number.")
            return value

        heads = size("num_attention_heads")
        config = cls(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            layers=size("num_hidden_layers"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", size("hidden_size") // heads),
            max_positions=size("max_position_embeddings", 2048),
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope=_rope_parameters(raw),
            tied_embeddings=raw.get("tie_word_embeddings", False),
            attention_bias=raw.get("attention_bias", False),
            mlp_bias=raw.get("mlp_bias", False),
            saved_dtype=raw.get("dtype", raw.get("torch_dtype")),
        )
        if config.heads % config.kv_heads:
            raise SetupError("In config.json, num_key_value_heads must divide num_attention_heads.")
        return config


def _rope_parameters(raw: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints keep the base at the top level, and call the rest rope_scaling."""
    rope = {"rope_theta": raw.get("rope_theta", 10_000.0)}
    rope |= raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        raise SetupError("partial_rotary_factor in config.json is not supported.")
    return rope
