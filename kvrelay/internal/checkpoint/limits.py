"""What routers and nodes both read from config.json: the text model, and its limits."""

import math
from typing import Any, NamedTuple

from kvrelay.internal.errors import SetupError

_GEMMA3 = ("gemma3", "gemma3_text")
_GEMMA4 = ("gemma4", "gemma4_text")
_GEMMA4_UNIFIED = ("gemma4_unified", "gemma4_unified_text")
_LLAMA4 = ("llama4", "llama4_text")
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
# As in transformers. A multimodal Gemma 3 checkpoint relies on them.
_DEFAULT_VOCAB_SIZE = (
    dict.fromkeys(_GEMMA3, 262_208)
    | dict.fromkeys(_GEMMA4 + _GEMMA4_UNIFIED, 262_144)
    | dict.fromkeys(_LLAMA4, 202_048)
    | dict.fromkeys(_QWEN3_5, 248_320)
)
_DEFAULT_POSITIONS = (
    dict.fromkeys(("llama", "granite", "granitemoe", "granitemoehybrid"), 2048)
    | {"phi3": 4096}
    | dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next", *_QWEN3_5, "smollm3"), 32_768)
    | dict.fromkeys(("mistral", "mixtral", "glm", "glm4", *_GEMMA3), 131_072)
    | dict.fromkeys(("mistral3", "glm4_moe", "gpt_oss", *_GEMMA4, *_LLAMA4), 131_072)
    | {"qwen2_5_vl": 32_768, "qwen3_vl": 128_000, "qwen3_vl_moe": 128_000}
    | dict.fromkeys(("phi4mm", "phi4_multimodal"), 131_072)
    | dict.fromkeys(("ministral3", *_GEMMA4_UNIFIED), 262_144)
)


class TextModel(NamedTuple):
    config: dict[str, Any]  # flat, even if the checkpoint is multimodal
    vocab_size: int | None
    context_limit: int | None


def text_model(raw: dict[str, Any]) -> TextModel:
    """Reads the content of config.json. A limit is None if nothing gives it."""
    config = dict(raw)
    inner = config.pop("text_config", None)
    if isinstance(inner, dict):
        # The top level wins, since that is where --hf-overrides is most easily put.
        config = inner | {key: value for key, value in config.items() if value is not None}
        config["text_model_type"] = inner.get("model_type")
    family = str(config.get("model_type"))
    for key, defaults in (
        ("vocab_size", _DEFAULT_VOCAB_SIZE),
        ("max_position_embeddings", _DEFAULT_POSITIONS),
    ):
        if config.get(key) is None:
            config[key] = defaults.get(family)

    limit = _positive_int(config, "max_position_embeddings")
    if limit and family not in _GEMMA3:  # whose max_position_embeddings is already scaled
        limit = _scaled_limit(limit, config)
    if cap := _positive_int(config, "max_seq_len"):
        limit = min(limit or cap, cap)
    return TextModel(config, _positive_int(config, "vocab_size"), limit)


def _scaled_limit(positions: int, config: dict[str, Any]) -> int:
    """Returns the context that linear scaling or YaRN gives, as in vLLM.

    A bad scaling is ignored here, and the engine reports it.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict):
        return positions
    kind = rope.get("rope_type") or rope.get("type")
    factor = rope.get("factor")
    if kind not in ("linear", "yarn") or type(factor) not in (int, float):
        return positions
    key = "original_max_position_embeddings"
    original = (_positive_int(config, key) or _positive_int(rope, key)) if kind == "yarn" else None
    scaled = (original or positions) * rope["factor"]
    return max(positions, int(scaled)) if math.isfinite(scaled) else positions


def _positive_int(config: dict[str, Any], key: str) -> int | None:
    value = config.get(key)
    if value is None or (type(value) is int and value > 0):
        return value
    raise SetupError(f"config.json needs {key}, as a positive whole number.")
